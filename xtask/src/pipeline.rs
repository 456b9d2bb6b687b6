//! The whole job as separate `dsv` commands: prepare, stage 1, stage 2, eval, sample and report.

use std::path::Path;

use crate::{Outcome, cargo};

const DENSE_STEPS: u64 = 200;
const STEPS: u64 = 1000;
/// The pipeline is DSV's: predictors learn in stage 1, and choose the keys in stage 2.
const LEARNED: &str = "--set=attention.selector=learned";
const PROMPT: &str = "a red circle moving right";

/// Removes `--name VALUE` or `--name=VALUE` and returns the value.
fn take(args: &mut Vec<String>, name: &str) -> Result<Option<String>, String> {
    let Some(at) = args
        .iter()
        .position(|arg| arg.split('=').next() == Some(name))
    else {
        return Ok(None);
    };
    match args.remove(at).split_once('=') {
        Some((_, value)) => Ok(Some(value.to_owned())),
        None if at < args.len() => Ok(Some(args.remove(at))),
        None => Err(format!("{name} needs a value")),
    }
}

fn take_number(args: &mut Vec<String>, name: &str) -> Result<Option<u64>, String> {
    let parse = |text: String| {
        text.parse()
            .map_err(|_| format!("{name} needs a whole number, not {text:?}"))
    };
    take(args, name)?.map(parse).transpose()
}

/// Each step's title and its arguments to `dsv`.
fn plan(args: &[String]) -> Result<[(&'static str, Vec<String>); 6], String> {
    let mut args = args.to_vec();
    let steps = take_number(&mut args, "--steps")?.unwrap_or(STEPS);
    let dense = take_number(&mut args, "--dense-steps")?.unwrap_or(DENSE_STEPS.min(steps / 2));
    if dense == 0 || dense >= steps {
        return Err(format!(
            "both stages need a step, but --dense-steps is {dense} and --steps {steps}"
        ));
    }
    let free = || {
        (1..)
            .map(|number| format!("runs/pipeline-{number}"))
            .find(|run| !Path::new(run).exists())
    };
    let run = take(&mut args, "--out")?.or_else(free).unwrap_or_default();
    let prompt = format!(
        "--prompt={}",
        take(&mut args, "--prompt")?.as_deref().unwrap_or(PROMPT)
    );
    let device = take(&mut args, "--device")?.map(|device| format!("--device={device}"));

    let ranks = take(&mut args, "--ranks")?.map(|ranks| format!("--ranks={ranks}"));

    let given: Vec<&str> = args.iter().map(String::as_str).collect();
    let command = |parts: &[&[&str]]| {
        parts
            .concat()
            .into_iter()
            .map(str::to_owned)
            .chain(device.clone())
            .chain(ranks.clone().filter(|_| parts[0] != ["prepare"]))
            .collect()
    };
    let (out, gif) = (format!("--out={run}"), format!("--out={run}/prompt.gif"));
    // Stage 1 is told how long the whole run is, so that the learning rate does not jump.
    let decay = format!("--set=train.decay_steps={}", steps.max(STEPS));
    let [switch, first, total] = [("dense-steps", dense), ("steps", dense), ("steps", steps)]
        .map(|(flag, n)| format!("--{flag}={n}"));
    Ok([
        ("prepare", command(&[&["prepare"], &given])),
        (
            "stage 1",
            command(&[&["train", &out, &switch, &first, &decay, LEARNED], &given]),
        ),
        ("stage 2", command(&[&["train", &out, "--resume", &total]])),
        ("eval", command(&[&["eval", &run]])),
        ("sample", command(&[&["sample", &run, &prompt, &gif]])),
        (
            "report",
            vec![
                "report".into(),
                run.clone(),
                format!("--out={run}/report.html"),
            ],
        ),
    ])
}

pub fn run(args: &[String]) -> Outcome {
    let plan = plan(args)?;
    crate::run(&mut cargo(&["build", "--release", "--package", "dsv"]))?;
    for (title, args) in plan {
        eprintln!("== {title}");
        crate::run(cargo(&["run", "--quiet", "--release", "--package", "dsv", "--"]).args(args))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(args: &str) -> Result<[String; 6], String> {
        let args: Vec<_> = args.split(' ').map(str::to_owned).collect();
        Ok(plan(&args)?.map(|(_, args)| args.join(" ")))
    }

    #[test]
    fn each_argument_reaches_the_commands_that_take_it() {
        let expected = [
            "prepare --data d --device=cpu",
            "train --out=r --dense-steps=5 --steps=5 --set=train.decay_steps=1000 --set=attention.selector=learned --data d --device=cpu --ranks=2",
            "train --out=r --resume --steps=10 --device=cpu --ranks=2",
            "eval r --device=cpu --ranks=2",
            "sample r --prompt=-a=b --out=r/prompt.gif --device=cpu --ranks=2",
            "report r --out=r/report.html",
        ];
        assert_eq!(
            lines("--steps=10 --data d --device cpu --prompt -a=b --out r --ranks 2").unwrap(),
            expected
        );
    }

    #[test]
    fn a_plan_without_both_stages_is_refused() {
        for args in [
            "--steps 1",
            "--steps 9 --dense-steps 9",
            "--steps ten",
            "--steps",
        ] {
            assert!(lines(args).is_err(), "{args}");
        }
    }
}
