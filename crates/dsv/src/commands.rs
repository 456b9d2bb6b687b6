//! Runs each command and prints its result.

use std::fmt::Display;
use std::io::{Write, stdout};
use std::process::ExitCode;
use std::sync::atomic::AtomicBool;

use anyhow::Result;
use clap::CommandFactory;
use dsv_train::{Checks, Error, Event, Fidelity, Outcome, Ranks, Report, Settings, Takes};
use tracing::level_filters::LevelFilter;

use crate::args::{Cli, Command, Planning, Sampling, set};
use crate::check::check;
use crate::console::Console;
use crate::signals::Signals;

impl Command {
    /// Whether it may compile more than the kernel that probes a device.
    pub fn compiles_kernels(&self) -> bool {
        !matches!(
            self,
            Self::Check { .. }
                | Self::Config { .. }
                | Self::Report { .. }
                | Self::Completions { .. }
                | Self::Plan { .. }
        )
    }
}

pub fn run(command: Command, level: LevelFilter) -> Result<ExitCode> {
    let ranks = &start_ranks(&command)?;
    let mut console = Console::new(level);
    let report = &mut |event| {
        if ranks.leads() {
            console.show(event);
        }
    };
    match command {
        Command::Train {
            training,
            resume,
            prompt,
            ..
        } => {
            let settings = training.with_prompts("sample.prompts", prompt)?;
            let job = |stop: &_, report: &mut Report| {
                Ok((
                    dsv_train::train(&settings, resume, ranks, stop, report)?,
                    None,
                ))
            };
            return train(job, ranks, report);
        }
        Command::Sparsify(it) => {
            let settings = it.settings()?;
            let job = |stop: &_, report: &mut Report| {
                dsv_train::sparsify(&it.model, &it.prompts, &settings, it.resume, stop, report)
            };
            return train(job, ranks, report);
        }
        Command::Check {
            path,
            clips,
            overrides,
            json,
        } => check(&clips.settings(&path, &overrides)?, json, report)?,
        Command::Prepare { training, prompt } => {
            let settings = training.with_prompts("data.prompts", prompt)?;
            let dataset = dsv_train::prepare(&settings, report)?;
            let (train, held_out) = (dataset.train.len(), dataset.held_out.len());
            writeln!(
                stdout(),
                "cached {train} clips to train on and {held_out} held out"
            )?;
        }
        Command::Config { training } => {
            let text = dsv_train::effective_config(&training.settings()?, report)?;
            print(ranks, text.trim_end())?;
        }
        Command::Sample(sampling) => sample(&sampling, ranks, report)?,
        Command::Eval {
            trained,
            samples,
            json,
        } => {
            let mut settings = trained.settings()?;
            set(&mut settings, "eval.samples", &samples)?;
            let evaluation = dsv_train::evaluate(&trained.run, &settings, ranks, report)?;
            let text = if json {
                serde_json::to_string(&evaluation)?
            } else {
                crate::evaluation::text(&evaluation)
            };
            print(ranks, text)?;
        }
        Command::Report { runs, out } => {
            for warning in dsv_report::write_page(&runs, &out)? {
                report(Event::Note(warning));
            }
            print(ranks, out.display())?;
        }
        Command::Completions { shell } => {
            // Written to memory first, since the generator panics on a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "dsv", &mut script);
            stdout().write_all(&script)?;
        }
        Command::Plan { planning, json } => {
            print(ranks, plan(&planning, json, report)?.trim_end())?
        }
        Command::Export {
            run,
            out,
            choice,
            format,
            dtype,
            overrides,
        } => {
            let mut settings = overrides.apply(choice.settings()?)?;
            set(&mut settings, "export.format", &format)?;
            set(&mut settings, "export.dtype", &dtype)?;
            let written = dsv_train::export(&run, &out, &settings, report)?;
            writeln!(stdout(), "{}", written.display())?;
        }
        Command::Doctor {
            device,
            ranks: Some(_),
            out,
            ..
        } => {
            let mut settings = Settings::default();
            settings.set("device", device)?;
            let text = dsv_train::measure_cluster(&settings, &out, ranks)?;
            print(ranks, text.trim_end())?;
            report(Event::Note(format!(
                "wrote {}; plan with it by --set parallel.cluster=FILE",
                out.display()
            )));
        }
        Command::Doctor {
            device,
            quick,
            no_large,
            ..
        } => {
            let checks = match (quick, no_large) {
                (true, _) => Checks::Quick,
                (false, true) => Checks::Full,
                (false, false) => Checks::FullAndLarge,
            };
            let mut written = Ok(());
            let print = &mut |line| written = writeln!(stdout(), "{line}");
            dsv_train::doctor(serde_json::from_value(device.into())?, checks, print)?;
            written?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Starts or joins the ranks, if the command has any.
fn start_ranks(command: &Command) -> Result<Ranks> {
    let (count, model, settings) = match command {
        Command::Train {
            ranks, training, ..
        } => (ranks.count, None, training.settings()),
        Command::Sample(it) => (
            it.trained.ranks.count,
            Some(&*it.trained.run),
            it.settings(),
        ),
        Command::Eval { trained, .. } => {
            (trained.ranks.count, Some(&*trained.run), trained.settings())
        }
        Command::Doctor {
            ranks: Some(count), ..
        } => return crate::ranks::start(Some(*count)),
        _ => return Ok(Ranks::default()),
    };
    if let (Some(count), Ok(settings), false) = (count, settings, crate::ranks::is_follower()) {
        dsv_train::check_ranks(count, model, &settings)?;
    }
    crate::ranks::start(count)
}

/// Prints a result, which all ranks have, once.
fn print(ranks: &Ranks, result: impl Display) -> Result<()> {
    if ranks.leads() {
        writeln!(stdout(), "{result}")?;
    }
    Ok(())
}

fn sample(sampling: &Sampling, ranks: &Ranks, report: &mut Report) -> Result<()> {
    let run = &sampling.trained.run;
    let out = &sampling.out;
    let settings = sampling.settings()?;
    if let Some(prompts) = &sampling.prompts {
        let mut takes = Takes::default();
        (takes.count, takes.gif) = (sampling.takes.unwrap_or(1), sampling.gif);
        dsv_train::sample_prompts(run, prompts, out, takes, &settings, ranks, report)?;
    } else {
        let prompt = sampling.prompt.as_deref().unwrap_or_default();
        dsv_train::sample(run, prompt, out, &settings, ranks, report)?;
    }
    print(ranks, out.display())
}

fn plan(planning: &Planning, json: bool, report: &mut Report) -> Result<String> {
    fn text(result: impl Display + serde::Serialize, json: bool) -> Result<String> {
        Ok(if json {
            serde_json::to_string(&result)?
        } else {
            result.to_string()
        })
    }
    let mut settings = planning.settings()?;
    let Some(gpus) = planning.gpus else {
        return text(
            dsv_train::fit(&settings, planning.tokens, planning.memory, report)?,
            json,
        );
    };
    set(&mut settings, "train.memory_gib", &planning.memory)?;
    let tokens = planning
        .tokens
        .map_or_else(|| dsv_train::clip_tokens(&settings, report), Ok)?;
    let profile = planning.profile.as_deref();
    text(
        dsv_train::plan(&settings, [tokens, gpus], profile, report)?,
        json,
    )
}

/// Runs a `job` that trains until it ends or a signal stops it.
fn train(
    job: impl FnOnce(&AtomicBool, &mut Report) -> Result<(Outcome, Option<Fidelity>), Error>,
    ranks: &Ranks,
    report: &mut Report,
) -> Result<ExitCode> {
    let signals = Signals::install()?;
    let (outcome, fidelity) = job(&signals.stop, &mut |event| {
        signals.follow(&event);
        report(event);
    })?;
    let run = outcome.run.display();
    if outcome.stopped {
        report(Event::Note(format!(
            "stopped and saved at step {}; go on with: dsv train --out {run} --resume",
            outcome.step
        )));
        return Ok(signals.exit_code());
    }
    fidelity.map_or(Ok(()), |it| print(ranks, it))?;
    print(ranks, run)?;
    Ok(ExitCode::SUCCESS)
}
