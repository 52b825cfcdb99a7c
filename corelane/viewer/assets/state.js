// The page's data, what is chosen in it, and the panels that show both.

const data = JSON.parse($("data").textContent);
const darkness = matchMedia("(prefers-color-scheme: dark)");
let scene, tracks;

/**
 * A core, a row of the source, a tile to follow, and a time in ticks, which is null for the whole run. A `thread`, whose
 * step at that time is described, a `link`, a `sender` and some `words` last until the next choice.
 */
const chosen = { core: 0, row: -1, tile: -1, time: null };
const PASSING = { thread: -1, link: -1, sender: -1, words: null };

/** Each may have `open` for a new scene, `move` for a new core, line or tile, and `tick` for any choice. */
const panels = [];

function choose(changes) {
  const moved = ["core", "row", "tile"].some((key) => key in changes);
  Object.assign(chosen, PASSING, !moved && { link: chosen.link }, changes);
  for (const panel of moved ? panels : []) panel.move?.(changes);
  for (const panel of panels) panel.tick?.(changes);
}

function openScene(number) {
  const unpack = (lists) => lists.map((numbers) => new Track(numbers));
  const bytesOf = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  scene = data.scenes[number];
  tracks = {
    threads: unpack(scene.threads),
    occupancy: unpack(scene.occupancy),
    bands: unpack(scene.bands),
    flows: unpack(scene.flows.map((flow) => flow.active)),
    critical: new Track(scene.critical),
    criticalThreads: new Track(scene.criticalThreads),
    details: unpack(scene.detailed),
    banks: scene.banks.map(bytesOf),
    links: Object.fromEntries(Object.entries(scene.links).map(([link, text]) => [link, bytesOf(text)])),
  };
  Object.assign(chosen, PASSING, { core: Math.min(1, scene.cores.length - 1), row: -1, tile: -1, time: null });
  for (const panel of panels) panel.open?.(number);
  const first = scene.fault?.parties[0];
  if (first) visit(first);
  else choose({ core: chosen.core, row: scene.fault?.row ?? -1 });
}

/** Goes to a party to a fault, or to a finding, which may have only a line. */
function visit({ text, row, core = chosen.core, thread = -1, time = null, tile = -1 }) {
  choose({ core, row, time, thread, tile, words: text });
}

const themed = (colour) => (darkness.matches ? (data.dark[colour] ?? colour) : colour);
const colourOfState = (state) => themed(data.states[state][1]);
const coreName = (core) => `(${scene.cores[core].join(", ")})`;
const lineName = (row) => (row < 0 ? "" : `line ${scene.source[row][0]}`);
const threadsOf = (core) => scene.programs.map((_, n) => core * scene.programs.length + n);
const coreOf = (thread) => Math.floor(thread / scene.programs.length);
const programOf = (thread) => scene.programs[thread % scene.programs.length][0];
const occupancyOf = (ring) => tracks.occupancy[chosen.core * scene.rings.length + ring];
const cyclesAt = (time) => (time * scene.cycles) / data.ticks;
const cyclesText = (time) => grouped(cyclesAt(time));

/** What a thread does at a time, in words that name the block, with that tile and the core that it comes from. */
function stepAt(thread, time) {
  const [state, text, row = -1] = scene.activities[tracks.threads[thread].at(time)] ?? [];
  const [detail, sender, tile] = scene.details[tracks.details[thread]?.at(time)] ?? ["", -1, -1];
  const stage = scene.stages[tracks.bands[thread]?.at(time)], where = stage ? `, in stage ${stage.title}` : "";
  const ended = scene.fault?.cut ? "gets no further before the fault" : "has finished";
  return { state, row, sender, tile, words: `\`${programOf(thread)}\` ${text ?? ended}${detail && ` (${detail})`}${where}` };
}

function chooseStep(thread, time, row = stepAt(thread, time).row) {
  const step = stepAt(thread, time), own = step.row === row;
  choose({ core: coreOf(thread), row, time, thread, tile: own ? step.tile : -1, sender: own ? step.sender : -1 });
}

/** Lets a node choose a row of the source, if there is one. */
function linked(node, row) {
  return row < 0 ? node : choosable(node, () => chooseRow(row));
}

function chooseRow(row) {
  choose({ row, tile: -1 });
  $("source-panel").scrollIntoView({ block: "nearest" });
}
