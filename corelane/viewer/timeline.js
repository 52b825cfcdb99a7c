"use strict";
// The zoomable timeline, and the tracks that it draws.

/** A value over time, from lengths and values in turn. It is undefined after its end. */
class Track {
  constructor(numbers) {
    let clock = 0;
    this.ends = Float64Array.from({ length: numbers.length / 2 }, (_, n) => (clock += numbers[2 * n]));
    this.values = Int32Array.from(this.ends, (_, n) => numbers[2 * n + 1]);
  }

  indexAt(time) {
    let low = 0, high = this.ends.length;
    while (low < high) {
      const middle = (low + high) >> 1;
      if (this.ends[middle] > time) high = middle;
      else low = middle + 1;
    }
    return low;
  }

  at(time) {
    return this.values[this.indexAt(time)];
  }

  /** Calls visit(start, end, value) for each piece between two times, cut to them. */
  each(from, to, visit) {
    for (let n = this.indexAt(from), start = from; n < this.ends.length && start < to; start = this.ends[n++]) {
      visit(start, Math.min(this.ends[n], to), this.values[n]);
    }
  }
}

const LABELS = 150, AXIS = 20, CLOSEST = 40; // pixels, pixels, and the fewest ticks in view

/**
 * Rows have a `height` and a `label`, and then a `track` of activities, or a track and a `depth` for a buffer.
 * `host` supplies colourOf, nameOf, cyclesAt, unit, marks, time, and the handlers picked and hovered.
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
    addEventListener("resize", () => this.draw());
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
    const row = rows[Math.min(Math.max(next, 0), rows.length - 1)], { ends } = row.track;
    const piece = Math.max(Math.min(now === null ? 0 : row.track.indexAt(now) + right, ends.length - 1), 0);
    this.pick(row, down && now !== null ? now : ((ends[piece - 1] ?? 0) + (ends[piece] ?? 0)) / 2);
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
    this.drawAxis(pen);
    for (const row of this.rows) {
      pen.font = `${row.track ? "" : "600 "}${row.height < 14 ? 10 : 12}px system-ui, sans-serif`;
      pen.fillStyle = "#1e293b";
      const middle = row.top + (row.height < 10 ? 5 : row.height / 2);
      if (row.label) pen.fillText(row.label, row.track ? 10 : 0, middle, row.track ? LABELS - 16 : undefined);
      if (row === this.rows[this.focused]) pen.fillRect(2, row.top, 3, Math.max(row.height - 3, 2));
      if (row.chosen) pen.fillRect(LABELS - 6, row.top, 4, Math.max(row.height - 1, 2));
      if (row.depth) this.drawLevels(pen, row);
      else if (row.track) this.drawActivities(pen, row);
    }
    this.drawCursor();
  }

  drawAxis(pen) {
    const perTick = this.host.cyclesAt(1), rough = ((this.to - this.from) * perTick * 130) / this.width;
    const power = 10 ** Math.floor(Math.log10(rough)), step = power * [1, 2, 5, 10].find((n) => n * power >= rough);
    pen.font = "11px system-ui, sans-serif";
    pen.fillStyle = "#5b6b80";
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
    const ink = new Float32Array(pixels * 3), wide = [];
    row.track.each(this.from, this.to, (start, end, value) => {
      const colour = this.host.colourOf(value), left = (start - this.from) * scale, right = (end - this.from) * scale;
      for (let x = Math.floor(left); x < right && x < pixels; x++) {
        const cover = Math.min(right, x + 1) - Math.max(left, x);
        for (let c = 0; c < 3; c++) ink[3 * x + c] += cover * (255 - colour[c]);
      }
      if (row.height > 16 && right - left > 60 * devicePixelRatio) wide.push([start, end, value]);
    });
    const line = new ImageData(pixels, 1);
    for (let x = 0; x < pixels; x++) line.data.set([255 - ink[3 * x], 255 - ink[3 * x + 1], 255 - ink[3 * x + 2], 255], 4 * x);
    const strip = (this.strip ||= document.createElement("canvas"));
    [strip.width, strip.height] = [pixels, 1];
    strip.getContext("2d").putImageData(line, 0, 0);
    pen.drawImage(strip, LABELS, row.top, this.width, row.height - (row.height > 16 ? 3 : row.height > 5 ? 1 : 0));
    pen.font = "11px system-ui, sans-serif";
    for (const [start, end, value] of wide) {
      const [red, green] = this.host.colourOf(value), room = this.xOf(end) - this.xOf(start) - 8;
      let name = this.host.nameOf(value);
      while (pen.measureText(name).width > room) name = `${name.slice(0, -3)}…`;
      pen.fillStyle = red + green < 280 ? "white" : "#1e293b";
      pen.fillText(name, this.xOf(start) + 4, row.top + row.height / 2 - 1);
    }
  }

  drawLevels(pen, row) {
    const full = row.height - 3;
    pen.fillStyle = "#f8f4ea";
    pen.fillRect(LABELS, row.top, this.width, full);
    pen.fillStyle = "#b7791f";
    pen.beginPath();
    row.track.each(this.from, this.to, (start, end, level) => {
      const height = (full * level) / row.depth;
      pen.rect(this.xOf(start), row.top + full - height, this.xOf(end) - this.xOf(start), height);
    });
    pen.fill();
  }

  drawCursor() {
    const pen = this.canvas.getContext("2d"), time = this.host.time();
    pen.resetTransform();
    pen.clearRect(0, 0, this.canvas.width, this.canvas.height);
    pen.drawImage(this.backdrop, 0, 0);
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.fillStyle = "#0f172a";
    if (time !== null && time >= this.from && time <= this.to) pen.fillRect(this.xOf(time) - 1, 0, 2, this.canvas.clientHeight);
    Object.assign(pen, { font: "700 10px system-ui, sans-serif", textAlign: "center", textBaseline: "middle" });
    this.host.marks().forEach((mark, number) => {
      if (mark.time < this.from || mark.time > this.to) return;
      for (const row of this.rows.filter((one) => one.thread === mark.thread)) {
        const x = Math.min(this.xOf(mark.time), LABELS + this.width - 10), y = row.top + row.height / 2 - 1;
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
