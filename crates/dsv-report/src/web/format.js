// How numbers are written, and how a run is recognised.

const ABSENT = "–";
const COLOURS = 7;
const DASHES = ["none", "7 2", "2 2", "9 2 2 2"];

const whole = (value) => Math.round(value).toLocaleString("en");
const count = (value, noun) => `${whole(value)} ${noun}${value === 1 ? "" : "s"}`;
const digits = (value, precision = 4) => (value == null ? ABSENT : value.toPrecision(precision));
const signedPercent = (share) => `${share < 0 ? "−" : "+"}${Math.abs(100 * share).toFixed(2)}%`;

/** The unit that suits a time, and its length in seconds. */
function timeUnit(seconds) {
  if (seconds >= 2 * 3600) return ["h", 3600];
  if (seconds >= 2 * 60) return ["min", 60];
  return seconds >= 1 ? ["s", 1] : ["ms", 0.001];
}

function duration(seconds) {
  const [unit, length] = timeUnit(seconds);
  return `${Number((seconds / length).toPrecision(3))} ${unit}`;
}

const seriesColour = (index) => `var(--series-${index % COLOURS})`;

/** Runs differ in their dashes too, so that colour is never the only cue. */
const runStroke = (run) => ({
  stroke: seriesColour(run.index),
  "stroke-dasharray": DASHES[run.index % DASHES.length],
});

function runName(run) {
  const line = svg("path", { d: "M0 4H24", "stroke-width": 2.5, ...runStroke(run) });
  return html(
    "span",
    {},
    svg("svg", { class: "stroke", width: 24, height: 8, "aria-hidden": true }, line),
    run.label,
  );
}
