// Below the first screen: time by cause, the lower bounds, the critical path and the roofline.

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

function boundRow([name, share]) {
  const resources = { compute: "the busiest core's arithmetic", DRAM: "DRAM", network: "the busiest link" };
  if (name !== "network" || !scene.busiest) return barRow(share, "var(--faint)", resources[name]);
  return choosable(barRow(share, "var(--faint)", `${resources.network}: ${scene.busiest.name}`), chooseBusiest);
}

panels.push({
  open() {
    $("tables").hidden = Boolean(scene.fault);
    $("shares").replaceChildren(...scene.programs.flatMap(([name, , row], n) =>
      [linked(make("h3", {}, make("code", {}, name)), row), ...scene.shares[n].map(activityRow)]));
    $("bounds-heading").hidden = !scene.bounds.length;
    $("bounds").replaceChildren(...scene.bounds.map(boundRow));
    $("path").replaceChildren(...scene.path.map(activityRow));
    $("stages-panel").hidden = !scene.stages.length;
    $("stages").replaceChildren(...scene.stages.map(({ share, text, row }) => barRow(share, "var(--faint)", text, row)));
    const ranks = scene.ranking.map(([time, text]) => make("div", {}, make("b", {}, time), ` ${text}`));
    $("ranking").replaceChildren(...(ranks.length ? [make("h3", {}, "Mappings, as predicted"), ...ranks] : []));
    $("roofline").innerHTML = scene.pictures.roofline; // built and escaped by svg.py
    $("roofline-panel").hidden = !scene.pictures.roofline;
  },
});
