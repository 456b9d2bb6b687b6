// The keys that one group of queries attends to, drawn over the frames.

/** Unpacks a mask into `[frame][row][column]` of 0 or 1. */
function unpack(mask, [frames, height, width]) {
  const bytes = atob(mask);
  const bit = (token) => (bytes.charCodeAt(token >> 3) >> (token & 7)) & 1;
  return range(frames).map((t) =>
    range(height).map((h) => range(width).map((w) => bit((t * height + h) * width + w))),
  );
}

const marked = (cells) => cells.flat(2).filter(Boolean).length;

/** A path that covers the cells that are not set. */
function shadePath(cells) {
  return cells.flatMap((row, h) => row.map((set, w) => (set ? "" : `M${w} ${h}h1v1h-1z`))).join("");
}

/** A path along the border of the cells that are set. */
function outlinePath(cells) {
  const edges = (h, w) => [
    cells[h - 1]?.[w] ? "" : `M${w} ${h}h1`,
    cells[h + 1]?.[w] ? "" : `M${w} ${h + 1}h1`,
    cells[h][w - 1] ? "" : `M${w} ${h}v1`,
    cells[h][w + 1] ? "" : `M${w + 1} ${h}v1`,
  ];
  return cells.flatMap((row, h) => row.flatMap((set, w) => (set ? edges(h, w) : []))).join("");
}

function drawFrame(url, index, selected, queries) {
  const overlay = svg(
    "svg",
    {
      viewBox: `0 0 ${selected[0].length} ${selected.length}`,
      preserveAspectRatio: "none",
      "aria-hidden": true,
    },
    svg("path", { class: "shade", d: shadePath(selected) }),
    svg("path", { class: "selected", d: outlinePath(selected) }),
    svg("path", { class: "queries", d: outlinePath(queries) }),
  );
  const picture = html("div", { class: "frame" }, html("img", { src: url, alt: `frame ${index}` }), overlay);
  return html(
    "figure",
    {},
    picture,
    html("figcaption", {}, `frame ${index}: ${count(marked(selected), "key")}`),
  );
}

function groupName(group, index, grid) {
  const frames = unpack(group.queries, grid).flatMap((cells, frame) => (marked(cells) ? [frame] : []));
  if (frames.length < 2) return frames.length ? `${index}, in frame ${frames[0]}` : `${index}`;
  return `${index}, in frames ${frames[0]} to ${frames.at(-1)}`;
}

function keysSection(section, report) {
  const runs = report.runs.filter((run) => run.keys);
  if (!runs.length) return section.append(note("No run recorded which keys it selected."));
  const runMenu = menu(
    "run",
    runs.map((run) => run.label),
  );
  const [groupMenu, blockMenu, headMenu] = ["group", "block", "head"].map((name) => menu(name));
  const view = html("div");
  section.append(
    controls(
      labelled("Run", runMenu),
      labelled("Group", groupMenu),
      labelled("Block", blockMenu),
      labelled("Head", headMenu),
    ),
    legend(swatch("#f0e442", "the group's queries"), swatch("#56b4e9", "its keys; the rest is darkened")),
    view,
  );

  drawOn([runMenu, groupMenu, blockMenu, headMenu], () => {
    const { step, caption, grid, groups, frames } = runs[runMenu.selectedIndex].keys;
    const choose = (select, items, name) => items[offer(select, items.map(name)).selectedIndex];
    const group = choose(groupMenu, groups, (group, index) => groupName(group, index, grid));
    const { heads } = choose(blockMenu, group.blocks, ({ block }) => block);
    const selected = unpack(
      choose(headMenu, heads, (_, head) => head),
      grid,
    );
    const queries = unpack(group.queries, grid);
    const [keys, tokens] = [marked(selected), grid[0] * grid[1] * grid[2]];
    replace(
      view,
      html("p", { class: "caption" }, html("q", {}, caption)),
      note(
        `At step ${whole(step)}, these ${whole(marked(queries))} queries attend to `,
        `${whole(keys)} of ${whole(tokens)} keys (${((100 * keys) / tokens).toFixed(1)}%).`,
      ),
      html(
        "div",
        { class: "frames" },
        frames.map((url, index) => drawFrame(url, index, selected[index], queries[index])),
      ),
    );
  });
}
