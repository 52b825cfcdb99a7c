// What stands above the panels: the kernel, its figures or its fault, and the choice of kernel.

function showFault(fault) {
  $("fault").hidden = !fault;
  if (!fault) return;
  $("fault-heading").replaceChildren(...prose(fault.heading));
  $("parties").replaceChildren(...fault.parties.map((party) =>
    choosable(make("li", {}, ...prose(party.text), " ", make("small", {}, party.place)), () => visit(party))));
  $("fault-hint").replaceChildren(...prose(fault.hint));
  const more = [[fault.unlisted, "more parties"], [fault.blocked, "other programs that are stuck too"]];
  const counts = more.filter(([count]) => count).map(([count, words]) => `, with ${count} ${words}`);
  $("fault").querySelector("summary").textContent = `The full message${counts.join("")}`;
  $("fault-message").textContent = fault.message;
}

/** Goes from a measured run to its prediction, or back, and keeps the core and the line. */
function openTwin() {
  const { core, row } = chosen, line = scene.source[row]?.join();
  openScene(scene.twin);
  choose({ core: Math.min(core, scene.cores.length - 1), row: scene.source.findIndex((one) => one.join() === line) });
}

$("scenes").append(...data.scenes.map(({ label, fault, figures, kind }, n) =>
  make("option", { value: n }, `${n + 1}. ${label} (${fault ? "faulty" : `${figures[0][1]} ${kind}`})`)));
$("scenes").hidden = data.scenes.length < 2;
$("scenes").onchange = () => openScene(Number($("scenes").value));
$("twin").onclick = openTwin;

panels.push({
  open(number) {
    $("scenes").value = number;
    $("title").textContent = scene.label;
    $("call").textContent = $("call").title = scene.call;
    $("machine").textContent = `on ${scene.machine}`;
    Object.assign($("verdict"), { textContent: scene.verdict, className: scene.status });
    Object.assign($("twin"), { hidden: scene.twin < 0, textContent: `Show as ${data.scenes[scene.twin]?.kind}` });
    $("figures").replaceChildren(...scene.figures.map(([name, value, remark]) =>
      make("div", { title: remark }, make("small", {}, `${name} `), make("b", {}, value), make("small", {}, remark))));
    $("figures").hidden = !scene.figures.length;
    $("notes").replaceChildren(...scene.notes.map((note) => make("p", {}, ...prose(note))));
    showFault(scene.fault);
  },
  tick: () => scene.fault && mark(all("parties", "li"), "on", (n) => scene.fault.parties[n].text === chosen.words),
});
