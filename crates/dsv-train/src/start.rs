//! Starts or resumes a run: all that is checked and loaded before the first step.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;

use dsv_data::Dataset;
use dsv_planner::Work;
use dsv_random::Key;

use crate::checkpoint::{Checkpoint, Progress};
use crate::config::{Config, Weights};
use crate::encoders::Encoders;
use crate::network::Network;
use crate::optimizer::AdamW;
use crate::run::Run;
use crate::step::Learner;
use crate::{Error, Event, Ranks, Report, Settings, base, data, memory, sample, trainer};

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
/// Once `stop` is set on any rank, the step under way is finished and saved, and the call returns.
pub fn train(
    settings: &Settings,
    resume: bool,
    ranks: &Ranks,
    stop: &AtomicBool,
    report: &mut Report,
) -> Result<Outcome, Error> {
    ranks.run(|| {
        let opened = ranks.leader_first(|| open(settings, resume, ranks, report))?;
        let (learner, run, dataset) = load(opened, ranks, report)?;
        report(Event::Training {
            run: run.path().to_owned(),
            step: learner.progress.step,
        });
        let (learner, stopped) = trainer::train(learner, &run, &dataset, ranks, stop, report)?;
        let step = learner.progress.step;
        if !stopped {
            let (network, path) = (learner.into_network(), run.sample_path());
            sample::write_for_run(&network, &dataset, &path, ranks, report)?;
        }
        Ok(Outcome {
            run: run.path().to_owned(),
            step,
            stopped,
        })
    })
}

/// The config, and what there is to resume.
struct Opened {
    config: Config,
    run: Option<Run>,
    checkpoint: Option<Checkpoint>,
}

fn open(
    settings: &Settings,
    resume: bool,
    ranks: &Ranks,
    report: &mut Report,
) -> Result<Opened, Error> {
    let run = resume.then(|| reopen(settings, report)).transpose()?;
    let Some(mut run) = run.flatten() else {
        let config = settings.resolve_new(report)?;
        config.out.as_deref().map(Run::check_vacant).transpose()?;
        return Ok(Opened {
            config,
            run: None,
            checkpoint: None,
        });
    };
    if ranks.leads() {
        run.lock()?;
    }
    Ok(Opened {
        config: settings.resolve_resuming(&run.settings()?)?,
        checkpoint: run.newest_checkpoint(report)?,
        run: Some(run),
    })
}

fn load(
    opened: Opened,
    ranks: &Ranks,
    report: &mut Report,
) -> Result<(Learner, Run, Dataset), Error> {
    let Opened {
        mut config,
        run,
        checkpoint,
    } = opened;
    let found = ranks.open(&config)?;
    let encoders = ranks.leader_first(|| Encoders::open(&config, &found.device, report))?;
    let tokens = encoders.tokens(config.data.size);
    let kept_blocks = memory::kept_blocks(&config, tokens, &found, ranks, report)?;
    let dataset = ranks.leader_first(|| {
        if checkpoint.is_none() {
            base::check(&config, report)?;
        }
        data::dataset(&config, &encoders, report)
    })?;
    let aspect = data::commonest_aspect(&dataset);
    config.sample.aspect.get_or_insert(aspect);
    let mut progress = Progress::default();
    if let (Some(run), Some(checkpoint)) = (&run, &checkpoint) {
        check_resumable(run, checkpoint, &config, &dataset, report)?;
        progress = checkpoint.progress;
    }
    progress.clips = fingerprint(&dataset);
    let (train, held_out) = (dataset.train.len(), dataset.held_out.len());
    let clips = format!("{train} clips to train on, {held_out} held out");
    let Progress {
        step, clips: hash, ..
    } = progress;
    ranks.agree(&format!(
        "{clips}\nclips that hash to {hash}\nthe checkpoint of step {step}"
    ))?;
    report(Event::Note(clips));

    let averaging = config.train.ema > 0.0;
    let saved = checkpoint.as_ref().map(|saved| (saved, Weights::Raw));
    let work = match kept_blocks < config.model.layers {
        true => Work::Train,
        false => Work::TrainWithoutRecomputing,
    };
    let network = Network::new(config, encoders, (&found, ranks, work), saved, report)?;
    // A sequence that is too short to split is refused before there is a folder.
    for size in BTreeSet::from_iter(
        dataset
            .train
            .iter()
            .chain(&dataset.held_out)
            .map(|it| it.size),
    ) {
        network.view(&network.attention, size, network.config.train.batch)?;
    }
    let optimizer = match checkpoint {
        Some(checkpoint) => checkpoint.optimizer(&network, averaging)?,
        None => AdamW::new(&network.model, averaging),
    };
    let run = claim(run, &network.config, step, ranks, report)?;
    let learner = Learner {
        network,
        optimizer,
        progress,
        kept_blocks,
    };
    Ok((learner, run, dataset))
}

/// Makes the run's folder ready for the steps after `step`. The other ranks learn only its name.
fn claim(
    run: Option<Run>,
    config: &Config,
    step: u64,
    ranks: &Ranks,
    report: &mut Report,
) -> Result<Run, Error> {
    if !ranks.leads() {
        return Ok(Run::named(
            ranks.gather(String::new())?.swap_remove(0).into(),
        ));
    }
    let run = run.map_or_else(|| Run::create(config.out.as_deref()), Ok)?;
    run.save_settings(config)?;
    run.set_aside_after(step, report)?;
    ranks.gather(run.path().display().to_string())?;
    Ok(run)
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
    Run::open(&out).map(Some)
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
