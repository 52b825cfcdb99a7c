// Following one tile: the choice of it, and its steps from its tensor or its maker to its last use.

const MOST_LISTED = 500;
const INVITATION = "Choose a block of a tensor, or click a step or a stall in the timeline.";

/** The followed tile's steps that are shown, in order of time. */
let journey = [];
let destination = 0; // the core that a narrowed journey leads to

function stepsOf(tile) {
  const numbers = scene.tiles[tile]?.steps ?? [], steps = [];
  for (let n = 0, start = 0; n < numbers.length; n += 4) {
    const [text, row, sender, flow] = scene.moves[numbers[n]];
    start += numbers[n + 2];
    steps.push({ text, row, sender, flow, thread: numbers[n + 1], start, end: start + numbers[n + 3] });
  }
  return steps;
}

/** The steps on one core, and those by which other cores get the tile to it. */
function wayTo(core, steps) {
  const until = new Map([[core, Infinity]]); // when each core on the way has passed it on
  const isOnTheWay = (step) => step.start <= until.get(coreOf(step.thread));
  for (const reached of until.keys()) {
    const arrivals = steps.filter((step) => coreOf(step.thread) === reached && step.sender >= 0 && isOnTheWay(step));
    for (const { sender, start } of arrivals) until.set(sender, Math.max(until.get(sender) ?? 0, start));
  }
  const isOwnCopy = (step) => coreOf(step.thread) !== core && step.sender === coreOf(step.thread);
  return steps.filter((step) => isOnTheWay(step) && !isOwnCopy(step));
}

function stepRow(step) {
  const { thread, row, start, end, sender } = step, core = coreOf(thread);
  const words = `${coreName(core)} \`${programOf(thread)}\` ${step.text}`;
  const length = Math.round(cyclesAt(end - start)) ? `${cyclesText(end - start)} ${scene.unit}, ` : "";
  const cells = [make("b", {}, cyclesText(start)), make("span", {}, ...prose(words), " ", make("small", {}, length + lineName(row)))];
  const time = Math.min((start + end) / 2, data.ticks - 1);
  const go = () => choose({ core, row, time, thread, sender, words: `${scene.tiles[chosen.tile].name}: core ${words}` });
  return (step.node = choosable(make("div", { className: "step" }, ...cells), go));
}

function sourcesRow({ sources = [], hasMore }) {
  const links = sources.map((tile) => choosable(make("span", {}, ...prose(scene.tiles[tile].name)), () => {
    choose({ tile, row: -1 });
    $("blocks").focus();
  }));
  const parts = links.flatMap((link) => [", ", link]).slice(1);
  return parts.length ? [make("div", { className: "sources" }, "Made from ", ...parts, hasMore ? " and more" : "")] : [];
}

function showPickers(tile) {
  const group = scene.tiles[tile]?.group ?? -1;
  if (group !== Number($("blocks").dataset.group)) {
    const options = document.createDocumentFragment();
    scene.tiles.forEach((one, n) => one.group === group && options.append(make("option", { value: n }, plain(one.name))));
    $("blocks").replaceChildren(options);
  }
  $("tensors").value = $("blocks").dataset.group = group;
  Object.assign($("blocks"), { value: tile, hidden: tile < 0 });
}

function showJourney() {
  const steps = stepsOf(chosen.tile), narrowed = wayTo(destination, steps);
  $("narrowing").hidden = !narrowed.length || narrowed.length === steps.length;
  $("narrow-words").textContent = `only its way to core ${coreName(destination)}`;
  journey = $("narrow").checked && narrowed.length ? narrowed : steps;
  showPickers(chosen.tile);
  if (chosen.tile < 0) return $("journey").replaceChildren(make("small", {}, scene.tiles.length ? INVITATION : "No block moves."));
  const rows = journey.slice(0, MOST_LISTED).map(stepRow), unlisted = journey.length - rows.length;
  const more = unlisted ? [make("small", {}, `There are ${grouped(unlisted)} more steps.`)] : [];
  $("journey").replaceChildren(...sourcesRow(scene.tiles[chosen.tile]), ...rows, ...more);
  $("journey").scrollTop = 0;
  roving(rows);
}

const followTile = (tile) => choose({ tile, row: -1 });
$("tensors").onchange = () => followTile(scene.tiles.findIndex((one) => one.group === Number($("tensors").value)));
$("blocks").onchange = () => followTile(Number($("blocks").value));
$("narrow").onchange = () => {
  showJourney();
  choose({ core: chosen.core });
};

panels.push({
  open() {
    const options = scene.groups.map((name, n) => make("option", { value: n }, name));
    $("tensors").replaceChildren(make("option", { value: -1 }, "no tile"), ...options);
    delete $("blocks").dataset.group;
    destination = chosen.core;
    showJourney();
  },
  move(changes) {
    if (!("tile" in changes)) return;
    destination = chosen.core;
    $("narrow").checked = chosen.thread >= 0;
    showJourney();
    if (chosen.tile >= 0 && chosen.words === null) inspector.show("follow");
  },
  tick() {
    const { thread, time, row } = chosen, distance = (step) => Math.max(step.start - time, time - step.end, 0);
    const isMoving = thread >= 0 && chosen.words === null && stepAt(thread, time).state === "transfer";
    const own = journey.filter((step) => step.thread === thread && step.row === row && step.node && (!isMoving || step.end > step.start));
    const clicked = own.find((step) => step.node === document.activeElement);
    const nearest = clicked ?? own.reduce((best, step) => (distance(step) < distance(best) ? step : best), own[0]);
    mark(all("journey", ".step"), "on", (_, node) => node === nearest?.node);
    reveal($("journey"), nearest?.node);
  },
});
