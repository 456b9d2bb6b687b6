// The results and the settings of each run, and the files that could not be used.

function summarySection(section, { runs, gaps, warnings }) {
  const at = (text, step) => [text, " ", html("small", {}, `at ${whole(step)}`)];
  const rows = runs.map((run) => {
    const last = run.curves.heldOut.at(-1);
    const gap = run.index > 0 && gaps[run.index].at(-1);
    return [
      runName(run),
      last ? at(digits(last[2]), last[0]) : ABSENT,
      gap ? at(signedPercent(gap[2]), gap[0]) : ABSENT,
      digits(run.sparseDensity, 3),
      duration(run.seconds),
      whole(run.steps),
      run.switch ? whole(run.switch[0]) : ABSENT,
    ];
  });
  const headings = [
    "Run",
    "Held-out loss",
    "Gap to the first run",
    "Stage 2 density",
    "Time",
    "Steps",
    "Stage 1 ends",
  ];
  const troubles = [
    ...runs
      .filter((run) => run.badSteps)
      .map((run) => `${run.label}: the loss was not finite on ${count(run.badSteps, "step")}`),
    ...warnings,
  ];
  fill(section, {}, [
    table("summary", headings, rows),
    note(
      "The gap is in held-out loss, at the last step at which both runs measured it. " +
        "Density is the mean over blocks and steps. Time leaves out evaluation and saving.",
    ),
    troubles.length
      ? html(
          "ul",
          { class: "warnings" },
          troubles.map((text) => html("li", {}, text)),
        )
      : null,
  ]);
}

function settingsSection(section, { runs, settings }) {
  const rows = settings.map(({ key, values }) => [key, ...values.map((value) => value ?? ABSENT)]);
  section.append(
    note("The main settings, and all that differ between the runs."),
    table("settings", ["Setting", ...runs.map(runName)], rows),
  );
}
