// Builds elements and controls. Strings become text nodes, so no caption is ever read as markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat(Infinity).filter((child) => child != null));
  return element;
}

function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function replace(element, ...children) {
  element.replaceChildren();
  fill(element, {}, children);
}

const range = (count) => Array.from({ length: count }, (_, index) => index);
const unique = (items) => [...new Set(items)];
const note = (...text) => html("p", { class: "note" }, text);
const controls = (...inputs) => html("div", { class: "controls" }, inputs);
const labelled = (text, ...content) => html("label", {}, text, content);
const legend = (...entries) => html("div", { class: "legend" }, entries);
const swatch = (colour, text) =>
  html("span", {}, html("span", { class: "swatch", style: `background: ${colour}` }), text);

/** A table that scrolls sideways when it is too wide. A row's first cell is its heading. */
function table(kind, headings, rows) {
  const cell = (content) => (content instanceof HTMLTableCellElement ? content : html("td", {}, content));
  const head = html(
    "tr",
    {},
    headings.map((heading) => html("th", { scope: "col" }, heading)),
  );
  const body = rows.map(([heading, ...cells]) =>
    html("tr", {}, html("th", { scope: "row" }, heading), cells.map(cell)),
  );
  const content = html("table", { class: kind }, html("thead", {}, head), html("tbody", {}, body));
  return html("div", { class: "scroll", tabindex: 0 }, content);
}

/** Gives a menu these options, and keeps its position if it can. */
function offer(select, options) {
  const position = Math.min(Math.max(select.selectedIndex, 0), options.length - 1);
  replace(
    select,
    options.map((option) => html("option", {}, option)),
  );
  select.selectedIndex = position;
  return select;
}

const menu = (name, options = []) => offer(html("select", { name }), options);

/** Draws now, and again whenever one of the inputs changes. */
function drawOn(inputs, draw) {
  for (const input of inputs) input.addEventListener("input", draw);
  draw();
}

/** Calls `draw` with the element's width, now and when it changes, so that text keeps its size. */
function fitted(element, draw) {
  let width = 0;
  const redraw = () => draw((width = element.clientWidth));
  new ResizeObserver(() => element.clientWidth !== width && requestAnimationFrame(redraw)).observe(element);
  return redraw;
}
