// What the tools have to say: where a NaN begins, slow lines and cores, and advice.

const inspector = new Tabs($("inspector-tabs"));

function finding(item) {
  const node = make("div", {}, ...prose(item.text), " ", make("small", {}, lineName(item.row)));
  return item.row < 0 ? node : choosable(node, () => visit(item));
}

panels.push({
  open() {
    $("findings").replaceChildren(...scene.findings.flatMap(({ heading, items }) => [make("h3", {}, heading), ...items.map(finding)]));
    $("findings-tab").hidden = !scene.findings.length;
    inspector.show(scene.findings.some(({ items }) => items[0].row >= 0) ? "findings" : "follow");
  },
});
