// Controls that work alike by pointer and by keyboard.

/** Lets a click, Enter or the space bar do `action`. */
function choosable(node, action) {
  node.setAttribute("role", "button");
  node.classList.add("link");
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
  let stop = nodes[0];
  nodes.forEach((node, n) => {
    node.tabIndex = n ? -1 : 0;
    node.addEventListener("focus", () => ([stop.tabIndex, node.tabIndex, stop] = [-1, 0, node]));
    node.addEventListener("keydown", (event) => {
      const next = { Home: 0, End: nodes.length - 1 }[event.key] ?? n + steps[event.key];
      if (Number.isNaN(next)) return;
      event.preventDefault();
      nodes[next]?.focus();
    });
  });
}

/** Buttons, each of which shows the panel that it controls. */
class Tabs {
  constructor(list, changed = () => {}) {
    Object.assign(this, { buttons: [...list.children], changed });
    for (const button of this.buttons) {
      button.setAttribute("role", "tab");
      button.onclick = () => this.show(button.getAttribute("aria-controls"));
    }
  }

  show(panel) {
    this.shown = panel;
    for (const button of this.buttons) {
      const own = button.getAttribute("aria-controls");
      button.setAttribute("aria-selected", own === panel);
      $(own).hidden = own !== panel;
    }
    this.changed();
  }
}

/** A picture that fits its panel, within the scales `least` and `most`, until it is zoomed. Then the panel scrolls. */
class Zoom {
  constructor(panel, least, most) {
    Object.assign(this, { panel, least, most, factor: 1 });
    new ResizeObserver(() => this.apply()).observe(panel, { box: "border-box" });
  }

  by(factor) {
    this.factor = Math.min(Math.max(this.factor * factor, 0.1), 16);
    this.apply();
  }

  apply() {
    const picture = this.panel.firstElementChild;
    if (!picture) return;
    const { width, height } = picture.viewBox.baseVal;
    const fit = Math.min((this.panel.offsetWidth - 1) / width, (this.panel.offsetHeight - 1) / height);
    const scale = Math.min(Math.max(fit, this.least), this.most) * this.factor;
    Object.assign(picture.style, { width: `${width * scale}px`, height: `${height * scale}px` });
    this.reveal();
  }

  reveal() {
    reveal(this.panel, this.panel.querySelector(".node.blamed") ?? this.panel.querySelector("[data-link].on") ?? this.panel.querySelector(".on"));
  }
}
