//! Starts or resumes a run: all that is checked and loaded before the first step.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use dsv_compute::ExactSizes;
use dsv_data::Dataset;
use dsv_dit::{BlockModel, Dit, Weight};

use crate::base::Origin;
use crate::base_weights::{self, Reader};
use crate::checkpoint::{Checkpoint, Progress};
use crate::config::{Config, Weights};
use crate::load::{Loading, Start};
use crate::optimizer::Optimizer;
use crate::resume::{check_resumable, contents, fingerprint, reopen};
use crate::run::Run;
use crate::step::TrainState;
use crate::stored::with_moved_base;
use crate::{
    Error, Event, Ranks, Report, Settings, base, data, distill, encoders, memory, trainer,
};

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
    train_model::<Dit>(settings, resume, ranks, stop, report)
}

/// As [`train`], for a model of your own. `examples/own-model` is a whole program.
pub fn train_model<M: BlockModel>(
    settings: &Settings,
    resume: bool,
    ranks: &Ranks,
    stop: &AtomicBool,
    report: &mut Report,
) -> Result<Outcome, Error> {
    ranks.run(|| {
        let opened = ranks.leader_first(|| open::<M>(settings, resume, ranks, report))?;
        let (state, run, dataset) = prepare::<M>(opened, ranks, report)?;
        report(Event::Training {
            run: run.path().to_owned(),
            step: state.progress.step,
        });
        let (step, stopped) = trainer::train(state, &run, &dataset, ranks, stop, report)?;
        Ok(Outcome {
            run: run.path().to_owned(),
            step,
            stopped,
        })
    })
}

/// The text of the config that [`train`] would run with, every default filled in.
pub fn effective_config(settings: &Settings, report: &mut Report) -> Result<String, Error> {
    settings.resolve_new(report)?.to_toml()
}

/// The config, and what there is to resume.
struct Opened {
    config: Config,
    /// The settings that the run had.
    saved: Settings,
    run: Option<Run>,
    checkpoint: Option<Checkpoint>,
}

fn open<M: BlockModel>(
    settings: &Settings,
    resume: bool,
    ranks: &Ranks,
    report: &mut Report,
) -> Result<Opened, Error> {
    let run = resume.then(|| reopen(settings, report)).transpose()?;
    let Some(mut run) = run.flatten() else {
        let config = settings.resolve_new(report)?.for_model::<M>();
        config.out.as_deref().map(Run::check_vacant).transpose()?;
        return Ok(Opened {
            config,
            saved: Settings::default(),
            run: None,
            checkpoint: None,
        });
    };
    if ranks.leads() {
        run.lock()?;
    }
    let mut checkpoint = run.newest_checkpoint(report)?;
    let settings = &settings.through_adapters()?;
    let saved = run.settings_to_resume(checkpoint.as_ref(), report)?;
    let saved = with_moved_base(saved, settings, checkpoint.as_ref())?;
    let config = settings.resolve_resuming(&saved)?;
    if let Some(checkpoint) = &mut checkpoint {
        checkpoint.open_base(&config, report)?;
    }
    Ok(Opened {
        config,
        saved,
        checkpoint,
        run: Some(run),
    })
}

