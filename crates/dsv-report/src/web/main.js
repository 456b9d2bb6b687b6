// Reads the report and draws each section.

const SECTIONS = [
  ["summary", "Summary", summarySection],
  ["loss", "Loss", lossSection],
  ["selection", "Density and recall", selectionSection],
  ["heads", "Blocks and heads", headsSection],
  ["dispatch", "Sparse or dense", dispatchSection],
  ["keys", "Selected keys", keysSection],
  ["time", "A step's time", timeSection],
  ["samples", "Samples", samplesSection],
  ["settings", "Settings", settingsSection],
];

const report = JSON.parse(document.getElementById("report").textContent);
report.runs.forEach((run, index) => (run.index = index));
document.title = `dsv report: ${report.runs.map((run) => run.label).join(", ")}`;

for (const [id, title, draw] of SECTIONS) {
  const section = html("section", { id }, html("h2", {}, title));
  document.querySelector("nav").append(html("a", { href: `#${id}` }, title));
  document.querySelector("main").append(section);
  try {
    draw(section, report);
  } catch (error) {
    section.append(note(`This section could not be drawn: ${error}`));
    reportError(error);
  }
}
