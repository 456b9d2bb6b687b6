// Which blocks ran sparse attention, over the steps.

/** A block's stretches of one decision, as `{ sparse, from, to }`: the steps after `from`, up to `to`. */
function spells(decisions, block, lastStep) {
  const changes = decisions.filter(
    (decision, index) => decision.sparse[block] !== decisions[index - 1]?.sparse[block],
  );
  const all = changes.map(({ step, sparse }, index) => ({
    sparse: sparse[block],
    from: step,
    to: changes[index + 1]?.step ?? lastStep,
  }));
  return all.filter(({ from, to }) => to > from);
}

function drawDecisions(width, run) {
  const { decisions } = run.attention;
  const blocks = decisions[0].sparse.length;
  const row = blocks > 12 ? 10 : 18;
  const height = Math.max(blocks, 3) * row + MARGIN.top + MARGIN.bottom;
  const x = scale([0, Math.max(1, run.steps)], [MARGIN.left, width - MARGIN.right], {
    spacing: 55,
    integers: true,
  });
  const y = scale([-0.5, blocks - 0.5], [MARGIN.top, height - MARGIN.bottom], {
    spacing: 16,
    integers: true,
  });
  const description = `Sparse and dense blocks of ${run.label} by step`;
  const bars = range(blocks).map((block) =>
    spells(decisions, block, run.steps).map(({ sparse, from, to }) => {
      const kind = sparse ? "sparse" : "dense";
      const top = y.place(block - 0.5);
      const box = {
        x: x.place(from),
        y: top,
        width: Math.max(1, x.place(to) - x.place(from)),
        height: y.place(block + 0.5) - top - 1,
      };
      return svg(
        "rect",
        { class: kind, ...box },
        svg("title", {}, `block ${block}: ${kind} for steps ${whole(from + 1)} to ${whole(to)}`),
      );
    }),
  );
  return fill(plotFrame({ width, height, x, y, xTitle: "step", yTitle: "block", description }), {}, bars);
}

function describeDecisions({ snapshots, decisions, allDecisions }) {
  const { blocks, sparse_below: sparseBelow } = snapshots.at(-1);
  return [
    `At the end, ${blocks.filter((block) => block.sparse).length} of ${count(blocks.length, "block")} ran sparse.`,
    sparseBelow == null ? "" : ` Sparse attention is faster below a density of ${digits(sparseBelow, 2)}.`,
    decisions.length < allDecisions
      ? ` ${decisions.length} of ${whole(allDecisions)} changes are drawn.`
      : "",
  ];
}

function dispatchSection(section, report) {
  const runs = report.runs.filter((run) => run.attention);
  if (!runs.length) return section.append(note("No run recorded the dispatcher's decisions."));
  const charts = html("div", { class: "charts" });
  section.append(legend(swatch(seriesColour(0), "sparse"), swatch("var(--dense)", "dense")), charts);
  const redraws = runs.map((run) => {
    const area = html("div");
    charts.append(
      html("figure", {}, html("figcaption", {}, run.label), area, note(describeDecisions(run.attention))),
    );
    return fitted(area, (width) => replace(area, drawDecisions(width, run)));
  });
  redraws.forEach((redraw) => redraw());
}
