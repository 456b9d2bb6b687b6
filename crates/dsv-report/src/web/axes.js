// Scales, and the labelled frame around a plot.

const MARGIN = { left: 58, right: 20, top: 10, bottom: 40 };

/** Maps values from `low` to `high` onto pixels, and offers round ticks about `spacing` apart. */
function scale([low, high], [start, end], { spacing, log = false, integers = false }) {
  if (low === high) {
    const pad = Math.abs(low) / 10 || 1;
    [low, high] = [low - pad, high + pad];
  }
  const warp = log ? Math.log : (value) => value;
  const place = (value) => start + ((end - start) * (warp(value) - warp(low))) / (warp(high) - warp(low));
  const most = Math.max(2, Math.abs(end - start) / spacing);
  const ticks = log && high > 4 * low ? logTicks(low, high, most) : evenTicks(low, high, most, integers);
  return { place, ticks, start, end };
}

function evenTicks(low, high, most, integers) {
  const least = Math.max((high - low) / most, integers ? 1 : 0);
  const power = 10 ** Math.floor(Math.log10(least));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((step) => step >= least);
  const first = Math.ceil(low / step);
  return range(Math.floor(high / step + 1e-9) - first + 1).map((index) => (first + index) * step);
}

function logTicks(low, high, most) {
  const first = Math.floor(Math.log10(low));
  const powers = range(Math.ceil(Math.log10(high)) - first + 1).map((index) => 10 ** (first + index));
  const inside = (ticks) => ticks.filter((tick) => tick >= low && tick <= high);
  const fine = inside(powers.flatMap((power) => [power, 2 * power, 5 * power]));
  if (fine.length <= most + 1) return fine;
  return inside(powers).filter((_, index) => index % Math.ceil(powers.length / most) === 0);
}

function tickText(value) {
  const notation = Math.abs(value) >= 1e4 ? "compact" : "standard";
  return (value || 0).toLocaleString("en", { notation, maximumSignificantDigits: 5 });
}

/** A plot with grid lines, tick labels and a title on each axis. */
function plotFrame({ width, height, x, y, xTitle, yTitle, description }) {
  const text = (content, anchor, position) => svg("text", { "text-anchor": anchor, ...position }, content);
  const bottom = height - MARGIN.bottom;
  return svg(
    "svg",
    { class: "plot", width, height, role: "img", "aria-label": description },
    x.ticks.map((tick) => [
      svg("path", { class: "grid", d: `M${x.place(tick)} ${MARGIN.top}V${bottom + 4}` }),
      text(tickText(tick), "middle", { x: x.place(tick), y: bottom + 17 }),
    ]),
    y.ticks.map((tick) => [
      svg("path", { class: "grid", d: `M${x.start} ${y.place(tick)}H${x.end}` }),
      text(tickText(tick), "end", { x: x.start - 6, y: y.place(tick) + 4 }),
    ]),
    text(xTitle, "middle", { x: (x.start + x.end) / 2, y: height - 5 }),
    text(yTitle, "middle", { transform: `translate(12 ${(MARGIN.top + bottom) / 2}) rotate(-90)` }),
  );
}
