// The zoomable timeline: a canvas of rows.

const LABELS = 130, AXIS = 18, CLOSEST = 40; // pixels, pixels, and the fewest ticks in view

const cssColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const channelsOf = (colour) => [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16));

/**
 * Rows have a `height` and a `label`, and then a `track`: of activities, of a buffer's levels if the row has a `depth`,
 * or of stages if it has their `titles`. A track of `cuts` parts the steps of one activity.
 * `host` supplies colourOf, namesOf, cyclesAt, unit, held, marks, outlines, time, and the handlers picked and hovered.
 */
class Timeline {
  constructor(canvas, ticks, host) {
    Object.assign(this, { canvas, ticks, host, rows: [], from: 0, to: ticks, backdrop: document.createElement("canvas") });
    let drag = null;
    canvas.addEventListener("wheel", (event) => {
      if (!event.ctrlKey && !event.metaKey) return; // the page scrolls
      event.preventDefault();
      this.zoom(Math.exp(Math.sign(event.deltaY) * 0.25), this.timeAt(event.offsetX));
    }, { passive: false });
    canvas.addEventListener("pointerdown", (event) => {
      drag = { x: event.offsetX, from: this.from, moved: false };
      canvas.setPointerCapture(event.pointerId);
    });
    canvas.addEventListener("pointermove", (event) => {
      if (drag && (drag.moved ||= Math.abs(event.offsetX - drag.x) > 4)) {
        const span = this.to - this.from;
        this.show(drag.from - ((event.offsetX - drag.x) * span) / this.width, span);
      }
      host.hovered(event.offsetX < LABELS ? null : this.rowAt(event.offsetY), this.timeAt(event.offsetX), event);
    });
    canvas.addEventListener("pointerup", (event) => {
      if (drag && !drag.moved) this.pick(this.rowAt(event.offsetY), event.offsetX < LABELS ? null : this.timeAt(event.offsetX));
      drag = null;
    });
    canvas.addEventListener("keydown", (event) => this.press(event));
    canvas.addEventListener("pointercancel", () => (drag = null));
    canvas.addEventListener("pointerleave", () => host.hovered(null));
  }

  get width() {
    return Math.max(this.canvas.clientWidth - LABELS - 4, 1);
  }

  timeAt(x) {
    return Math.min(Math.max(this.from + ((x - LABELS) / this.width) * (this.to - this.from), 0), this.ticks - 1);
  }

  xOf(time) {
    return LABELS + ((time - this.from) / (this.to - this.from)) * this.width;
  }

  rowAt(y) {
    return this.rows.find((row) => row.track && y >= row.top && y < row.top + row.height);
  }

  pick(row, time) {
    this.focused = this.rows.indexOf(row);
    this.host.picked(row, time);
  }

  /** Up and down go to the next row that has a track, and left and right to the middle of its next piece. */
  press(event) {
    const down = { ArrowUp: -1, ArrowDown: 1 }[event.key] ?? 0, right = { ArrowLeft: -1, ArrowRight: 1 }[event.key] ?? 0;
    const rows = this.rows.filter((row) => row.track), now = this.host.time();
    if (!(down || right) || !rows.length) return;
    event.preventDefault();
    const last = rows.indexOf(this.rows[this.focused]), next = last < 0 ? rows.findIndex((one) => "thread" in one) : last + down;
    const row = rows[Math.min(Math.max(next, 0), rows.length - 1)];
    const steps = new Track([]);
    steps.ends = Float64Array.from(new Set([...row.track.ends, ...(row.cuts?.ends ?? [])])).sort();
    const piece = Math.max(Math.min(now === null ? 0 : steps.indexAt(now) + right, steps.ends.length - 1), 0);
    this.pick(row, down && now !== null ? now : ((steps.ends[piece - 1] ?? 0) + (steps.ends[piece] ?? 0)) / 2);
    const view = this.canvas.parentElement;
    view.scrollTop = Math.min(Math.max(view.scrollTop, row.top + row.height + 6 - view.clientHeight), row.top - AXIS);
  }

  /** Pans, if need be, so that a time is in view. */
  reveal(time) {
    if (time < this.from || time > this.to) this.show(time - (this.to - this.from) / 4, this.to - this.from);
  }

