// The charts of loss, density, the predictors and the guard.

/** The widest smoothing, as a share of the longest run. */
const WIDEST_WINDOW = 0.1;

/** The mean of the points within `reach` steps. The window stays centred, so nothing lags. */
function smooth(points, reach) {
  return points.map(([step, seconds]) => {
    const radius = Math.min(reach, step - points[0][0]);
    const near = points.filter((point) => Math.abs(point[0] - step) <= radius);
    return [step, seconds, near.reduce((sum, point) => sum + point[2], 0) / near.length];
  });
}

function curve(run, name, { kind, factor = 1 } = {}) {
  const points = (run.curves[name] ?? []).map(([step, seconds, value]) => [step, seconds, factor * value]);
  return { run, kind, points };
}

function runLegend(runs) {
  const switches = runs.some((run) => run.switch)
    ? html("small", {}, "A dotted vertical line marks the end of stage 1.")
    : null;
  return legend(runs.map(runName), switches);
}

function lossSection(section, { runs }) {
  const smoothing = html("input", {
    name: "smoothing",
    type: "range",
    min: 0,
    max: 1,
    step: 0.05,
    value: 0.3,
  });
  const span = html("output");
  const log = html("input", { name: "log", type: "checkbox" });
  const charts = html("div", { class: "charts" });
  section.append(
    controls(labelled("Smoothing", smoothing, span), labelled(log, "Logarithmic loss")),
    runLegend(runs),
    charts,
  );

  const reach = () => Math.floor((smoothing.value * WIDEST_WINDOW * bySteps(runs).end) / 2);
  const kinds = {
    "Held-out loss": (run) => curve(run, "heldOut"),
    "Training loss": (run) => ({ run, points: smooth(curve(run, "loss").points, reach()) }),
  };
  const axes = { step: bySteps(runs), time: byTime(runs) };
  const redraws = Object.entries(kinds).flatMap(([title, line]) =>
    Object.entries(axes).map(([name, across]) =>
      addChart(charts, `${title} by ${name}`, () => ({
        across,
        yTitle: "loss",
        lines: runs.map(line),
        log: log.checked,
      })),
    ),
  );
  drawOn([smoothing, log], () => {
    span.textContent = count(2 * reach() + 1, "step");
    redraws.forEach((redraw) => redraw());
  });
}

function selectionSection(section, { runs }) {
  const charts = html("div", { class: "charts" });
  section.append(runLegend(runs), charts);
  const percent = (run, name, kind) => curve(run, name, { kind, factor: 100 });
  const guard = (run) => [
    percent(run, "gap", "faint"),
    percent(run, "tolerance", "limit"),
    percent(run, "smoothedGap"),
  ];
  const all = [
    ["Density", "share of keys", [0, 1], (run) => curve(run, "density")],
    ["Recall", "share of attention", [0, 1], (run) => curve(run, "recall")],
    ["The predictors' skill", "skill", [0, 1], (run) => curve(run, "skill")],
    ["The guard's gap", "sparse over dense loss (%)", [0], guard],
    ["The guard's boost", "factor on the density", [1], (run) => curve(run, "boost")],
  ];
  const redraws = all.flatMap(([title, yTitle, includes, linesOf]) => {
    const lines = runs.flatMap(linesOf);
    if (!lines.some((line) => line.points.length)) return [];
    return addChart(charts, title, () => ({ across: bySteps(runs), yTitle, includes, lines }));
  });
  redraws.forEach((redraw) => redraw());
  if (!redraws.length) replace(charts, note("No run has finished a step."));
  if (runs.some((run) => run.curves.gap?.length)) {
    section.append(
      note(
        "The guard compares sparse with dense loss on the same batch. The faint line is each measurement, the strong one its average, and the level dashed one the tolerance.",
      ),
    );
  }
}
