// Ties the panels together. The kernel's names and source only ever reach the page as text nodes.

const data = JSON.parse(document.getElementById("data").textContent);
const $ = (id) => document.getElementById(id);
const all = (id, selector) => [...$(id).querySelectorAll(selector)];
const percent = (share) => `${Math.round(100 * share)}%`;
const bytesOf = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));

/** What is chosen: a core, a row of the source, and a time in ticks, which is null for the whole run. */
const chosen = { core: 0, row: -1, time: null };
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
  if (row >= 0) Object.assign(node, { onclick: () => choose({ row }) }).classList.add("link");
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
  $("parties").replaceChildren(...fault.parties.map((party, n) =>
    make("li", { className: "link", onclick: () => chooseParty(n) }, ...prose(party.text), " ", make("small", {}, party.place))));
  const more = fault.unlisted ? `The cycle goes on through ${fault.unlisted} more. ` : "";
  const blocked = fault.blocked ? `Other programs that are stuck too: ${fault.blocked}. ` : "";
  $("fault-hint").replaceChildren(...prose(more + blocked + fault.hint));
  $("fault-message").textContent = fault.message;
}

function showPictures() {
  for (const [id, markup] of Object.entries(scene.pictures)) {
    $(id).innerHTML = markup; // built and escaped by svg.py
    const picture = $(id).firstElementChild, most = { chip: 2, wiring: 1.15 }[id];
    if (most) picture.style.maxWidth = `${most * picture.viewBox.baseVal.width}px`;
  }
  const heights = ["chip", "wiring"].map((id) => $(id).firstElementChild.viewBox.baseVal.height);
  document.body.style.setProperty("--tall", `${Math.min(Math.max(heights[0] + 100, heights[1] + 100, 460), 720)}px`);
  document.body.classList.toggle("wide-core", $("wiring").firstElementChild.viewBox.baseVal.width > 470);
  $("roofline-panel").hidden = !scene.pictures.roofline;
  for (const core of all("chip", "[data-core]")) core.onclick = () => choose({ core: Number(core.dataset.core) });
  for (const link of all("chip", "[data-link]")) link.dataset.average = link.getAttribute("color");
  for (const bank of all("chip", "[data-bank]")) bank.dataset.average = bank.getAttribute("width");
  for (const node of all("wiring", "[data-node]")) node.onclick = () => choose({ row: scene.nodes[node.dataset.node] });
  for (const arc of all("wiring", "[data-arc]")) arc.onclick = () => choose({ row: scene.arcs[arc.dataset.arc][1][0] });

  const names = scene.programs.map(([name]) => `\`${name}\``).join(", ");
  const used = new Set(scene.activities.map(([state]) => state));
  const states = () => Object.entries(data.states).filter(([state]) => used.has(state))
    .map(([, [words, colour]]) => make("span", {}, swatch(colour), words));
  const entries = [make("span", {}, ...prose(`A core has a bar each for ${names}:`)), ...states()];
  if (Object.keys(scene.links).length) {
    entries.push(make("span", {}, "link idle ", ...data.heat.map((colour) => swatch(colour, "ramp")), " full"));
    entries.push(make("span", { id: "routes-legend" }, swatch("none", "dashed"), "this core's DRAM routes"));
  }
  if (scene.flows.some((flow) => flow.receivers.length)) {
    entries.push(make("span", {}, swatch("#9333ea"), "multicast or send, from the thick rim"));
  }
  entries.push(make("span", {}, swatch(data.heat.at(-2), "meter"), "how busy a DRAM bank is"));
  $("chip-legend").replaceChildren(...entries);
  $("states").replaceChildren(...states(), make("span", {}, swatch("#b7791f"), "blocks in a buffer"));
}

function showSource() {
  $("source").replaceChildren(...scene.source.map(([line, text], row) => {
    if (!line) return make("div", { className: "file" }, text);
    // Half the indentation leaves room for the code, and a line that is still too long wraps under its own start.
    const code = make("span", { className: "code" }, text.trimStart());
    const indent = make("span", {}, " ".repeat((text.length - text.trimStart().length) / 2));
    const cells = [make("span", { className: "share" }), make("span", { className: "number" }, String(line)), indent, code];
    return make("div", { className: "link", onclick: () => choose({ row: chosen.row === row ? -1 : row }) }, ...cells);
  }));
  for (const { row } of scene.fault ? [scene.fault, ...scene.fault.parties] : []) $("source").children[row]?.classList.add("blamed");
}

function showTables() {
  $("shares").replaceChildren(...scene.programs.flatMap(([name, , row], n) =>
    [linked(make("h3", {}, make("code", {}, name)), row), ...scene.shares[n].map(activityRow)]));
  const resources = { compute: "the busiest core's arithmetic", DRAM: "DRAM", network: "the busiest link" };
  $("bounds").replaceChildren(...scene.bounds.map(([name, share]) => barRow(share, "#475569", resources[name])));
  $("path").replaceChildren(...scene.path.map(activityRow));
  const ranks = scene.ranking.map(([time, text]) => make("div", {}, make("b", {}, time), ` ${text}`));
  $("ranking").replaceChildren(...(ranks.length ? [make("h3", {}, "Mappings, as predicted"), ...ranks] : []));
}

// What follows the choice.

function chooseParty(number) {
  const { core, row, time, thread } = scene.fault.parties[number];
  $("program").value = thread % scene.programs.length;
  all("parties", "li").forEach((item, n) => item.classList.toggle("on", n === number));
  choose({ core, row, time });
}

