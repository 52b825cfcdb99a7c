// The slider, and the line under it that says what is chosen.

const FRAMES = 400, FRAME_MS = 50; // to play what the timeline has in view
let player = null;

function setPlaying(playing) {
  clearInterval(player);
  $("play").textContent = playing ? "Pause" : "Play";
  player = !playing ? null : setInterval(() => {
    const next = (chosen.time ?? timeline.from) + (timeline.to - timeline.from) / FRAMES;
    choose({ time: next >= data.ticks ? 0 : next });
  }, FRAME_MS);
}

function choiceText() {
  const { core, row, time, thread, link, words } = chosen;
  if (link >= 0) return all("chip", `[data-link="${link}"] title`)[0].textContent;
  const step = thread >= 0 && time !== null ? stepAt(thread, time) : null;
  return words ?? `Core ${coreName(core)}${step?.row === row ? `: ${step.words}` : ""}`;
}

Object.assign($("slider"), { max: data.ticks - 1, step: "any", oninput: () => choose({ time: Number($("slider").value) }) });
$("play").onclick = () => setPlaying(player === null);
$("whole").onclick = () => {
  setPlaying(false);
  choose({ time: null });
};

panels.push({
  open: () => ($("whole").textContent = `Average of the ${scene.whole}`),
  tick() {
    const { time, row } = chosen, whole = time === null;
    $("whole").classList.toggle("on", whole);
    $("slider").value = time ?? 0;
    $("clock").textContent = whole ? "drag to see one moment" : `at ${cyclesText(time)} of ${cyclesText(data.ticks)} ${scene.unit}`;
    const line = row < 0 ? "" : ` · ${lineName(row)}: `, code = row < 0 ? "" : scene.source[row][1].trim();
    $("choice").replaceChildren(...prose(choiceText()), line, make("code", {}, code));
    $("choice").title = $("choice").textContent;
  },
});
