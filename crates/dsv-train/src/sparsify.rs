//! Makes a dense model sparse without clips, and measures how near the result stays to it.

use std::fmt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use dsv_dit::{Dit, Preset};
use dsv_pipeline::{Adapter, Pipeline, ShardedModel};
use dsv_planner::Work;
use serde::Serialize;

use crate::base_weights::Reader;
use crate::batch::{Draw, HostBatch};
use crate::config::{Config, near_tiles};
use crate::device::read;
use crate::generate::{Psnr, generate};
use crate::hub::with_hub;
use crate::load::{Loading, Start};
use crate::run::Run;
use crate::sample_folder::read_prompts;
use crate::stored::Stored;
use crate::trained::{sampling_settings, set_density};
use crate::{Error, Outcome, Ranks, Report, Settings, distill, encoders, memory, train};

const STEPS: u64 = 500;
/// Forward passes in which the predictors and the budgets are fitted.
const FITTING_PASSES: u64 = 200;
/// The most held-out prompts whose samples are compared.
const COMPARED_PROMPTS: usize = 4;

/// How near a sparse model is to the dense one, on prompts that it did not train on.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Nearness {
    /// The share of keys attended to.
    pub density: f32,
    /// The norm of the velocity's difference, over the norm of the dense one.
    pub velocity_error: f32,
    /// Between samples from the same noise, in dB.
    pub psnr: f32,
    /// The dense model's time for a sample, over this one's.
    pub speedup: f32,
}

/// What [`sparsify`] has gained.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Fidelity {
    /// The dense model's weights with pooled selection, and no dense steps.
    pub before: Nearness,
    /// The run's newest checkpoint.
    pub after: Nearness,
}

impl fmt::Display for Fidelity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "held out  density  velocity error  PSNR, dB  speed-up")?;
        for (name, it) in [("before", self.before), ("after", self.after)] {
            write!(
                f,
                "\n{name:8}  {:7.3}  {:14.4}  {:8.1}  {:8.2}",
                it.density, it.velocity_error, it.psnr, it.speedup
            )?;
        }
        Ok(())
    }
}

/// Trains a sparse copy of `model` to match its dense velocity, on videos that it generates for the
/// lines of the file `prompts`. The result is a run in `out`, and the rest is as in [`train`].
pub fn sparsify(
    model: &Path,
    prompts: &Path,
    settings: &Settings,
    resume: bool,
    stop: &AtomicBool,
    report: &mut Report,
) -> Result<(Outcome, Option<Fidelity>), Error> {
    let lines = read_prompts(prompts)?;
    if lines.len() < 2 {
        return Err(Error::file(
            prompts,
            "this needs two prompts or more, so that one can be held out",
        ));
    }
    let mut settings = settings.clone();
    settings.set("distill.prompts", lines)?;
    let out = settings.get::<PathBuf>("out")?;
    if !(resume && out.is_some_and(|out| Run::is_at(&out))) {
        settings = settings.over(&defaults(model, &settings, report)?);
    }
    let outcome = train(&settings, resume, &Ranks::default(), stop, report)?;
    if outcome.stopped {
        return Ok((outcome, None));
    }
    let mut own = Settings::default();
    settings
        .value("device")
        .map(|it| own.set("device", it))
        .transpose()?;
    let fidelity = measure(&outcome.run, &own, report)?;
    Ok((outcome, fidelity))
}

fn defaults(model: &Path, given: &Settings, report: &mut Report) -> Result<Settings, Error> {
    if Adapter::is_at(model) {
        return Err(Error::file(
            model,
            "it holds adapters alone; name the run that trained them, or their base",
        ));
    }
    let own = with_hub(report, |hub| sampling_settings(model, given, hub))?;
    let mut own = own.without("attention");
    let config = given.over(&own).resolve_for_clips(report)?;
    let preset = config.model.preset;
    let steps = given.get("train.steps")?.unwrap_or(STEPS);
    own.set("train.steps", steps)?;
    own.set("train.decay_steps", steps.max(STEPS))?;
    own.set("train.weight_decay", 0.0)?;
    // These presets fine-tune at the rate of pretraining, whose noise would exceed the gap to be closed.
    match preset {
        Preset::Tiny => own.set("train.learning_rate", config.train.learning_rate / 10.0)?,
        Preset::Small => own.set("train.learning_rate", config.train.learning_rate / 7.5)?,
        _ => {}
    }
    own.set("sample.every", 0)?;
    own.set("data.hold_out_from", 0)?;
    own.set("attention.selector", "learned")?;
    own.set("attention.near", near_tiles(preset))?;
    own.set("attention.dense_steps", FITTING_PASSES)?;
    own.set("attention.mean_density", 0.125)?;
    // The density is what was asked for, from the first step and on any device.
    own.set("attention.ramp_steps", 0)?;
    own.set("attention.guard.every", 0)?;
    own.set("attention.sparse_below", 1.0)?;
    Ok(own)
}