  zoom(factor, about = (this.from + this.to) / 2) {
    const span = Math.min(Math.max((this.to - this.from) * factor, CLOSEST), this.ticks);
    this.show(about - ((about - this.from) * span) / (this.to - this.from), span);
  }

  show(from, span) {
    this.from = Math.min(Math.max(from, 0), this.ticks - span);
    this.to = this.from + span;
    this.draw();
  }

  draw() {
    let height = AXIS;
    for (const row of this.rows) [row.top, height] = [height, height + row.height];
    this.canvas.style.height = `${height}px`;
    for (const canvas of [this.canvas, this.backdrop]) {
      canvas.width = Math.max(this.canvas.clientWidth * devicePixelRatio, 1);
      canvas.height = height * devicePixelRatio;
    }
    const pen = this.backdrop.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.imageSmoothingEnabled = false;
    pen.textBaseline = "middle";
    this.theme = Object.fromEntries(["panel", "ink", "faint", "well", "tile"].map((name) => [name, cssColour(`--${name}`)]));
    this.drawAxis(pen);
    for (const row of this.rows) {
      pen.font = `${row.track ? "" : "600 "}${row.height < 14 ? 10 : 11.5}px system-ui, sans-serif`;
      pen.fillStyle = this.theme.ink;
      const middle = row.top + (row.height < 10 ? 5 : row.height / 2);
      if (row.label) pen.fillText(row.label, row.track ? 10 : 0, middle, row.track ? LABELS - 16 : undefined);
      if (row === this.rows[this.focused]) pen.fillRect(2, row.top, 3, Math.max(row.height - 3, 2));
      if (row.chosen) pen.fillRect(LABELS - 6, row.top, 4, Math.max(row.height - 1, 2));
      if (row.depth) this.drawLevels(pen, row);
      else if (row.titles) this.drawBands(pen, row);
      else if (row.track) this.drawActivities(pen, row);
    }
    this.drawOutlines(pen);
    this.drawCursor();
  }

  drawAxis(pen) {
    const perTick = this.host.cyclesAt(1), rough = ((this.to - this.from) * perTick * 130) / this.width;
    const power = 10 ** Math.floor(Math.log10(rough)), step = power * [1, 2, 5, 10].find((n) => n * power >= rough);
    pen.font = "11px system-ui, sans-serif";
    pen.fillStyle = this.theme.faint;
    pen.fillText(this.host.unit(), 0, 8);
    for (let n = Math.ceil((this.from * perTick) / step); n * step <= this.to * perTick; n++) {
      const x = this.xOf((n * step) / perTick), label = (n * step).toLocaleString("en");
      pen.fillRect(x, 2, 1, AXIS - 4);
      if (x + 4 + pen.measureText(label).width < LABELS + this.width) pen.fillText(label, x + 4, 8);
    }
  }

  /** Each pixel gets the mean colour of the time that it covers, so that nothing short is lost or exaggerated. */
  drawActivities(pen, row) {
    const pixels = Math.ceil(this.width * devicePixelRatio), scale = pixels / (this.to - this.from);
    const ink = new Float32Array(pixels * 3), wide = [], paper = channelsOf(this.theme.panel);
    row.track.each(this.from, this.to, (start, end, value) => {
      const colour = this.host.colourOf(value), left = (start - this.from) * scale, right = (end - this.from) * scale;
      for (let x = Math.floor(left); x < right && x < pixels; x++) {
        const cover = Math.min(right, x + 1) - Math.max(left, x);
        for (let c = 0; c < 3; c++) ink[3 * x + c] += cover * (colour[c] - paper[c]);
      }
      if (row.height > 16 && right - left > 60 * devicePixelRatio) wide.push([start, end, value]);
    });
    const line = new ImageData(pixels, 1);
    for (let n = 0; n < 4 * pixels; n++) line.data[n] = n % 4 === 3 ? 255 : paper[n % 4] + ink[n - (n >> 2)];
    const strip = (this.strip ||= document.createElement("canvas"));
    [strip.width, strip.height] = [pixels, 1];
    strip.getContext("2d").putImageData(line, 0, 0);
    pen.drawImage(strip, LABELS, row.top, this.width, row.height - (row.height > 16 ? 2 : row.height > 5 ? 1 : 0));
    if (row.height > 16) this.drawCuts(pen, row);
    pen.font = "11px system-ui, sans-serif";
    for (const [start, end, value] of wide) {
      const [red, green] = this.host.colourOf(value), room = this.xOf(end) - this.xOf(start) - 8;
      const name = this.host.namesOf(value).find((text) => pen.measureText(text).width <= room) ?? "";
      pen.fillStyle = red + green < 280 ? "white" : "#1e293b";
      pen.fillText(name, this.xOf(start) + 4, row.top + row.height / 2 - 1);
    }
  }

