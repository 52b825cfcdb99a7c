// Ties the panels together. The kernel's names and source only ever reach the page as text nodes.

const data = JSON.parse(document.getElementById("data").textContent);
const $ = (id) => document.getElementById(id);
const all = (id, selector) => [...$(id).querySelectorAll(selector)];
const percent = (share) => `${Math.round(100 * share)}%`;
const bytesOf = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));

/**
 * What is chosen: a core, a row of the source, and a time in ticks, which is null for the whole run. A `thread`, whose
 * step at that time is described, and a `link` last until the next choice.
 */
const chosen = { core: 0, row: -1, time: null, thread: -1, link: -1, singled: false };
let scene, tracks, palette, player = null;

function make(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Text in which `names` are set as code. */
const prose = (text) => text.split("`").map((part, n) => (n % 2 ? make("code", {}, part) : part));
const colourOfState = (state) => data.states[state][1];
const coreName = (core) => `(${scene.cores[core].join(", ")})`;
const lineName = (row) => (row < 0 ? "" : `line ${scene.source[row][0]}`);
const threadsOf = (core) => scene.programs.map((_, n) => core * scene.programs.length + n);
const cyclesAt = (time) => (time * scene.cycles) / data.ticks;
const cyclesText = (time) => Math.round(cyclesAt(time)).toLocaleString("en");

function swatch(colour, className = "") {
  const node = make("i", { className });
  node.style.background = colour;
  return node;
}

function linked(node, row) {
  if (row >= 0) choosable(node, () => choose({ row })).classList.add("link");
  return node;
}

function barRow(share, colour, text, row = -1) {
  const bar = swatch(colour);
  bar.style.width = percent(Math.min(share, 1));
  const cells = [make("span", { className: "bar" }, bar), make("b", {}, percent(share)), make("span", {}, ...prose(text))];
  return linked(make("div", { className: "row" }, ...cells, make("small", {}, lineName(row))), row);
}

function activityRow([activity, share]) {
  const [state, text, row] = scene.activities[activity];
  return barRow(share, colourOfState(state), text, row);
}

// What is drawn once for a scene.

function openScene(number) {
  scene = data.scenes[number];
  const unpack = (lists) => lists.map((numbers) => new Track(numbers));
  tracks = {
    threads: unpack(scene.threads),
    occupancy: unpack(scene.occupancy),
    flows: unpack(scene.flows.map((flow) => flow.active)),
    critical: new Track(scene.critical),
    criticalThreads: new Track(scene.criticalThreads),
    details: unpack(scene.detailed),
    banks: scene.banks.map(bytesOf),
    links: Object.fromEntries(Object.entries(scene.links).map(([link, text]) => [link, bytesOf(text)])),
  };
  $("scenes").value = number;
  showHeader();
  showFault();
  showPictures();
  showSource();
  showTables();
  const options = scene.programs.map(([name], n) => make("option", { value: n }, `all cores: ${name}`));
  $("program").replaceChildren(...options);
  $("program").value = Math.max(scene.programs.findIndex(([, role]) => role === "compute"), 0);
  [timeline.from, timeline.to] = [0, data.ticks];
  Object.assign(chosen, { core: Math.min(1, scene.cores.length - 1), row: -1, time: null });
  if (scene.fault?.parties.length) chooseParty(0);
  else choose({ core: chosen.core, row: scene.fault?.row ?? -1 });
}

function showHeader() {
  $("title").textContent = scene.title;
  $("call").textContent = scene.call;
  $("machine").textContent = `on ${scene.machine}`;
  Object.assign($("verdict"), { textContent: scene.verdict, className: scene.status });
  $("whole").textContent = `Average of the ${scene.whole}`;
  const cards = scene.figures.map(([name, value, remark]) =>
    make("div", {}, make("small", {}, name), make("b", {}, value), make("small", {}, remark)));
  if (scene.advice.length) {
    const lines = scene.advice.map(([text, row]) => linked(make("div", {}, ...prose(text)), row));
    cards.push(make("div", { className: "advice" }, make("small", {}, "advice, tried in the model"), ...lines));
  }
  $("figures").replaceChildren(...cards);
  $("figures").hidden = !cards.length;
  $("notes").replaceChildren(...scene.notes.map((note) => make("p", {}, ...prose(note))));
}

function showFault() {
  const fault = scene.fault;
  $("fault").hidden = !fault;
  $("limit-panel").hidden = $("time-panel").hidden = Boolean(fault);
  if (!fault) return;
  $("fault-heading").replaceChildren(...prose(fault.heading));
  $("parties").replaceChildren(...fault.parties.map(({ text, place, row }, n) => {
    const line = row === fault.parties[n - 1]?.row || row < 0 ? [] : [make("code", {}, scene.source[row][1].trim())];
    const item = make("li", { className: "link" }, ...prose(text), " ", make("small", {}, place), ...line);
    return choosable(item, () => chooseParty(n));
  }));
  const more = fault.unlisted ? `There are ${fault.unlisted} more. ` : "";
  const blocked = fault.blocked ? `Other programs that are stuck too: ${fault.blocked}. ` : "";
  $("fault-hint").replaceChildren(...prose(more + blocked + fault.hint));
  $("fault-message").textContent = fault.message;
}

function showPictures() {
  for (const [id, markup] of Object.entries(scene.pictures)) {
    $(id).innerHTML = markup; // built and escaped by svg.py
  }
  const heights = ["chip", "wiring"].map((id) => $(id).firstElementChild.viewBox.baseVal.height);
  document.body.style.setProperty("--tall", `${Math.min(Math.max(heights[0] + 100, heights[1] + 100, 460), 720)}px`);
  document.body.classList.toggle("wide-core", $("wiring").firstElementChild.viewBox.baseVal.width > 470);
  $("roofline-panel").hidden = !scene.pictures.roofline;
  for (const core of all("chip", "[data-core]")) choosable(core, () => choose({ core: Number(core.dataset.core) }));
  for (const link of all("chip", "[data-link]")) {
    Object.assign(link.dataset, { average: link.getAttribute("color"), tip: link.firstElementChild.textContent });
    choosable(link, () => choose({ row: -1, link: Number(link.dataset.link) }));
  }
  for (const mark of all("chip", ".busiest")) mark.onclick = chooseBusiest;
  for (const bank of all("chip", "[data-bank]")) bank.dataset.average = bank.getAttribute("width");
  for (const node of all("wiring", "[data-node]")) choosable(node, () => choose({ row: scene.nodes[node.dataset.node] }));
  for (const arc of all("wiring", "[data-arc]")) choosable(arc, () => choose({ row: scene.arcs[arc.dataset.arc][1][0] }));
  roving(all("chip", "[data-core]"), scene.columns);
  roving(all("chip", "[data-link]"));
  roving(all("wiring", "[data-node], [data-arc]"));

  const names = scene.programs.map(([name]) => `\`${name}\``).join(", ");
  const used = new Set(scene.activities.map(([state]) => state));
  const states = () => Object.entries(data.states).filter(([state]) => used.has(state))
    .map(([, [words, colour]]) => make("span", {}, swatch(colour), words));
  const entries = [make("span", {}, ...prose(`A core has a bar each for ${names}:`)), ...states()];
  if (Object.keys(scene.links).length) {
    entries.push(make("span", {}, "link idle ", ...data.heat.map((colour) => swatch(colour, "ramp")), make("span", { id: "hottest" })));
    if (all("chip", ".busiest").length) entries.push(make("span", {}, swatch("#ea580c"), "the busiest link or port"));
    entries.push(make("span", { id: "routes-legend" }, swatch("none", "dashed"), "this core's DRAM routes"));
  }
  if (scene.flows.some((flow) => flow.receivers.length)) {
    entries.push(make("span", {}, swatch("#9333ea"), "multicast or send, from the thick rim"));
  }
  entries.push(make("span", {}, swatch(data.heat.at(-2), "meter"), "how busy a DRAM bank is"));
  $("chip-legend").replaceChildren(...entries);
  $("states").replaceChildren(...states(), make("span", {}, swatch("#b7791f"), "blocks in a buffer"));
  for (const zoom of Object.values(zooms)) Object.assign(zoom, { factor: 1 }).apply();
}

function showSource() {
  $("source").replaceChildren(...scene.source.map(([line, text], row) => {
    if (!line) return make("div", { className: "file" }, text);
    // Half the indentation leaves room for the code, and a line that is still too long wraps under its own start.
    const code = make("span", { className: "code" }, text.trimStart());
    const indent = make("span", {}, " ".repeat((text.length - text.trimStart().length) / 2));
    const cells = [make("span", { className: "share" }), make("span", { className: "number" }, String(line)), indent, code];
    const toggle = () => choose({ row: chosen.row === row && chosen.singled ? -1 : row });
    return choosable(make("div", { className: "link" }, ...cells), toggle);
  }));
  roving(all("source", ".link"));
  for (const { row } of scene.fault ? [scene.fault, ...scene.fault.parties] : []) $("source").children[row]?.classList.add("blamed");
}

function showTables() {
  $("shares").replaceChildren(...scene.programs.flatMap(([name, , row], n) =>
    [linked(make("h3", {}, make("code", {}, name)), row), ...scene.shares[n].map(activityRow)]));
  const resources = { compute: "the busiest core's arithmetic", DRAM: "DRAM", network: "the busiest link" };
  if (scene.busiest) resources.network = `the busiest link: ${scene.busiest.name}`;
  $("bounds").replaceChildren(...scene.bounds.map(([name, share]) => {
    const row = barRow(share, "#475569", resources[name]);
    if (name === "network" && scene.busiest) choosable(row, chooseBusiest).classList.add("link");
    return row;
  }));
  $("bounds").previousElementSibling.hidden = !scene.bounds.length;
  $("kind").textContent = scene.kind;
  $("path").replaceChildren(...scene.path.map(activityRow));
  const ranks = scene.ranking.map(([time, text]) => make("div", {}, make("b", {}, time), ` ${text}`));
  $("ranking").replaceChildren(...(ranks.length ? [make("h3", {}, "Mappings, as predicted"), ...ranks] : []));
}

// What follows the choice.

function chooseParty(number) {
  const { core, row, time, thread } = scene.fault.parties[number];
  $("program").value = thread % scene.programs.length;
  all("parties", "li").forEach((item, n) => item.classList.toggle("on", n === number));
  choose({ core, row, time, thread, singled: false });
  zooms.wiring.centre(".blamed");
}

function chooseBusiest() {
  const { link, core } = scene.busiest;
  choose({ row: -1, link, core: core < 0 ? chosen.core : core });
  $("chip-panel").scrollIntoView({ block: "center" });
}

function choose(changes) {
  const moved = "core" in changes || "row" in changes;
  Object.assign(chosen, moved && { thread: -1, link: -1 }, "row" in changes && { singled: true }, changes);
  if (!moved && "time" in changes) chosen.thread = -1;
  if (chosen.time !== null && "time" in changes) timeline.reveal(chosen.time);
  if (moved) {
    showCore();
    showRow();
    showTimeline();
  }
  showMoment();
}

function showCore() {
  $("core-title").textContent = `Core ${coreName(chosen.core)}`;
  all("chip", "[data-core]").forEach((core, n) => core.classList.toggle("on", n === chosen.core));
  all("wiring", "[data-arc]").forEach((arc, n) => {
    const count = scene.counts[chosen.core][n], relayed = arc.classList.toggle("relayed", scene.relayed[chosen.core].includes(n));
    arc.setAttribute("opacity", count ? 1 : 0.35);
    arc.querySelector("text").textContent = (relayed ? "relayed" : scene.arcs[n][0]) + (count ? ` ×${count.toLocaleString("en")}` : "");
  });
  const blamed = (scene.fault?.parties ?? []).filter((party) => party.core === chosen.core).flatMap((party) => party.nodes);
  all("wiring", "[data-node]").forEach((node, n) => node.classList.toggle("blamed", blamed.includes(n)));

  // Several programs may share a line. It shows the one that spends the longest there.
  const rows = new Map();
  for (const thread of threadsOf(chosen.core)) {
    const spent = scene.activities.map(() => 0), own = new Map();
    tracks.threads[thread].each(0, data.ticks, (start, end, n) => (spent[n] += (end - start) / data.ticks));
    scene.activities.forEach(([state, , row], n) => {
      const entry = own.get(row) ?? own.set(row, { share: 0, most: 0 }).get(row);
      if (spent[n] > entry.most) Object.assign(entry, { most: spent[n], state });
      entry.share += spent[n];
    });
    for (const [row, entry] of own) if (entry.share > (rows.get(row)?.share ?? 0)) rows.set(row, entry);
  }
  [...$("source").children].forEach((line, row) => {
    const cell = line.querySelector(".share"), { share = 0, state } = rows.get(row) ?? {}, notable = share >= 0.005;
    if (!cell) return;
    cell.textContent = notable ? percent(share) : "";
    cell.title = notable ? data.states[state][0] : "";
    cell.style.background = notable ? `linear-gradient(90deg, ${colourOfState(state)}aa ${percent(share)}, #f1f5f9 0)` : "";
  });
}

function showRow() {
  [...$("source").children].forEach((line, row) => line.classList.toggle("on", row === chosen.row));
  const line = $("source").children[chosen.row], view = $("source");
  if (line && (line.offsetTop < view.scrollTop || line.offsetTop > view.scrollTop + view.clientHeight - 40)) {
    view.scrollTop = line.offsetTop - view.clientHeight / 2;
  }
  all("wiring", "[data-node]").forEach((node, n) => node.classList.toggle("on", chosen.row >= 0 && scene.nodes[n] === chosen.row));
  all("wiring", "[data-arc]").forEach((arc, n) => arc.classList.toggle("on", chosen.row >= 0 && scene.arcs[n][1].includes(chosen.row)));
}

function showTimeline(follow = true) {
  const singled = chosen.singled && chosen.row >= 0 && scene.activities.some(([, , row]) => row === chosen.row);
  const count = scene.cores.length, rows = [];
  // The rows of all cores would be blank if they showed a program that never runs the line.
  const runs = (program) => scene.cores.some((_, core) =>
    tracks.threads[threadsOf(core)[program]].values.some((activity) => scene.activities[activity][2] === chosen.row));
  if (singled && follow && !runs(Number($("program").value))) {
    $("program").value = Math.max(scene.programs.findIndex((_, program) => runs(program)), 0);
  }
  const program = Number($("program").value);
  palette = scene.activities.map(([state, , row]) => {
    const colour = [1, 3, 5].map((at) => parseInt(colourOfState(state).substr(at, 2), 16));
    return singled && row !== chosen.row ? colour.map((part) => 255 - (255 - part) * 0.15) : colour;
  });
  if (!scene.fault) rows.push({ label: "critical path", height: 22, track: tracks.critical });
  rows.push({ label: `Core ${coreName(chosen.core)}`, height: 20 });
  threadsOf(chosen.core).forEach((thread, n) =>
    rows.push({ label: scene.programs[n][0], height: 22, track: tracks.threads[thread], thread, core: chosen.core }));
  scene.rings.forEach(([name, depth], n) =>
    rows.push({ label: `${name} (holds ${depth})`, height: 18, depth, name, track: occupancyOf(n) }));
  if (count > 1 && scene.programs.length) {
    rows.push({ label: `All cores: ${scene.programs[program][0]}`, height: 22 });
    const height = Math.min(Math.max(Math.floor(200 / count), 1), 18), every = Math.ceil(12 / height);
    const step = every > 1 ? 2 ** Math.ceil(Math.log2(every)) : 1;
    scene.cores.forEach((_, core) => {
      const thread = threadsOf(core)[program], label = core % step ? "" : coreName(core);
      rows.push({ label, height, track: tracks.threads[thread], thread, core, chosen: core === chosen.core });
    });
    rows.push({ height: 6 });
  }
  timeline.rows = rows;
  timeline.draw();
}

function occupancyOf(ring) {
  return tracks.occupancy[chosen.core * scene.rings.length + ring];
}

/** What a thread does at a time, in words that name the block, and the core that this comes from. */
function stepAt(thread, time) {
  const [state, text, row] = scene.activities[tracks.threads[thread].at(time)] ?? [];
  const [detail, sender] = scene.details[tracks.details[thread]?.at(time)] ?? ["", -1];
  const ended = scene.fault?.cut ? "gets no further before the fault" : "has finished";
  const words = `\`${scene.programs[thread % scene.programs.length][0]}\` ${text ?? ended}${detail && ` (${detail})`}`;
  return { state, words, row: row ?? -1, sender };
}

/** The flows to draw: those of the chosen link or line, or else those of the moment or of the chosen core. */
function visibleFlows() {
  const { core, row, time, link } = chosen, flows = scene.flows;
  const involves = (flow) => flow.core === core || flow.receivers.includes(core);
  if (link >= 0) return flows.map((flow) => flow.links.includes(link));
  const ofLine = flows.filter((flow) => row >= 0 && flow.row === row), active = (n) => time === null || tracks.flows[n].at(time);
  if (ofLine.length) {
    const own = ofLine.some(involves);
    return flows.map((flow, n) => flow.row === row && (own ? involves(flow) : flow.receivers.length) && active(n));
  }
  return flows.map((flow, n) => (time === null ? flow.receivers.length && involves(flow) : active(n) && (flow.core === core || flow.receivers.length)));
}

/** Says what is chosen, in the bar that is always in sight. */
function showChoice() {
  const { core, row, time, thread, link } = chosen, step = thread >= 0 && time !== null ? stepAt(thread, time) : null;
  const shown = step && (step.row === row || row < 0) ? `: ${step.words}` : "";
  const party = scene.fault?.parties.find((one) => one.thread === thread && one.time === time && one.row === row);
  const words = link >= 0 ? all("chip", `[data-link="${link}"] title`)[0].textContent : party?.text;
  const line = row < 0 ? [] : [` · ${lineName(row)}: `, make("code", {}, scene.source[row][1].trim())];
  $("choice").replaceChildren(...prose(words ?? `Core ${coreName(core)}${shown}`), ...line);
  all("chip", "[data-core]").forEach((drawn, n) => drawn.classList.toggle("sender", n === step?.sender));
}

function showMoment() {
  const { time } = chosen, whole = time === null;
  const loadOf = (bins) => bins[Math.floor((time / data.ticks) * bins.length)] / 255;
  const doing = (thread) => scene.activities[tracks.threads[thread].at(time)];
  $("whole").classList.toggle("on", whole);
  $("slider").value = time ?? 0;
  if ($("routes-legend")) $("routes-legend").hidden = whole && chosen.row < 0;
  if ($("hottest")) $("hottest").textContent = whole ? ` ${(100 * scene.peak).toPrecision(2)}% busy` : " full";
  $("clock").textContent = whole ? "drag the slider to see one moment" : `at ${cyclesText(time)} of ${cyclesText(data.ticks)} ${scene.unit}`;
  $("chip-note").textContent = `${whole ? "on average" : `at ${cyclesText(time)} ${scene.unit}`}. Click a core.`;

  for (const bar of all("chip", "[data-thread]")) {
    const activity = whole ? null : doing(bar.dataset.thread);
    bar.setAttribute("fill", whole ? "none" : activity ? colourOfState(activity[0]) : "white");
  }
  for (const link of all("chip", "[data-link]")) {
    const load = whole ? 0 : loadOf(tracks.links[link.dataset.link]), steps = data.heat.length - 1;
    link.setAttribute("color", whole ? link.dataset.average : data.heat[load && 1 + Math.min(Math.floor(load * steps), steps - 1)]);
    link.classList.toggle("on", Number(link.dataset.link) === chosen.link);
    link.firstElementChild.textContent = whole ? link.dataset.tip : `${link.dataset.tip.split(":")[0]}: busy ${percent(load)} at this moment`;
  }
  for (const bank of all("chip", "[data-bank]")) {
    bank.setAttribute("width", whole ? bank.dataset.average : loadOf(tracks.banks[bank.dataset.bank]) * bank.dataset.full);
  }
  const visible = visibleFlows();
  all("chip", "[data-flow]").forEach((drawn, n) => drawn.setAttribute("display", visible[n] ? "inline" : "none"));

  scene.rings.forEach(([, depth, node], ring) => {
    let level = whole ? 0 : occupancyOf(ring).at(time);
    if (whole) occupancyOf(ring).each(0, data.ticks, (start, end, value) => (level += (value * (end - start)) / data.ticks));
    const slots = all("wiring", `[data-node="${node}"] [data-slot]`);
    slots.forEach((slot, n) => slot.setAttribute("fill", n < Math.round((level * slots.length) / depth) ? "#b7791f" : "white"));
  });
  const now = whole ? [] : threadsOf(chosen.core).map((thread) => stepAt(thread, time));
  $("doing").replaceChildren(...now.map(({ state, words, row }) =>
    linked(make("div", {}, swatch(state ? colourOfState(state) : "white"), ...prose(words)), row)));
  [...$("source").children].forEach((line, row) => line.classList.toggle("now", now.some((step) => step.row === row)));
  showChoice();
  timeline.drawCursor();
}

// The controls.

const zooms = { chip: new Zoom($("chip"), 0, 2), wiring: new Zoom($("wiring"), 0.68, 1.15) };
const threadOf = (row, time) => (row?.track === tracks.critical ? tracks.criticalThreads.at(time) : row?.thread) ?? -1;
const coreOf = (thread) => Math.floor(thread / scene.programs.length);

const timeline = new Timeline($("timeline"), data.ticks, {
  colourOf: (activity) => palette[activity],
  nameOf: (activity) => scene.activities[activity][1].replaceAll("`", ""),
  cyclesAt,
  unit: () => scene.unit,
  marks: () => scene.fault?.parties ?? [],
  time: () => chosen.time,
  picked(row, time) {
    const activity = row && !row.depth && time !== null ? scene.activities[row.track.at(time)] : null;
    const thread = threadOf(row, time ?? chosen.time ?? 0), core = thread < 0 ? chosen.core : coreOf(thread);
    choose({ core, row: activity ? activity[2] : -1, time: time ?? chosen.time, thread });
  },
  hovered(row, time, event) {
    const index = row?.track.indexAt(time), value = row?.track.values[index], tip = $("tooltip");
    tip.hidden = value === undefined;
    if (tip.hidden) return;
    const length = `for ${cyclesText(row.track.ends[index] - (row.track.ends[index - 1] ?? 0))} ${scene.unit}`;
    if (row.depth) {
      tip.replaceChildren(...prose(`\`${row.name}\` holds ${value} of ${row.depth} blocks, ${length}`));
    } else {
      const [, text, line] = scene.activities[value], thread = threadOf(row, time), step = thread < 0 ? null : stepAt(thread, time);
      // The critical path may run through a transfer while its program does something else.
      const words = step?.row === line ? step.words : text, where = step ? `Core ${coreName(coreOf(thread))}: ` : "";
      tip.replaceChildren(...prose(`${where}${words}\n${length}, ${lineName(line)}`));
    }
    tip.style.left = `${Math.max(Math.min(event.clientX + 12, innerWidth - 440), 0)}px`;
    tip.style.top = `${event.clientY - 56}px`;
  },
});

function setPlaying(playing) {
  clearInterval(player);
  $("play").textContent = playing ? "Pause" : "Play";
  player = !playing ? null : setInterval(() => {
    const next = (chosen.time ?? timeline.from) + (timeline.to - timeline.from) / 400;
    choose({ time: next >= data.ticks ? 0 : next });
  }, 50);
}

const zoomCentre = () => (chosen.time !== null && chosen.time >= timeline.from && chosen.time <= timeline.to ? chosen.time : undefined);
Object.assign($("slider"), { max: data.ticks - 1, step: "any", oninput: () => choose({ time: Number($("slider").value) }) });
$("play").onclick = () => setPlaying(player === null);
$("whole").onclick = () => {
  setPlaying(false);
  choose({ time: null });
};
$("zoom-in").onclick = () => timeline.zoom(0.4, zoomCentre());
$("zoom-out").onclick = () => timeline.zoom(2.5, zoomCentre());
$("zoom-fit").onclick = () => timeline.show(0, data.ticks);
$("program").onchange = () => showTimeline(false);
for (const [id, zoom] of Object.entries(zooms)) {
  $(`${id}-in`).onclick = () => zoom.by(1.5);
  $(`${id}-out`).onclick = () => zoom.by(1 / 1.5);
}
const isNamesake = (title) => data.scenes.filter((one) => one.title === title).length > 1;
$("scenes").append(...data.scenes.map(({ title, call, fault, figures, kind }, n) =>
  make("option", { value: n }, `${n + 1}. ${title}${isNamesake(title) ? ` of ${call}` : ""} (${fault ? "faulty" : `${figures[0][1]} ${kind}`})`)));
$("scenes").hidden = data.scenes.length < 2;
$("scenes").onchange = () => openScene(Number($("scenes").value));

const faulty = [(one) => one.fault?.parties.length, (one) => one.fault].map((test) => data.scenes.findIndex(test));
openScene(faulty.find((number) => number >= 0) ?? 0);
