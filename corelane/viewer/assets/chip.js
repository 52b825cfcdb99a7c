// The chip: its cores' states, its links' loads, and the routes of what is chosen.

const zooms = { "chip-panel": new Zoom($("chip"), 0.7, 2), "core-panel": new Zoom($("wiring"), 0.72, 1.2) };
const pictures = new Tabs($("picture-tabs"), () => zooms[pictures.shown].apply());
$("enlarge").onclick = () => zooms[pictures.shown].by(1.5);
$("shrink").onclick = () => zooms[pictures.shown].by(1 / 1.5);
pictures.show("chip-panel");

function chooseBusiest() {
  const { name, link, core } = scene.busiest;
  pictures.show("chip-panel");
  choose({ row: -1, tile: -1, time: null, link, core: core < 0 ? chosen.core : core, words: `The busiest: ${name}` });
  reveal($("chip"), all("chip", ".busiest")[0]);
  $("pictures").scrollIntoView({ block: "nearest" });
}

/** The flows to draw: those of the chosen link, tile or line, or else those of the moment or of the chosen core. */
function visibleFlows() {
  const { core, row, time, link, tile } = chosen, flows = scene.flows;
  const involves = (flow) => flow.core === core || flow.receivers.includes(core);
  const active = (n) => time === null || tracks.flows[n].at(time);
  if (link >= 0) return flows.map((flow) => flow.links.includes(link));
  if (tile >= 0) {
    const taken = new Set(journey.map((step) => step.flow));
    return flows.map((_, n) => taken.has(n));
  }
  const ofLine = flows.filter((flow) => row >= 0 && flow.row === row);
  if (ofLine.length) {
    // A core that only receives is shown its senders. One that also sends would be in every tree of its group.
    const sends = ofLine.some((flow) => flow.core === core && flow.receivers.length), own = ofLine.some(involves);
    const wanted = (flow) => (time === null && sends ? flow.core === core : own ? involves(flow) : flow.receivers.length);
    return flows.map((flow, n) => flow.row === row && wanted(flow) && active(n));
  }
  if (time !== null) return flows.map((flow, n) => active(n) && (flow.core === core || flow.receivers.length));
  const first = (flow) => flows.find((one) => one.row === flow.row && one.receivers.length && one.core === core)
    ?? flows.find((one) => one.row === flow.row && one.receivers.includes(core));
  return flows.map((flow) => flow.receivers.length && involves(flow) && flow.core === first(flow).core);
}

function showChipLegend() {
  const entry = (...parts) => make("span", {}, ...parts);
  const entries = [entry(...prose(`A core's bars: ${scene.programs.map(([name]) => `\`${name}\``).join(", ")}`))];
  if (Object.keys(scene.links).length) {
    entries.push(entry("link idle ", ...data.heat.map((colour) => swatch(themed(colour), "ramp")), make("span", { id: "hottest" })));
    entries.push(entry(swatch("none", "dashed"), "DRAM route"));
  }
  if (all("chip", ".busiest").length) entries.push(choosable(entry(swatch(data.colours.busiest), "the busiest"), chooseBusiest));
  if (scene.flows.some((flow) => flow.receivers.length)) entries.push(entry(swatch("var(--tile)"), "sent, from the thick rim"));
  $("chip-legend").replaceChildren(...entries);
}

function showLoads(time) {
  const whole = time === null, steps = data.heat.length - 1;
  const loadOf = (bins) => bins[Math.floor((time / data.ticks) * bins.length)] / 255;
  if ($("hottest")) $("hottest").textContent = whole ? ` ${(100 * scene.peak).toPrecision(2)}% busy` : " full";
  for (const link of all("chip", "[data-link]")) {
    const load = whole ? 0 : loadOf(tracks.links[link.dataset.link]), { average, tip } = link.dataset;
    link.setAttribute("color", whole ? average : data.heat[load && 1 + Math.min(Math.floor(load * steps), steps - 1)]);
    link.classList.toggle("on", Number(link.dataset.link) === chosen.link);
    link.firstElementChild.textContent = whole ? tip : `${tip.split(":")[0]}: busy ${percent(load)} at this moment`;
  }
  for (const bank of all("chip", "[data-bank]")) {
    bank.setAttribute("width", whole ? bank.dataset.average : loadOf(tracks.banks[bank.dataset.bank]) * bank.dataset.full);
  }
}

panels.push({
  open() {
    $("chip").innerHTML = scene.pictures.chip; // built and escaped by svg.py
    for (const core of all("chip", "[data-core]")) choosable(core, () => choose({ core: Number(core.dataset.core) }));
    for (const link of all("chip", "[data-link]")) {
      Object.assign(link.dataset, { average: link.getAttribute("color"), tip: link.firstElementChild.textContent });
      choosable(link, () => choose({ row: -1, tile: -1, link: Number(link.dataset.link) }));
    }
    for (const halo of all("chip", ".busiest")) halo.onclick = chooseBusiest;
    for (const bank of all("chip", "[data-bank]")) bank.dataset.average = bank.getAttribute("width");
    roving(all("chip", "[data-core]"), scene.cores.at(-1)[1] + 1);
    roving(all("chip", "[data-link]"));
    showChipLegend();
    Object.assign(zooms["chip-panel"], { factor: 1 }).apply();
  },
  move(changes) {
    const visited = new Set(journey.map((step) => coreOf(step.thread)));
    mark(all("chip", "[data-core]"), "on", (n) => n === chosen.core);
    mark(all("chip", "[data-core]"), "visited", (n) => visited.has(n));
    if ("core" in changes) reveal($("chip"), all("chip", ".core.on")[0]);
  },
  tick() {
    const { time } = chosen, visible = visibleFlows();
    for (const bar of all("chip", "[data-thread]")) {
      const activity = time === null ? null : scene.activities[tracks.threads[bar.dataset.thread].at(time)];
      bar.setAttribute("fill", time === null ? "none" : activity ? colourOfState(activity[0]) : "white");
    }
    all("chip", "[data-flow]").forEach((drawn, n) => drawn.setAttribute("display", visible[n] ? "inline" : "none"));
    mark(all("chip", "[data-core]"), "sender", (n) => n === chosen.sender);
    showLoads(time);
  },
});
