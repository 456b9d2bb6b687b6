//! Runs each command and prints its result.

use std::fmt::Display;
use std::io::{Write, stdout};
use std::process::ExitCode;

use anyhow::Result;
use dsv_train::{Checks, Evaluation, Event, Ranks, Settings};
use serde_json::json;

use crate::args::{Command, set};
use crate::console::Console;
use crate::signals::Signals;

pub fn run(command: Command) -> Result<ExitCode> {
    let count = match &command {
        Command::Train { ranks, .. } => Some(ranks.count),
        Command::Sample { trained, .. } | Command::Eval { trained, .. } => {
            Some(trained.ranks.count)
        }
        _ => None,
    };
    let ranks = &count
        .map(crate::ranks::start)
        .transpose()?
        .unwrap_or_default();
    let mut console = Console::new();
    let report = &mut |event| {
        if ranks.leads() {
            console.show(event);
        }
    };
    match command {
        Command::Train {
            training, resume, ..
        } => return train(&training.settings()?, resume, ranks, report),
        Command::Check {
            path,
            clips,
            overrides,
            json,
        } => check(&clips.settings(&path, &overrides)?, json, report)?,
        Command::Prepare { training, prompt } => {
            let mut settings = training.settings()?;
            set(
                &mut settings,
                "data.prompts",
                &Some(prompt).filter(|all| !all.is_empty()),
            )?;
            let dataset = dsv_train::prepare(&settings, report)?;
            let (train, held_out) = (dataset.train.len(), dataset.held_out.len());
            writeln!(
                stdout(),
                "cached {train} clips to train on and {held_out} held out"
            )?;
        }
        Command::Sample {
            trained,
            prompt,
            out,
            aspect,
            seed,
            steps,
            guidance,
        } => {
            let mut settings = trained.settings()?;
            set(&mut settings, "sample.aspect", &aspect)?;
            set(&mut settings, "sample.seed", &seed)?;
            set(&mut settings, "sample.steps", &steps)?;
            set(&mut settings, "sample.guidance", &guidance)?;
            dsv_train::sample(&trained.run, &prompt, &out, &settings, ranks, report)?;
            print(ranks, out.display())?;
        }
        Command::Eval { trained, json } => {
            let evaluation =
                dsv_train::evaluate(&trained.run, &trained.settings()?, ranks, report)?;
            let text = if json {
                serde_json::to_string(&evaluation)?
            } else {
                table(&evaluation)
            };
            print(ranks, text)?;
        }
        Command::Plan { planning, json } => {
            let (sizes, profile) = (
                [planning.tokens, planning.gpus],
                planning.profile.as_deref(),
            );
            let plan = dsv_train::plan(&planning.settings()?, sizes, profile, report)?;
            match json {
                true => print(ranks, serde_json::to_string(&plan)?)?,
                false => print(ranks, plan.to_string().trim_end())?,
            }
        }
        Command::Export { run, out, weights } => {
            let mut settings = Settings::default();
            set(&mut settings, "weights", &weights)?;
            let written = dsv_train::export(&run, &out, &settings, report)?;
            writeln!(stdout(), "{}", written.display())?;
        }
        Command::Doctor {
            device,
            quick,
            no_large,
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

/// Prints a result, which all ranks have, once.
fn print(ranks: &Ranks, result: impl Display) -> Result<()> {
    if ranks.leads() {
        writeln!(stdout(), "{result}")?;
    }
    Ok(())
}

fn train(
    settings: &Settings,
    resume: bool,
    ranks: &Ranks,
    report: &mut dsv_train::Report,
) -> Result<ExitCode> {
    let signals = Signals::install()?;
    let outcome = dsv_train::train(settings, resume, ranks, &signals.stop, &mut |event| {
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
    print(ranks, run)?;
    Ok(ExitCode::SUCCESS)
}

fn table(evaluation: &Evaluation) -> String {
    let Evaluation {
        step,
        held_out_loss,
        recall,
        density,
        blocks,
        ..
    } = evaluation;
    let mut text =
        format!("step {step}: held-out loss {held_out_loss:.4}\nblock  recall  density\n");
    for (index, block) in blocks.iter().enumerate() {
        text += &format!("{index:5}  {:6.3}  {:7.3}\n", block.recall, block.density);
    }
    text + &format!(" mean  {recall:6.3}  {density:7.3}")
}

/// Lists what was skipped even when nothing is left, which is when the reasons matter most.
fn check(settings: &Settings, json: bool, report: &mut dsv_train::Report) -> Result<()> {
    let mut out = std::io::BufWriter::new(stdout());
    let (mut skipped, mut written) = (0_u64, Ok(()));
    // Skips are written as they come: a partial copy of WebVid has millions.
    let found = dsv_train::check(settings, &mut |event| {
        let Event::Data(dsv_data::Event::Skipped { id, reason }) = &event else {
            return report(event);
        };
        if json {
            let lead = if skipped == 0 { "{\"skipped\":[" } else { "," };
            written = write!(
                out,
                "{lead}{}",
                json!({"id": id, "reason": reason.to_string()})
            );
        } else if !matches!(reason, dsv_data::ClipError::NoFile(_)) {
            written = writeln!(out, "skip {id}: {reason}");
        }
        skipped += 1;
    });
    written?;
    let clips = found.as_deref().unwrap_or_default();
    if found.is_err() && skipped == 0 {
        return Ok(found.map(drop)?);
    }
    if json {
        let path =
            |clip: &dsv_data::Clip| clip.path().map(|path| path.to_string_lossy().into_owned());
        let clips = clips
            .iter()
            .map(|(clip, size)| {
                json!({"id": clip.id, "caption": clip.caption, "path": path(clip), "size": size})
            });
        let lead = if skipped == 0 { "{\"skipped\":[" } else { "" };
        writeln!(
            out,
            "{lead}],\"clips\":{}}}",
            serde_json::Value::from_iter(clips)
        )?;
    } else {
        for (clip, _) in clips {
            writeln!(out, "use  {}: {:?}", clip.id, clip.caption)?;
        }
        writeln!(out, "{} clips usable, {skipped} skipped", clips.len())?;
    }
    out.flush()?;
    Ok(found.map(drop)?)
}
