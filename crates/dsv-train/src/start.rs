//! Starts or resumes a run: all that is checked and loaded before the first step.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use dsv_data::Dataset;
use dsv_random::Key;

use crate::checkpoint::{Checkpoint, Progress};
use crate::config::{Config, Weights};
use crate::encoders::Encoders;
use crate::network::Network;
use crate::optimizer::AdamW;
use crate::run::Run;
use crate::step::Learner;
use crate::{Error, Event, Report, Settings, base, data, memory, sample, trainer};

/// How [`train`] ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The run's folder.
    pub run: PathBuf,
    /// The step of its newest checkpoint.
    pub step: u64,
    /// Whether the caller's flag ended it, so that there is no new sample.
    pub stopped: bool,
}

/// Trains a new run, or with `resume` the one in `out`, and writes a sample. Nothing is written
/// there until the settings, the device and the data have been accepted.
///
/// Once `stop` is set, the step under way is finished and saved, and the call returns.
pub fn train(
    settings: &Settings,
    resume: bool,
    stop: &AtomicBool,
    report: &mut Report,
) -> Result<Outcome, Error> {
    let resumed = if resume {
        reopen(settings, report)?
    } else {
        None
    };
    let mut config = match &resumed {
        Some(run) => settings.resolve_resuming(&run.settings()?)?,
        None => settings.resolve_new(report)?,
    };
    if let (Some(out), None) = (&config.out, &resumed) {
        Run::check_vacant(out)?;
    }
    let checkpoint = match &resumed {
        Some(run) => run.newest_checkpoint(report)?,
        None => None,
    };
    let found = config.device.open()?;
    let encoders = Encoders::open(&config, &found.device, report)?;
    let kept_blocks =
        memory::kept_blocks(&config, encoders.tokens(config.data.size), &found, report)?;
    if checkpoint.is_none() {
        base::check(&config, report)?;
    }
    let dataset = data::dataset(&config, &encoders, report)?;
    let aspect = data::commonest_aspect(&dataset);
    config.sample.aspect.get_or_insert(aspect);
    let mut progress = Progress::default();
    if let (Some(run), Some(checkpoint)) = (&resumed, &checkpoint) {
        check_resumable(run, checkpoint, &config, &dataset, report)?;
        progress = checkpoint.progress;
    }
    progress.clips = fingerprint(&dataset);
    report(Event::Note(format!(
        "{} clips to train on, {} held out",
        dataset.train.len(),
        dataset.held_out.len()
    )));

    let averaging = config.train.ema > 0.0;
    let saved = checkpoint.as_ref().map(|saved| (saved, Weights::Raw));
    let network = Network::new(config, encoders, &found, saved, report)?;
    let optimizer = match checkpoint {
        Some(checkpoint) => checkpoint.optimizer(&network.model, averaging)?,
        None => AdamW::new(&network.model, averaging),
    };
    let run = resumed.map_or_else(|| Run::create(network.config.out.as_deref()), Ok)?;
    run.save_settings(&network.config)?;
    run.set_aside_after(progress.step, report)?;
    report(Event::Training {
        run: run.path().to_owned(),
        step: progress.step,
    });

    let learner = Learner {
        network,
        optimizer,
        progress,
        kept_blocks,
    };
    let learner = trainer::train(learner, &run, &dataset, stop, report)?;
    let (step, stopped) = (learner.progress.step, stop.load(Ordering::Relaxed));
    if !stopped {
        sample::write_for_run(&learner.into_network(), &dataset, &run, report)?;
    }
    Ok(Outcome {
        run: run.path().to_owned(),
        step,
        stopped,
    })
}

/// A process can be killed before it has made its folder, so settings that describe a run start one.
fn reopen(settings: &Settings, report: &mut Report) -> Result<Option<Run>, Error> {
    let Some(out) = settings.get::<PathBuf>("out")? else {
        return Err(Error::Config(
            "--resume needs --out, the folder of the run to go on with".into(),
        ));
    };
    if settings.describe_a_run() && Run::check_vacant(&out).is_ok() {
        report(Event::Note(format!(
            "{} holds no run yet, so one is started",
            out.display()
        )));
        return Ok(None);
    }
    let mut run = Run::open(&out)?;
    run.lock()?;
    Ok(Some(run))
}

fn fingerprint(dataset: &Dataset) -> u64 {
    let hash = |so_far, text: &String| Key::new(so_far, text).bits(0);
    dataset
        .train
        .iter()
        .flat_map(|example| [&example.id, &example.caption])
        .fold(0, hash)
}

/// Clips may move, and a data set may grow or shrink, but another data set needs another run.
fn check_resumable(
    run: &Run,
    checkpoint: &Checkpoint,
    config: &Config,
    dataset: &Dataset,
    report: &mut Report,
) -> Result<(), Error> {
    let (done, steps) = (checkpoint.progress.step, config.train.steps);
    if done > steps {
        return Err(Error::Config(format!(
            "the run is at step {done}, and --steps {steps} is its total; raise it"
        )));
    }
    if checkpoint.progress.clips == fingerprint(dataset) {
        return Ok(());
    }
    let place = |path: Option<PathBuf>| path.and_then(|path| path.canonicalize().ok());
    for (key, path) in [
        ("data.path", &config.data.path),
        ("data.videos", &config.data.videos),
    ] {
        if place(run.settings()?.get(key)?) != place(path.clone()) {
            return Err(Error::Config(format!(
                "{key} holds other clips than the run was made with; start a new run"
            )));
        }
    }
    report(Event::Note(
        "the clips have changed since the checkpoint, and with them their order".into(),
    ));
    Ok(())
}
