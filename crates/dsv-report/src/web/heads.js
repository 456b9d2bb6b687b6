// The block-by-head map of sparsity or budgets at a chosen step.

/** Stops of viridis, whose lightness rises evenly. */
const RAMP = [
  [68, 1, 84],
  [59, 82, 139],
  [33, 145, 140],
  [94, 201, 98],
  [253, 231, 37],
];

const MEASURES = [
  {
    field: "sparsity",
    name: "Sparsity",
    meaning: "The share of keys outside those that hold 90% of a query's attention.",
  },
  {
    field: "density",
    name: "Budget",
    meaning: "The share of keys that each head attends to after this step; 1 in a dense block.",
  },
];

function rampColour(share) {
  const position = Math.min(Math.max(share, 0), 1) * (RAMP.length - 1);
  const below = Math.min(Math.floor(position), RAMP.length - 2);
  const mix = (value, channel) => Math.round(value + (RAMP[below + 1][channel] - value) * (position - below));
  return `rgb(${RAMP[below].map(mix)})`;
}

function headCell(share) {
  if (share == null) return ABSENT;
  const style = `background: ${rampColour(share)}; color: ${share > 0.42 ? "black" : "white"}`;
  return html("td", { style, title: share }, share.toFixed(2));
}

function headMap(blocks, field) {
  const heads = range(Math.max(...blocks.map((block) => block.density.length)));
  const rows = blocks.map((block, index) => [
    `block ${index}`,
    ...heads.map((head) => headCell(block[field][head])),
    html("small", {}, block.sparse ? "sparse" : "dense"),
  ]);
  return table("map", ["head", ...heads, "attention"], rows);
}

function headsSection(section, report) {
  const runs = report.runs.filter((run) => run.attention);
  if (!runs.length) return section.append(note("No run has a profile of its heads."));
  const runMenu = menu(
    "run",
    runs.map((run) => run.label),
  );
  runMenu.selectedIndex = Math.max(
    0,
    runs.findIndex((run) => run.attention.snapshots.at(-1).blocks[0].sparsity.length),
  );
  const measureMenu = menu(
    "measure",
    MEASURES.map((measure) => measure.name),
  );
  const slider = html("input", { name: "step", type: "range", min: 0 });
  const [stepText, view] = [html("output"), html("div")];
  const gradient = `background: linear-gradient(to right, ${RAMP.map((stop) => `rgb(${stop})`)})`;
  section.append(
    controls(labelled("Run", runMenu), labelled("Show", measureMenu), labelled("Step", slider, stepText)),
    view,
    legend(html("span", {}, "0", html("span", { class: "scale", style: gradient }), "1")),
  );

  const attention = () => runs[runMenu.selectedIndex].attention;
  drawOn([runMenu], () => {
    slider.max = attention().snapshots.length - 1;
    slider.value = slider.max;
  });
  drawOn([runMenu, measureMenu, slider], () => {
    const { snapshots, allSnapshots } = attention();
    const { step, blocks } = snapshots[slider.value];
    const { field, meaning } = MEASURES[measureMenu.selectedIndex];
    stepText.textContent = whole(step);
    slider.setAttribute("aria-valuetext", `step ${step}`);
    const unmeasured = blocks.every((block) => !block[field].length) ? " Not measured by this step." : "";
    const thinned =
      snapshots.length < allSnapshots
        ? ` The slider has ${snapshots.length} of ${whole(allSnapshots)} recorded steps.`
        : "";
    replace(view, note(meaning, unmeasured, thinned), headMap(blocks, field));
  });
}
