// What the timeline shows: the critical path, the chosen core, and one program on all cores.

const ROOM_FOR_CORES = 64, FADED = 0.15; // the fewest pixels, and the strength of lines that are not chosen
const FEW_BUFFERS = 8; // more of them come last, or the other cores would be far out of sight
let palette = [];

const threadOf = (row, time) => (row?.track === tracks.critical ? tracks.criticalThreads.at(time) : row?.thread) ?? -1;
const runs = (program, row) => scene.cores.some((_, core) =>
  tracks.threads[threadsOf(core)[program]].values.some((activity) => scene.activities[activity][2] === row));

function pickRow(row, time) {
  const thread = threadOf(row, time ?? chosen.time ?? 0), stage = row?.titles && time !== null && scene.stages[row.track.at(time)];
  if (stage) return choose({ row: stage.row, tile: -1, time, words: `${row.name} is in ${stage.text}` });
  if (thread < 0 || time === null) choose({ core: thread < 0 ? chosen.core : coreOf(thread), time: time ?? chosen.time });
  else chooseStep(thread, time, scene.activities[row.track.at(time)]?.[2] ?? -1);
}

function showTooltip(row, time, event) {
  const index = row?.track.indexAt(time), value = row?.track.values[index], tip = $("tooltip");
  tip.hidden = value === undefined;
  if (tip.hidden) return;
  const length = `for ${cyclesText(row.track.ends[index] - (row.track.ends[index - 1] ?? 0))} ${scene.unit}`;
  if (row.depth) {
    tip.replaceChildren(...prose(`\`${row.name}\` holds ${value} of ${row.depth} blocks, ${length}`));
  } else if (row.titles) {
    tip.replaceChildren(...prose(`${row.name} is in ${scene.stages[value]?.text ?? "no stage"}\n${length}`));
  } else {
    const [, text, line] = scene.activities[value], thread = threadOf(row, time), step = thread < 0 ? null : stepAt(thread, time);
    // The critical path may run through a transfer while its program does something else.
    const words = step?.row === line ? step.words : text, where = step ? `Core ${coreName(coreOf(thread))}: ` : "";
    tip.replaceChildren(...prose(`${where}${words}\n${length}, ${lineName(line)}`));
  }
  tip.style.left = "0";
  tip.style.left = `${Math.max(Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20), 0)}px`;
  tip.style.top = `${event.clientY - tip.offsetHeight - 10}px`;
}

/** Ever shorter labels for a step, down to the name of what it writes or waits for. */
function namesOf(activity) {
  const text = scene.activities[activity][1];
  return [plain(text).replace(/^waits for (a block of|the) /, "waits for "), text.split("`").at(-2) ?? ""];
}

const timeline = new Timeline($("timeline"), data.ticks, {
  colourOf: (activity) => palette[activity],
  namesOf,
  cyclesAt,
  unit: () => scene.unit,
  held: data.colours.held,
  marks: () => scene.fault?.parties ?? [],
  outlines: () => journey,
  time: () => chosen.time,
  picked: pickRow,
  hovered: showTooltip,
});

/** A row of steps, under the stages that they belong to if the launch is fused. */
function banded(row, bands, name) {
  return bands ? [{ name, height: 12, track: bands, titles: scene.stages.map((stage) => stage.title) }, row] : [row];
}

function rowsOfThread(thread) {
  const row = { label: programOf(thread), height: 19, track: tracks.threads[thread], cuts: tracks.details[thread], thread };
  return banded(row, tracks.bands[thread], `Core ${coreName(coreOf(thread))}: \`${row.label}\``);
}

function rowsOfCores(program, room) {
  const count = scene.cores.length, height = Math.min(Math.max(Math.floor(Math.max(room, ROOM_FOR_CORES) / count), 1), 16);
  const labelled = 2 ** Math.ceil(Math.log2(Math.ceil(11 / height)));
  return scene.cores.map((_, core) => {
    const thread = threadsOf(core)[program], label = core % labelled ? "" : coreName(core);
    return { label, height, track: tracks.threads[thread], thread, chosen: core === chosen.core };
  });
}

function showRows() {
  const { core, row, tile, thread } = chosen, program = Number($("program").value), rows = [];
  const singled = row >= 0 && tile < 0 && thread < 0 && scene.activities.some((activity) => activity[2] === row);
  const paper = channelsOf(cssColour("--panel"));
  palette = scene.activities.map(([state, , own]) =>
    channelsOf(colourOfState(state)).map((part, n) => paper[n] + (part - paper[n]) * (singled && own !== row ? FADED : 1)));
  if (!scene.fault) rows.push(...banded({ label: "critical path", height: 19, track: tracks.critical }, tracks.bands.at(-1), "The critical path"));
  rows.push({ label: `Core ${coreName(core)}`, height: 15 });
  rows.push(...threadsOf(core).flatMap(rowsOfThread));
  const buffers = scene.rings.map(([name, depth], n) => ({ label: `${name} (holds ${depth})`, height: 12, depth, name, track: occupancyOf(n) }));
  if (buffers.length <= FEW_BUFFERS) rows.push(...buffers);
  if (scene.cores.length > 1 && scene.programs.length) {
    rows.push({ label: `All cores: ${scene.programs[program][0]}`, height: 17 });
    const room = $("timeline-view").clientHeight - rows.reduce((sum, one) => sum + one.height, AXIS + 6);
    rows.push(...rowsOfCores(program, room), { height: 6 });
  }
  if (buffers.length > FEW_BUFFERS) rows.push({ label: `Buffers of core ${coreName(core)}`, height: 15 }, ...buffers);
  timeline.rows = rows;
  timeline.draw();
}

const zoomCentre = () => (chosen.time !== null && chosen.time >= timeline.from && chosen.time <= timeline.to ? chosen.time : undefined);
$("zoom-in").onclick = () => timeline.zoom(0.4, zoomCentre());
$("zoom-out").onclick = () => timeline.zoom(2.5, zoomCentre());
$("zoom-fit").onclick = () => timeline.show(0, data.ticks);
$("program").onchange = showRows;
new ResizeObserver(() => scene && showRows()).observe($("timeline-view"), { box: "border-box" });

panels.push({
  open() {
    const used = new Set(scene.activities.map(([state]) => state));
    const states = Object.keys(data.states).filter((state) => used.has(state));
    const entries = states.map((state) => [colourOfState(state), data.states[state][0]]);
    if (scene.rings.length) entries.push([data.colours.held, "blocks in a buffer"]);
    $("states").replaceChildren(...entries.map(([colour, words]) => make("span", {}, swatch(colour), words)));
    $("kind").textContent = scene.kind;
    $("program").replaceChildren(...scene.programs.map(([name], n) => make("option", { value: n }, `all cores: ${name}`)));
    $("program").value = Math.max(scene.programs.findIndex(([, role]) => role === "compute"), 0);
    Object.assign(timeline, { from: 0, to: data.ticks, focused: -1 });
  },
  move() {
    // The rows of all cores would be blank if they showed a program that never runs the line.
    const { row, thread, words } = chosen, running = scene.programs.findIndex((_, program) => row >= 0 && runs(program, row));
    if (thread >= 0 && words !== null) $("program").value = thread % scene.programs.length;
    else if (thread < 0 && running >= 0 && !runs(Number($("program").value), row)) $("program").value = running;
    showRows();
  },
  tick(changes) {
    if (chosen.time !== null && "time" in changes) timeline.reveal(chosen.time);
    timeline.drawCursor();
  },
});
