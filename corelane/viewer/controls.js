// Choosing by keyboard, and zooming the pictures.

/** Lets a click, Enter or the space bar do `action`. */
function choosable(node, action) {
  node.setAttribute("role", "button");
  node.tabIndex = 0;
  node.onclick = action;
  node.onkeydown = (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    action();
  };
  return node;
}

/** Makes many nodes one stop for Tab. The arrow keys move among them, up and down by `width`. */
function roving(nodes, width = 1) {
  const steps = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -width, ArrowDown: width };
  nodes.forEach((node, n) => {
    node.tabIndex = n ? -1 : 0;
    node.addEventListener("focus", () => nodes.forEach((other) => (other.tabIndex = other === node ? 0 : -1)));
    node.addEventListener("keydown", (event) => {
      if (!(event.key in steps)) return;
      event.preventDefault();
      nodes[n + steps[event.key]]?.focus();
    });
  });
}

/** A picture that fits its panel, within the scales `least` and `most`, until it is zoomed. Then the panel scrolls. */
class Zoom {
  constructor(panel, least, most) {
    Object.assign(this, { panel, least, most, factor: 1 });
    new ResizeObserver(() => this.apply()).observe(panel.parentElement);
  }

  by(factor) {
    this.factor = Math.min(Math.max(this.factor * factor, 0.25), 16);
    this.apply();
    this.centre(".on");
  }

  /** Scrolls the panel, and not the page, to a part of the picture. */
  centre(selector) {
    const part = this.panel.querySelector(selector)?.getBoundingClientRect(), view = this.panel.getBoundingClientRect();
    if (part) this.panel.scrollBy(part.x + part.width / 2 - view.x - view.width / 2, part.y + part.height / 2 - view.y - view.height / 2);
  }

  apply() {
    const picture = this.panel.firstElementChild;
    if (!picture) return;
    const { width, height } = picture.viewBox.baseVal;
    const fit = Math.min((this.panel.offsetWidth - 1) / width, (this.panel.offsetHeight - 1) / height);
    const scale = Math.min(Math.max(fit, this.least), this.most) * this.factor;
    Object.assign(picture.style, { width: `${width * scale}px`, height: `${height * scale}px` });
  }
}
