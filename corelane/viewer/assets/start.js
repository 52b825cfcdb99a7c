// Opens the first fault, or else the first kernel.

darkness.addEventListener("change", () => {
  const before = { ...chosen };
  openScene(Number($("scenes").value));
  choose(before);
});

const preferred = [(one) => one.fault?.parties.length, (one) => one.fault, (one) => one.findings[0]?.isUrgent];
openScene(preferred.map((test) => data.scenes.findIndex(test)).find((number) => number >= 0) ?? 0);
