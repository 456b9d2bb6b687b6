// A step's time by part, for each run and stage.

/** The mean seconds of each part over the timed steps; `rest` is what no part accounts for. */
function meanStep({ steps, seconds, timedSteps, timedSeconds, parts }) {
  const means = new Map(parts.map(([name, sum]) => [name, sum / timedSteps]));
  const named = [...means.values()].reduce((sum, mean) => sum + mean, 0);
  const total = Math.max(named, timedSteps ? timedSeconds / timedSteps : seconds / steps);
  return { means, total, rest: total - named, timedSteps, everyStep: seconds / steps };
}

function timeSection(section, { runs }) {
  const rows = runs.flatMap((run) =>
    Object.entries(run.stages).map(([stage, sums]) => ({
      name: `${run.label}, stage ${stage}`,
      ...meanStep(sums),
    })),
  );
  if (!rows.length) return section.append(note("No run has finished a step."));
  const names = unique(rows.flatMap((row) => [...row.means.keys()]));
  const longest = Math.max(...rows.map((row) => row.total)) || 1;
  const piece = (name, seconds, colour) =>
    html("span", {
      title: `${name}: ${duration(seconds)}`,
      style: `width: ${(100 * seconds) / longest}%; background: ${colour}`,
    });
  const bar = ({ means, rest }) => [
    names.map((name, index) => (means.has(name) ? piece(name, means.get(name), seriesColour(index)) : null)),
    piece("other", rest, "var(--dense)"),
  ];

  const milliseconds = (seconds) => (seconds == null ? ABSENT : (1000 * seconds).toFixed(1));
  const cells = (row) => [
    row.name,
    ...names.map((name) => milliseconds(row.means.get(name))),
    ...[row.rest, row.total].map((seconds) => milliseconds(row.timedSteps ? seconds : null)),
    milliseconds(row.everyStep),
  ];
  section.append(
    legend(
      names.map((name, index) => swatch(seriesColour(index), name)),
      swatch("var(--dense)", "other, or not timed by part"),
    ),
    html(
      "div",
      { class: "bars" },
      rows.map((row) => [html("span", {}, row.name), html("div", { class: "bar" }, bar(row))]),
    ),
    table("parts", ["Mean time (ms)", ...names, "other", "Timed steps", "All steps"], rows.map(cells)),
    note(
      "Parts are timed on only some steps, because that waits for the device. Those steps can be slower than the rest.",
    ),
  );
}
