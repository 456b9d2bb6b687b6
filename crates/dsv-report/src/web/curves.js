// The charts of loss, density, the selector and the guard.

/** The widest smoothing, as a share of the longest run. */
const WIDEST_WINDOW = 0.1;

/** The mean of the points within `reach` steps. The window narrows at the start, where the loss falls fast. */
function smooth(points, reach) {
  return points.map(([step, seconds]) => {
    const radius = Math.min(reach, step - points[0][0]);
    const near = points.filter((point) => Math.abs(point[0] - step) <= radius);
    return [step, seconds, near.reduce((sum, point) => sum + point[2], 0) / near.length];
  });
}

const inPercent = (points) => points.map(([step, seconds, share]) => [step, seconds, 100 * share]);

function runLegend(runs) {
  const switches = runs.some((run) => run.switch)
    ? html("small", {}, "A dotted vertical line marks the end of stage 1.")
    : null;
  return legend(runs.map(runName), switches);
}

function lossSection(section, { runs, gaps }) {
  const axes = { step: bySteps(runs), time: byTime(runs) };
  const smoothing = html("input", {
    name: "smoothing",
    type: "range",
    min: 0,
    max: 1,
    step: 0.05,
    value: 0.3,
  });
  const skip = html("input", { name: "skip", type: "range", min: 0, max: 0.9, step: 0.05, value: 0 });
  const log = html("input", { name: "log", type: "checkbox" });
  const [smoothingText, skipText] = [html("output"), html("output")];
  const charts = html("div", { class: "charts" });
  section.append(
    controls(
      labelled("Smoothing", smoothing, smoothingText),
      labelled("Hide the first", skip, skipText),
      labelled(log, "Logarithmic loss"),
    ),
    runLegend(runs),
    charts,
  );

  const reach = () => Math.floor((smoothing.value * WIDEST_WINDOW * axes.step.end) / 2);
  const hidden = () => Math.round(skip.value * axes.step.end);
  const lines = (pointsOf) =>
    runs.map((run) => ({ run, points: pointsOf(run).filter(([step]) => step > hidden()) }));
  const losses = {
    "Held-out loss": (run) => run.curves.heldOut,
    "Training loss": (run) => smooth(run.curves.loss ?? [], reach()),
  };
  const redraws = Object.entries(losses).flatMap(([title, pointsOf]) =>
    Object.entries(axes).map(([name, across]) =>
      addChart(charts, `${title} by ${name}`, () => ({
        across,
        yTitle: "loss",
        lines: lines(pointsOf),
        log: log.checked,
      })),
    ),
  );
  const gapOf = (run) => (run.index ? inPercent(gaps[run.index]) : []);
  if (runs.some((run) => gapOf(run).length)) {
    const yTitle = "difference in held-out loss (%)";
    redraws.push(
      addChart(charts, `Gap to ${runs[0].label}`, () => ({
        across: axes.step,
        yTitle,
        lines: lines(gapOf),
        includes: [0],
      })),
    );
  }
  drawOn([smoothing, skip, log], () => {
    smoothingText.textContent = count(2 * reach() + 1, "step");
    skipText.textContent = count(hidden(), "step");
    redraws.forEach((redraw) => redraw());
  });
}

function selectionSection(section, { runs }) {
  const charts = html("div", { class: "charts" });
  section.append(runLegend(runs), charts);
  const curve = (run, name) => ({ run, points: run.curves[name] ?? [] });
  const percent = (run, name, kind) => ({ run, kind, points: inPercent(run.curves[name] ?? []) });
  const guard = (run) => [
    percent(run, "gap", "faint"),
    percent(run, "tolerance", "limit"),
    percent(run, "smoothedGap"),
  ];
  const all = [
    ["Density", "share of keys", [0, 1], (run) => curve(run, "density")],
    ["Recall", "share of attention", [0, 1], (run) => curve(run, "recall")],
    ["The selector's skill", "skill", [0, 1], (run) => curve(run, "skill")],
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
        "The guard compares sparse with dense loss on the same batch. The faint line is each measurement, " +
          "the strong one its average, and the level dashed one the tolerance.",
      ),
    );
  }
}
