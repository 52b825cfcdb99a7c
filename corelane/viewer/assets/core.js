// The chosen core: its programs and buffers, how full those are, and what each program is doing.

function showSlots(time) {
  scene.rings.forEach(([, depth, node], ring) => {
    let level = time === null ? 0 : occupancyOf(ring).at(time);
    if (time === null) occupancyOf(ring).each(0, data.ticks, (start, end, value) => (level += (value * (end - start)) / data.ticks));
    const slots = all("wiring", `[data-node="${node}"] [data-slot]`), filled = Math.round((level * slots.length) / depth);
    slots.forEach((slot, n) => slot.setAttribute("fill", n < filled ? data.colours.held : "white"));
  });
}

panels.push({
  open() {
    $("wiring").innerHTML = scene.pictures.wiring; // built and escaped by svg.py
    all("wiring", "[data-node]").forEach((node, n) => linked(node, scene.nodes[n]));
    all("wiring", "[data-arc]").forEach((arc, n) => linked(arc, scene.arcs[n][1][0]));
    roving(all("wiring", ".link"));
    Object.assign(zooms["core-panel"], { factor: 1 }).apply();
  },
  move() {
    const { core, row } = chosen, arcs = all("wiring", "[data-arc]"), nodes = all("wiring", "[data-node]");
    const blamed = (scene.fault?.parties ?? []).filter((party) => party.core === core).flatMap((party) => party.nodes);
    $("core-title").textContent = `Core ${coreName(core)}`;
    arcs.forEach((arc, n) => {
      const count = scene.counts[core][n], relayed = arc.classList.toggle("relayed", scene.relayed[core].includes(n));
      arc.classList.toggle("unused", !count);
      arc.querySelector("text").textContent = (relayed ? "relayed" : scene.arcs[n][0]) + (count ? ` ×${grouped(count)}` : "");
    });
    mark(arcs, "on", (n) => row >= 0 && scene.arcs[n][1].includes(row));
    mark(nodes, "on", (n) => row >= 0 && scene.nodes[n] === row);
    mark(nodes, "blamed", (n) => blamed.includes(n));
    zooms["core-panel"].reveal();
  },
  tick({ thread: picked = -1 }) {
    const { core, time } = chosen, had = $("doing").contains(document.activeElement);
    showSlots(time);
    $("doing").replaceChildren(...(time === null ? [] : threadsOf(core)).map((thread) => {
      const { state, words } = stepAt(thread, time), dot = swatch(state ? colourOfState(state) : "none");
      return choosable(make("div", {}, dot, ...prose(words)), () => chooseStep(thread, time));
    }));
    if (had) $("doing").children[picked % scene.programs.length]?.focus();
  },
});
