// A line chart of several runs, read with the pointer or the arrow keys.

const CHART_HEIGHT = 260;
const MOST_DOTS = 20;
const CURSOR_STOPS = 50;

/**
 * Adds a chart to `parent`, and returns a function that draws it again. `describe` gives
 * `{ across, yTitle, lines, log, includes }`: the horizontal axis, lines of `{ run, points, kind }`
 * with points as `[step, seconds, value]`, and values that the vertical axis must reach.
 */
function addChart(parent, title, describe) {
  const area = html("div");
  const readout = html("output", { class: "readout" });
  parent.append(html("figure", { "data-chart": title }, html("figcaption", {}, title), area, readout));
  return fitted(area, (width) => replace(area, drawChart(width, title, describe(), readout)));
}

/** The horizontal axis in steps. `of` takes a point or a stage switch. */
function bySteps(runs) {
  const end = Math.max(1, ...runs.map((run) => run.steps));
  return { title: "step", end, integers: true, of: ([step]) => step, say: ([step]) => `step ${whole(step)}` };
}

function byTime(runs) {
  const longest = Math.max(...runs.map((run) => run.seconds)) || 1;
  const [unit, length] = timeUnit(longest);
  return {
    title: `training time (${unit})`,
    end: longest / length,
    of: (point) => point[1] / length,
    say: (point) => duration(point[1]),
  };
}

function valueRange(values, log) {
  const low = values.reduce((a, b) => Math.min(a, b));
  const high = values.reduce((a, b) => Math.max(a, b));
  const margin = 0.04;
  if (log) return [low / (high / low) ** margin, high * (high / low) ** margin];
  return [low - margin * (high - low), high + margin * (high - low)];
}

function drawChart(width, title, { across, yTitle, lines, log = false, includes = [] }, readout) {
  lines = lines.filter((line) => line.points.length);
  if (!lines.length) return note("Not measured at these steps.");
  const values = [...includes, ...lines.flatMap((line) => line.points.map((point) => point[2]))];
  log &&= values.every((value) => value > 0);
  const bottom = CHART_HEIGHT - MARGIN.bottom;
  const x = scale([0, across.end], [MARGIN.left, width - MARGIN.right], {
    spacing: 55,
    integers: across.integers,
  });
  const y = scale(valueRange(values, log), [bottom, MARGIN.top], { spacing: 26, log });
  const description = `${title}. The left and right arrow keys read its values.`;
  const plot = plotFrame({ width, height: CHART_HEIGHT, x, y, xTitle: across.title, yTitle, description });
  const left = (point) => x.place(across.of(point));

  for (const run of unique(lines.map((line) => line.run)).filter((run) => run.switch)) {
    const d = `M${left(run.switch)} ${MARGIN.top}V${bottom}`;
    const hint = svg("title", {}, `${run.label}: stage 1 ends at ${across.say(run.switch)}`);
    plot.append(svg("path", { class: "switch", d, stroke: seriesColour(run.index) }, hint));
  }
  for (const line of lines) plot.append(drawLine(line, (point) => [left(point), y.place(point[2])]));
  addCursor(plot, x, (at) => {
    const entries = lines
      .filter((line) => !line.kind)
      .map(({ run, points }) => {
        const point = points.reduce((a, b) => (Math.abs(left(b) - at) < Math.abs(left(a) - at) ? b : a));
        return `${run.label}: ${digits(point[2])} at ${across.say(point)}`;
      });
    readout.textContent = entries.join(" · ");
  });
  return plot;
}

function drawLine({ run, points, kind = "" }, place) {
  const places = points.map((point) => place(point).map((pixel) => pixel.toFixed(1)));
  const path = svg("path", { class: `curve ${kind}`, d: `M${places.join("L")}`, ...runStroke(run) });
  const dotted = !kind && places.length <= MOST_DOTS;
  const dots = dotted
    ? places.map(([cx, cy]) => svg("circle", { cx, cy, r: 2.5, fill: seriesColour(run.index) }))
    : [];
  return svg("g", {}, path, dots);
}

/** A vertical line that follows the pointer and the arrow keys, and reports its pixel to `read`. */
function addCursor(plot, x, read) {
  const cursor = svg("path", { class: "cursor" });
  let at = x.end;
  const move = (to) => {
    at = Math.min(Math.max(to, x.start), x.end);
    cursor.setAttribute("d", `M${at} ${MARGIN.top}V${CHART_HEIGHT - MARGIN.bottom}`);
    read(at);
  };
  fill(plot, { tabindex: 0 }, [cursor]);
  plot.onpointerdown = plot.onpointermove = (event) =>
    move(event.clientX - plot.getBoundingClientRect().left);
  plot.onkeydown = (event) => {
    const stop = (x.end - x.start) / CURSOR_STOPS;
    const to = { ArrowLeft: at - stop, ArrowRight: at + stop, Home: x.start, End: x.end }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    move(to);
  };
}
