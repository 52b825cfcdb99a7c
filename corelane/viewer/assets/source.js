// The source, with the share of the chosen core's time at each line.

const NOTABLE = 0.005;

/** By row: a share and its main state. Several programs may run a line, and it shows the one that stays the longest. */
function sharesOfLines(core) {
  const rows = new Map();
  for (const thread of threadsOf(core)) {
    const spent = scene.activities.map(() => 0), own = new Map();
    tracks.threads[thread].each(0, data.ticks, (start, end, n) => (spent[n] += (end - start) / data.ticks));
    scene.activities.forEach(([state, , row], n) => {
      const entry = own.get(row) ?? own.set(row, { share: 0, most: 0 }).get(row);
      if (spent[n] > entry.most) Object.assign(entry, { most: spent[n], state });
      entry.share += spent[n];
    });
    for (const [row, entry] of own) if (entry.share > (rows.get(row)?.share ?? 0)) rows.set(row, entry);
  }
  return rows;
}

function sourceLine([line, text], row) {
  if (!line) return make("div", { className: "file" }, text);
  // Half the indentation leaves room for the code, and a line that is still too long wraps under its own start.
  const indent = make("span", {}, " ".repeat((text.length - text.trimStart().length) / 2));
  const cells = [make("span", { className: "share" }), make("span", { className: "number" }, String(line)), indent];
  const flags = scene.findings.flatMap(({ flag, items }) => items.filter((item) => flag && item.row === row).slice(0, 1)
    .map((item) => make("span", { className: "flag", title: plain(item.text) }, flag)));
  const toggle = () => choose({ row: chosen.row === row && chosen.thread < 0 ? -1 : row, tile: -1 });
  return choosable(make("div", {}, ...cells, make("span", { className: "code" }, text.trimStart()), ...flags), toggle);
}

panels.push({
  open() {
    $("source").replaceChildren(...scene.source.map(sourceLine));
    roving(all("source", ".link"));
    const blamed = scene.fault ? [scene.fault, ...scene.fault.parties].map((party) => party.row) : [];
    mark($("source").children, "blamed", (row) => blamed.includes(row));
    this.first = all("source", ".flag")[0] ?? $("source").children[scene.activities[scene.path[0]?.[0]]?.[2]];
  },
  move() {
    const lines = $("source").children, shares = sharesOfLines(chosen.core);
    [...lines].forEach((line, row) => {
      const cell = line.querySelector(".share"), { share = 0, state } = shares.get(row) ?? {}, notable = share >= NOTABLE;
      if (!cell) return;
      cell.textContent = notable ? percent(share) : "";
      cell.title = notable ? data.states[state][0] : "";
      cell.style.background = notable ? `linear-gradient(90deg, ${colourOfState(state)}88 ${percent(share)}, var(--well) 0)` : "";
    });
    mark(lines, "on", (row) => row === chosen.row);
    this.wanted = lines[chosen.row] ?? this.first;
    this.first = null;
  },
  tick() {
    const now = chosen.time === null ? [] : threadsOf(chosen.core).map((thread) => stepAt(thread, chosen.time).row);
    mark($("source").children, "now", (row) => now.includes(row));
    reveal($("source"), this.wanted);
    this.wanted = null;
  },
});