/// `None` if the run has clips, or holds nothing out.
fn measure(
    run: &Path,
    settings: &Settings,
    report: &mut Report,
) -> Result<Option<Fidelity>, Error> {
    let ranks = &Ranks::default();
    let quiet = &mut drop;
    let Stored {
        config,
        mut checkpoint,
    } = Stored::open(run, settings, report)?;
    if config.data.path.is_some() || config.data.held_out == 0.0 {
        return Ok(None);
    }
    checkpoint.open_base(&config, report)?;
    let compute = ranks.open(&config)?;
    compute.device.memory_cleanup();
    let encoders = Arc::new(encoders::open(&config, &compute.device, report)?);
    let tokens = encoders.order(config.data.size)?.positions().len();
    let loading = Loading {
        config: &config,
        compute: &compute,
        ranks,
        work: Work::Sample,
        streamed: memory::plan_sampling::<Dit>(&config, tokens, &compute, ranks, quiet)?,
        remote_keys: None,
    };
    let after = loading.pipeline(
        encoders.clone(),
        Start::Saved(&checkpoint, config.weights),
        quiet,
    )?;
    let base: Reader = Rc::new(move |name| checkpoint.base_weight(name));
    let teacher = distill::teacher(&loading, &base)?;
    let held_out = distill::dataset(&config, &teacher, &base, &encoders, quiet)?.held_out;
    let dense = distill::dense_pipeline(&config, &teacher, &encoders)?;
    let mut before = dense.clone();
    set_density(
        &mut before,
        &config,
        config
            .attention
            .density
            .unwrap_or(config.attention.mean_density),
    )?;

    // These passes also compile the kernels, before anything is timed.
    let error = |pipeline| velocity_error(pipeline, &teacher, &config, &held_out);
    let errors = [error(&before)?, error(&after)?];
    let mut prompts = Vec::from_iter(held_out.iter().map(|it| it.caption.as_str()));
    prompts.dedup();
    prompts.truncate(COMPARED_PROMPTS);
    let mut psnrs = [Psnr::default(), Psnr::default()];
    let mut seconds = [0.0; 3];
    for text in encoders.embed_all(&prompts, &config.sample.negative_prompt)? {
        let mut videos = Vec::new();
        for (pipeline, seconds) in [&before, &after, &dense].into_iter().zip(&mut seconds) {
            let generated = generate(
                pipeline,
                &config,
                text.clone(),
                config.sample.seed,
                ranks,
                report,
            )?;
            *seconds += generated.seconds;
            videos.extend(generated.video);
        }
        psnrs
            .iter_mut()
            .zip(&videos)
            .for_each(|(psnr, video)| psnr.add(video, &videos[2]));
    }
    let [before, after] = [(0, &before), (1, &after)].map(|(at, pipeline)| Nearness {
        density: pipeline.attention.mean_density(Some(tokens)),
        velocity_error: errors[at],
        psnr: psnrs[at].decibels(),
        speedup: seconds[2] / seconds[at],
    });
    Ok(Some(Fidelity { before, after }))
}

fn velocity_error(
    pipeline: &Pipeline,
    teacher: &ShardedModel<Dit>,
    config: &Config,
    examples: &[dsv_data::Example],
) -> Result<f32, Error> {
    let view = pipeline.view(1)?;
    let mut sums = [0.0; 2];
    for index in 0..config.train.eval_samples {
        let batch = HostBatch::new(
            &[Draw::held_out(examples, index, config)],
            &pipeline.encoders,
        )?;
        let batch = batch
            .upload(pipeline)
            .own(&view)
            .taught(pipeline, Some(teacher))?;
        let found = pipeline.velocity(&view, batch.inputs(), |_, _| Ok(()))?;
        for (sum, values) in sums
            .iter_mut()
            .zip([found - batch.velocity.clone(), batch.velocity])
        {
            *sum += read(values.square().mean_dim(2).mean())?[0];
        }
    }
    Ok((sums[0] / sums[1].max(f32::MIN_POSITIVE)).sqrt())
}
