// One prompt's samples, with a row for each run and a column for each step.

function leftOut({ atOtherSteps, overBudget, budgetMib }) {
  const reasons = [
    atOtherSteps && `${count(atOtherSteps, "sample")} from other steps`,
    overBudget && `${count(overBudget, "sample")} that did not fit in ${budgetMib} MiB`,
  ].filter(Boolean);
  return reasons.length ? note(`Left out: ${reasons.join(", and ")}. They are in the runs' folders.`) : null;
}

function samplesSection(section, { runs, gallery }) {
  if (!gallery.pictures.length) return section.append(leftOut(gallery) ?? note("No run has samples."));
  const prompts = unique(gallery.pictures.map((picture) => picture.prompt));
  const promptMenu = menu(
    "prompt",
    prompts.map((prompt, index) => `${index + 1} of ${prompts.length}: ${prompt}`),
  );
  const view = html("div");
  fill(section, {}, [controls(labelled("Prompt", promptMenu)), view, leftOut(gallery)]);

  drawOn([promptMenu], () => {
    const prompt = prompts[promptMenu.selectedIndex];
    const pictures = gallery.pictures.filter((picture) => picture.prompt === prompt);
    const steps = unique(pictures.map((picture) => picture.step)).sort((a, b) => b - a);
    const cell = (run, step) => {
      const here = pictures.filter((picture) => picture.run === run.index && picture.step === step);
      return here.length
        ? here.map(({ url }) => html("img", { src: url, alt: `${run.label} at step ${step}` }))
        : ABSENT;
    };
    const shown = runs.filter((run) => pictures.some((picture) => picture.run === run.index));
    const rows = shown.map((run) => [run.label, ...steps.map((step) => cell(run, step))]);
    const headings = ["Run", ...steps.map((step) => `step ${whole(step)}`)];
    replace(view, html("p", { class: "caption" }, html("q", {}, prompt)), table("gallery", headings, rows));
  });
}