  /** Notches between steps, which would run together where they have one colour. */
  drawCuts(pen, row) {
    pen.fillStyle = this.theme.panel;
    for (const track of [row.track, row.cuts]) {
      track?.each(this.from, this.to, (start, end) => {
        if (this.xOf(end) - this.xOf(start) > 6) for (const y of [0, row.height - 5]) pen.fillRect(this.xOf(end) - 0.5, row.top + y, 1, 3);
      });
    }
  }

  /** A band for each stage, in a hue of its own. One that is too narrow for its title has only the number. */
  drawBands(pen, row) {
    pen.font = "600 10px system-ui, sans-serif";
    row.track.each(this.from, this.to, (start, end, stage) => {
      if (stage < 0) return;
      const left = this.xOf(start), width = this.xOf(end) - left, title = row.titles[stage];
      pen.fillStyle = `hsl(${215 + 137.5 * stage} 55% 55% / 0.28)`;
      pen.fillRect(left, row.top, width - (width > 4 ? 1 : 0), row.height);
      pen.fillStyle = this.theme.ink;
      const fitting = [title, title.split(" ")[0]].find((text) => width > 8 && pen.measureText(text).width < width - 3);
      if (fitting) pen.fillText(fitting, left + 2, row.top + row.height / 2 + 0.5);
    });
  }

  drawLevels(pen, row) {
    const full = row.height - 2;
    pen.fillStyle = this.theme.well;
    pen.fillRect(LABELS, row.top, this.width, full);
    pen.fillStyle = this.host.held;
    pen.beginPath();
    row.track.each(this.from, this.to, (start, end, level) => {
      const height = (full * level) / row.depth;
      pen.rect(this.xOf(start), row.top + full - height, this.xOf(end) - this.xOf(start), height);
    });
    pen.fill();
  }

  /** A frame round each of the followed tile's steps. */
  drawOutlines(pen) {
    const steps = this.host.outlines().filter((step) => step.end >= this.from && step.start <= this.to);
    Object.assign(pen, { strokeStyle: this.theme.tile, lineWidth: 2 });
    for (const row of this.rows) {
      for (const { start, end } of steps.filter((step) => step.thread === row.thread)) {
        const left = this.xOf(Math.max(start, this.from)), right = this.xOf(Math.min(end, this.to));
        pen.strokeRect(left, row.top + 1, Math.max(right - left, 0.5), Math.max(row.height - 4, 0.5));
      }
    }
  }

  drawCursor() {
    const pen = this.canvas.getContext("2d"), time = this.host.time();
    pen.resetTransform();
    pen.clearRect(0, 0, this.canvas.width, this.canvas.height);
    pen.drawImage(this.backdrop, 0, 0);
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.fillStyle = this.theme.ink;
    if (time !== null && time >= this.from && time <= this.to) pen.fillRect(this.xOf(time) - 1, 0, 2, this.canvas.clientHeight);
    Object.assign(pen, { font: "700 10px system-ui, sans-serif", textAlign: "center", textBaseline: "middle" });
    this.host.marks().forEach(({ thread, time: moment }, number) => {
      if (moment < this.from || moment > this.to) return;
      for (const row of this.rows.filter((one) => one.thread === thread)) {
        const x = Math.min(this.xOf(moment), LABELS + this.width - 10), y = row.top + row.height / 2 - 1;
        Object.assign(pen, { fillStyle: "#dc2626", strokeStyle: "white" });
        pen.beginPath();
        pen.arc(x, y, 7, 0, 2 * Math.PI);
        pen.fill();
        pen.stroke();
        pen.fillStyle = "white";
        pen.fillText(number + 1, x, y + 0.5);
      }
    });
  }
}