function choose(changes) {
  Object.assign(chosen, changes);
  if ("core" in changes || "row" in changes) {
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
    const count = scene.counts[chosen.core][n];
    arc.setAttribute("opacity", count ? 1 : 0.35);
    arc.querySelector("text").textContent = scene.arcs[n][0] + (count ? ` ×${count.toLocaleString("en")}` : "");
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

function showTimeline() {
  const singled = !scene.fault && chosen.row >= 0 && scene.activities.some(([, , row]) => row === chosen.row);
  palette = scene.activities.map(([state, , row]) => {
    const colour = [1, 3, 5].map((at) => parseInt(colourOfState(state).substr(at, 2), 16));
    return singled && row !== chosen.row ? colour.map((part) => 255 - (255 - part) * 0.15) : colour;
  });
  const count = scene.cores.length, program = Number($("program").value), rows = [];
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

function showMoment() {
  const { time } = chosen, whole = time === null;
  const loadOf = (bins) => bins[Math.floor((time / data.ticks) * bins.length)] / 255;
  const doing = (thread) => scene.activities[tracks.threads[thread].at(time)];
  $("whole").classList.toggle("on", whole);
  $("slider").value = time ?? 0;
  if ($("routes-legend")) $("routes-legend").hidden = whole && chosen.row < 0;
  $("clock").textContent = whole ? "drag the slider to see one moment" : `at ${cyclesText(time)} of ${cyclesText(data.ticks)} ${scene.unit}`;
  $("chip-note").textContent = `${whole ? "on average" : `at ${cyclesText(time)} ${scene.unit}`}. Click a core.`;

  for (const bar of all("chip", "[data-thread]")) {
    const activity = whole ? null : doing(bar.dataset.thread);
    bar.setAttribute("fill", whole ? "none" : activity ? colourOfState(activity[0]) : "white");
  }
  for (const link of all("chip", "[data-link]")) {
    const load = whole ? 0 : loadOf(tracks.links[link.dataset.link]), steps = data.heat.length - 1;
    link.setAttribute("color", whole ? link.dataset.average : data.heat[load && 1 + Math.min(Math.floor(load * steps), steps - 1)]);
  }
  for (const bank of all("chip", "[data-bank]")) {
    bank.setAttribute("width", whole ? bank.dataset.average : loadOf(tracks.banks[bank.dataset.bank]) * bank.dataset.full);
  }
  all("chip", "[data-flow]").forEach((drawn, n) => {
    const { core, receivers, row } = scene.flows[n], own = core === chosen.core;
    let visible = tracks.flows[n].at(time) && (own || receivers.length);
    if (whole) visible = row === chosen.row && row >= 0 ? own || receivers.length : receivers.length && (own || receivers.includes(chosen.core));
    drawn.setAttribute("display", visible ? "inline" : "none");
  });

  scene.rings.forEach(([, depth, node], ring) => {
    let level = whole ? 0 : occupancyOf(ring).at(time);
    if (whole) occupancyOf(ring).each(0, data.ticks, (start, end, value) => (level += (value * (end - start)) / data.ticks));
    const slots = all("wiring", `[data-node="${node}"] [data-slot]`);
    slots.forEach((slot, n) => slot.setAttribute("fill", n < Math.round((level * slots.length) / depth) ? "#b7791f" : "white"));
  });
  const now = whole ? [] : threadsOf(chosen.core).map(doing);
  $("doing").replaceChildren(...now.map((activity, n) => {
    const words = prose(`\`${scene.programs[n][0]}\` ${activity ? activity[1] : "has finished"}`);
    return linked(make("div", {}, swatch(activity ? colourOfState(activity[0]) : "white"), ...words), activity ? activity[2] : -1);
  }));
  [...$("source").children].forEach((line, row) => line.classList.toggle("now", now.some((activity) => activity?.[2] === row)));
  timeline.drawCursor();
}

// The controls.

const timeline = new Timeline($("timeline"), data.ticks, {
  colourOf: (activity) => palette[activity],
  nameOf: (activity) => scene.activities[activity][1].replaceAll("`", ""),
  cyclesAt,
  unit: () => scene.unit,
  marks: () => scene.fault?.parties ?? [],
  time: () => chosen.time,
  picked(row, time) {
    const activity = row && !row.depth && time !== null ? scene.activities[row.track.at(time)] : null;
    choose({ core: row?.core ?? chosen.core, row: activity ? activity[2] : -1, time: time ?? chosen.time });
  },
  hovered(row, time, event) {
    const index = row?.track.indexAt(time), value = row?.track.values[index], tip = $("tooltip");
    tip.hidden = value === undefined;
    if (tip.hidden) return;
    const length = `for ${cyclesText(row.track.ends[index] - (row.track.ends[index - 1] ?? 0))} ${scene.unit}`;
    if (row.depth) {
      tip.replaceChildren(...prose(`\`${row.name}\` holds ${value} of ${row.depth} blocks, ${length}`));
    } else {
      const [, text, line] = scene.activities[value];
      const who = "core" in row ? `\`${scene.programs[row.thread % scene.programs.length][0]}\` on ${coreName(row.core)} ` : "";
      tip.replaceChildren(...prose(`${who}${text}\n${length}, ${lineName(line)}`));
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
    choose({ time: next >= timeline.to || next < timeline.from ? timeline.from : next });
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
$("program").onchange = showTimeline;
$("scenes").append(...data.scenes.map(({ title, fault, figures }, n) =>
  make("option", { value: n }, `${n + 1}. ${title} (${fault ? "faulty" : `${figures[0][1]} predicted`})`)));
$("scenes").hidden = data.scenes.length < 2;
$("scenes").onchange = () => openScene(Number($("scenes").value));

const faulty = [(one) => one.fault?.parties.length, (one) => one.fault].map((test) => data.scenes.findIndex(test));
openScene(faulty.find((number) => number >= 0) ?? 0);