fn prepare<M: BlockModel>(
    opened: Opened,
    ranks: &Ranks,
    report: &mut Report,
) -> Result<(TrainState<M>, Run, Dataset), Error> {
    let Opened {
        mut config,
        saved,
        run,
        checkpoint,
    } = opened;
    config.check_architecture::<M>()?;
    if config.step.is_some() {
        return Err(Error::Config(
            "`step` chooses a checkpoint to sample or export; did you mean `train.steps`?".into(),
        ));
    }
    let compute = ranks.open(&config)?;
    let encoders = ranks.leader_first(|| encoders::open(&config, &compute.device, report))?;
    let encoders = Arc::new(encoders);
    let tokens = encoders.order(config.data.size)?.positions().len();
    let plan = memory::plan::<M>(&config, tokens, &compute, ranks, report)?;
    let loading = Loading {
        config: &config.clone(),
        compute: &compute,
        ranks,
        work: plan.work(config.model.layers),
        streamed: plan.streamed_blocks,
        remote_keys: Some(plan.remote_keys),
    };
    let checkpoint = checkpoint.map(Rc::new);
    let mut origin = None;
    if checkpoint.is_none() {
        ranks.leader_first(|| base::check::<M>(&config, config.distill.is_on(), report))?;
        origin = Origin::open::<M>(&config, report)?;
    }
    let base = kept_base(&config, origin.as_ref(), checkpoint.as_ref());
    let teacher = base.as_ref().filter(|_| config.distill.is_on());
    let teacher = teacher
        .map(|(read, _)| distill::teacher(&loading, read))
        .transpose()?;
    let dataset = ranks.leader_first(|| match teacher.as_ref().zip(base.as_ref()) {
        Some((teacher, (read, _))) if config.data.path.is_none() => {
            distill::dataset(&config, teacher, read, &encoders, report)
        }
        _ => data::dataset(&config, &encoders, report),
    })?;
    let aspect = data::commonest_aspect(&dataset);
    config.sample.aspect.get_or_insert(aspect);
    let mut progress = Progress::default();
    if let Some(checkpoint) = &checkpoint {
        check_resumable(&saved, checkpoint, &config, &dataset, report)?;
        progress = checkpoint.progress;
    }
    progress.clips = fingerprint(&dataset);
    progress.contents = Some(contents(&dataset));
    let (train, held_out) = (dataset.train.len(), dataset.held_out.len());
    let clips = format!("{train} clips to train on, {held_out} held out");
    let Progress {
        step, clips: hash, ..
    } = progress;
    ranks.agree(&format!(
        "{clips}\nclips that hash to {hash}\nthe checkpoint of step {step}"
    ))?;
    report(Event::Note(clips));

    let start = match (&checkpoint, &origin) {
        (Some(saved), _) => Start::Saved(saved, Weights::Raw),
        (None, Some(origin)) => Start::Base(origin),
        (None, None) => Start::Random,
    };
    loading.size_pages(encoders.order(config.data.size)?.positions().len());
    // Weights and moments live for the whole run, so they are allocated outside the pool that each
    // step searches.
    let _lasting = ExactSizes::begin(&compute.device);
    let mut pipeline = loading.pipeline(encoders, start, report)?;
    // A sequence that is too short to split is refused before there is a folder.
    let clips = dataset.train.iter().chain(&dataset.held_out);
    let sizes = BTreeSet::from_iter(clips.map(|it| config.trained_size(it)));
    for &size in &sizes {
        pipeline.set_size(size)?;
        pipeline.view(config.train.batch).map_err(|error| match size.dims()[0] < config.data.size.dims()[0] {
            true => Error::Config(format!("clips of {size}: {error}; use fewer ranks, or set data.stills = false and data.lengths = []")),
            false => error.into(),
        })?;
    }
    if config.distill.is_on() && checkpoint.is_none() {
        distill::fit_attention(&mut pipeline, &config, &dataset.train, report)?;
    }
    let model = &pipeline.model;
    let trained = model.trained()?;
    report(Event::Note(describe(&config, &trained)));
    let optimizer = match checkpoint {
        Some(checkpoint) => checkpoint.optimizer(&config, model)?,
        None => {
            let matrices = config.train.optimizer.matrices(&trained);
            Optimizer::new(&model.local, matrices, config.train.ema > 0.0)
        }
    };
    let run = claim(run, &config, step, ranks, report)?;
    let base = match base {
        Some((read, None)) if ranks.leads() => {
            Some(base_weights::copy::<M>(run.path(), &config, &read)?)
        }
        other => other.and_then(|(_, digest)| digest),
    };
    let state = TrainState {
        teacher,
        base,
        config,
        pipeline,
        optimizer,
        progress,
        // Exact sizes would pile up on several ranks, whose messages change size from step to step.
        exact_sizes: ranks.count() == 1 && plan.has_room_for(sizes.len()),
        plan,
    };
    Ok((state, run, dataset))
}

/// The weights that the run goes on needing, and their digest unless they must first be copied.
fn kept_base(
    config: &Config,
    origin: Option<&Origin>,
    checkpoint: Option<&Rc<Checkpoint>>,
) -> Option<(Reader, Option<String>)> {
    let of_checkpoint = |checkpoint: &Rc<Checkpoint>| {
        let own = checkpoint.clone();
        let read: Reader = Rc::new(move |name| own.base_weight(name));
        (read, checkpoint.base_digest().cloned())
    };
    let of_origin = origin.map(|it| (it.read.clone(), it.digest.clone()));
    checkpoint
        .map(of_checkpoint)
        .or(of_origin)
        .filter(|_| config.keeps_base())
}

/// The kind of run, and the number of parameters that train.
fn describe(config: &Config, trained: &[Weight]) -> String {
    let count: usize = trained
        .iter()
        .map(|it| it.shape().iter().product::<usize>())
        .sum();
    let kind = match &config.model.base {
        None => "training from scratch".to_owned(),
        Some(_) if config.lora.is_on() => {
            format!("training LoRA adapters of rank {}", config.lora.rank)
        }
        Some(_) => "fine-tuning all weights".to_owned(),
    };
    let aim = if config.distill.is_on() {
        " to match the dense model"
    } else {
        ""
    };
    let train = &config.train;
    format!(
        "{kind}{aim}: {count} parameters train, for {} steps at a rate of up to {}",
        train.steps, train.learning_rate
    )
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
