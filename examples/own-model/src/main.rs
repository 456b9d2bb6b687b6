//! Trains the transformer in `model.rs` with dsv's trainer, then evaluates and samples it. Run it
//! again with the same `--out` to go on from the newest checkpoint.

mod model;

use std::env;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::AtomicBool;

use clap::Parser;
use dsv_train::{Event, Ranks, Settings, evaluate_model, sample_model, train_model};
use model::Model;

#[derive(Parser)]
struct Args {
    /// A config file, as for `dsv train`
    config: PathBuf,
    /// The run's folder
    #[arg(long)]
    out: PathBuf,
    /// Processes that share each clip's tokens
    #[arg(long)]
    ranks: Option<usize>,
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let mut settings = Settings::from_file(&args.config)?;
    settings.set("out", &args.out)?;

    let program = env::current_exe()?;
    let ranks = Ranks::start(args.ranks, || {
        let mut command = Command::new(&program);
        command.args(env::args_os().skip(1));
        command
    })?;
    let report = &mut |event| match event {
        _ if !ranks.leads() => {}
        Event::Note(text) => eprintln!("{text}"),
        Event::Training { step, .. } => eprintln!("from step {step}"),
        Event::Step { metrics, .. } => eprintln!("step {}, loss {:.4}", metrics.step, metrics.loss),
        _ => {}
    };
    let outcome = train_model::<Model>(&settings, true, &ranks, &AtomicBool::new(false), report)?;
    let evaluation = evaluate_model::<Model>(&outcome.run, &settings, &ranks, report)?;
    let video = outcome.run.join("circle.gif");
    sample_model::<Model>(
        &outcome.run,
        "a red circle moving left",
        &video,
        &settings,
        &ranks,
        report,
    )?;
    if ranks.leads() {
        println!("{}", evaluation.held_out_loss);
    }
    Ok(())
}
