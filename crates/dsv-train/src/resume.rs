//! Whether a run can go on with the settings and the clips that it is given.

use std::path::PathBuf;

use dsv_data::Dataset;
use dsv_random::Key;

use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::run::Run;
use crate::{Error, Event, Report, Settings};

/// A process can be killed before it has made its folder, so settings that describe a run start one.
pub(crate) fn reopen(settings: &Settings, report: &mut Report) -> Result<Option<Run>, Error> {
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

pub(crate) fn fingerprint(dataset: &Dataset) -> u64 {
    let hash = |so_far, text: &String| Key::new(so_far, text).bits(0);
    dataset
        .train
        .iter()
        .flat_map(|example| [&example.id, &example.caption])
        .fold(0, hash)
}

pub(crate) fn contents(dataset: &Dataset) -> u64 {
    let all = dataset.train.iter().chain(&dataset.held_out);
    all.fold(0, |so_far, example| {
        Key::new(so_far, "contents").bits(example.digest())
    })
}

/// Clips may move, and a data set may grow or shrink, but another data set needs another run.
pub(crate) fn check_resumable(
    saved: &Settings,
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
        if checkpoint
            .progress
            .contents
            .is_some_and(|hash| hash != contents(dataset))
        {
            report(Event::Note(
                "the clips have changed since the checkpoint: their files hold other pictures"
                    .into(),
            ));
        }
        return Ok(());
    }
    let place = |path: Option<PathBuf>| path.and_then(|path| path.canonicalize().ok());
    for (key, path) in [
        ("data.path", &config.data.path),
        ("data.videos", &config.data.videos),
    ] {
        if place(saved.get(key)?) != place(path.clone()) {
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
