//! Opens a model to sample or to evaluate: a run, a checkpoint, an export or a Wan model.

use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use dsv_attention::{Mode, SelectorKind};
use dsv_dit::BlockModel;
use dsv_kernels::Density;
use dsv_pipeline::Pipeline;
use dsv_planner::Work;
use dsv_weights::{Hub, Place};

use crate::base::{self, Base, Origin, adapters, diffusers};
use crate::config::{Config, near_tiles};
use crate::hub::with_hub;
use crate::load::{Loading, Start};
use crate::stored::{Stored, not_a_run};
use crate::{Error, Event, Ranks, Report, Settings, encoders, export, memory};

/// On weights that were trained dense, one in this many steps of sampling stays dense.
const DENSE_SHARE: usize = 5;

pub(crate) struct Trained<M> {
    pub config: Config,
    pub pipeline: Pipeline<M>,
    /// 0 unless it is from a checkpoint.
    pub step: u64,
    /// For each prompt that it was opened with, its embedding and the negative prompt's.
    pub texts: Vec<[Vec<f32>; 2]>,
    /// How long those took once the weights had loaded.
    pub text_seconds: f32,
}

impl<M: BlockModel> Trained<M> {
    /// A run or a checkpoint. `settings` lie on top of its own.
    pub fn stored(
        run: &Path,
        settings: &Settings,
        prompts: &[&str],
        ranks: &Ranks,
        report: &mut Report,
    ) -> Result<Self, Error> {
        let Stored {
            config,
            mut checkpoint,
        } = Stored::open(run, settings, report)?;
        config.check_architecture::<M>()?;
        if config.lora.is_on() {
            ranks.leader_first(|| checkpoint.open_base(&config, report))?;
        }
        let start = Start::Saved(&checkpoint, config.weights);
        let step = checkpoint.progress.step;
        Self::load(config, (start, step), prompts, ranks, report)?.at_density()
    }

    /// Any model that `--model` takes. The `prompts` are embedded while its weights load.
    pub fn open(
        name: &Path,
        settings: &Settings,
        prompts: &[&str],
        ranks: &Ranks,
        report: &mut Report,
    ) -> Result<Self, Error> {
        if Stored::is_at(name) {
            return Self::stored(name, settings, prompts, ranks, report);
        } else if settings.value("step").is_some() {
            return Err(not_a_run(name));
        }
        let (config, folder) = ranks.leader_first(|| resolve::<M>(name, settings, report))?;
        let origin = Origin::open::<M>(&config, report)?;
        if origin.is_none() {
            report(Event::Note(format!(
                "{} is a preset, so its weights are random",
                name.display()
            )));
        }
        let start = origin.as_ref().map_or(Start::Random, Start::Base);
        let mut trained = Self::load(config, (start, 0), prompts, ranks, report)?;
        if let Some(folder) = &folder {
            export::attention::restore(&mut trained.pipeline.attention, folder)?;
        }
        trained.at_density()
    }

    fn load(
        config: Config,
        (start, step): (Start, u64),
        prompts: &[&str],
        ranks: &Ranks,
        report: &mut Report,
    ) -> Result<Self, Error> {
        let compute = ranks.open(&config)?;
        ranks.agree(&format!("the checkpoint of step {step}"))?;
        let encoders = ranks.leader_first(|| encoders::open(&config, &compute.device, report))?;
        let tokens = encoders.order(config.sample_size()?)?.positions().len();
        let loading = Loading {
            config: &config,
            compute: &compute,
            ranks,
            work: Work::Sample,
            streamed: memory::plan_sampling::<M>(&config, tokens, &compute, ranks, report)?,
            remote_keys: None,
        };
        let (encoders, negative) = (Arc::new(encoders), &config.sample.negative_prompt);
        let (pipeline, loaded, texts) = std::thread::scope(|scope| {
            let texts = scope.spawn(|| match prompts {
                [] => Ok(Vec::new()),
                _ => encoders.embed_all(prompts, negative),
            });
            let pipeline = loading.pipeline(encoders.clone(), start, report);
            (pipeline, Instant::now(), texts.join())
        });
        Ok(Self {
            pipeline: pipeline?,
            texts: texts.unwrap_or_else(|panic| resume_unwind(panic))?,
            text_seconds: loaded.elapsed().as_secs_f32(),
            config,
            step,
        })
    }

    /// Follows `sample.density` and `sample.dense_steps`.
    fn at_density(mut self) -> Result<Self, Error> {
        let sample = &self.config.sample;
        if let Some(density) = sample.density {
            if !self.pipeline.is_sparse() {
                self.pipeline.dense_steps = sample.steps / DENSE_SHARE;
            }
            set_density(&mut self.pipeline, &self.config, density)?;
        }
        self.pipeline.dense_steps = sample.dense_steps.unwrap_or(self.pipeline.dense_steps);
        Ok(self)
    }
}

/// Gives every head this density. A model that is dense selects by pooling, with near tiles.
pub(crate) fn set_density(
    pipeline: &mut Pipeline<impl BlockModel>,
    config: &Config,
    density: Density,
) -> Result<(), Error> {
    if density == Density::FULL {
        *pipeline = pipeline.dense();
        return Ok(());
    }
    let mut config = config.clone();
    config.attention.density = Some(density);
    let trained = pipeline.is_sparse().then(|| pipeline.attention.snapshot());
    if trained.is_none() {
        let attention = &mut config.attention;
        attention.mode = Mode::Dsv;
        attention.selector = SelectorKind::Pooled;
        attention.dense_steps = Some(0);
        if attention.near == 0 {
            attention.near = near_tiles(config.model.preset);
        }
    }
    pipeline.attention = config.new_attention(pipeline.device())?;
    trained.map_or(Ok(()), |it| pipeline.attention.restore(it))?;
    Ok(pipeline.set_size(pipeline.size())?)
}

/// The settings with which the model `name`, which holds no adapters, is sampled at one size.
pub(crate) fn sampling_settings(
    name: &Path,
    given: &Settings,
    hub: &Hub,
) -> Result<Settings, Error> {
    let mut own = Settings::default();
    own.set_model(&name.to_string_lossy())?;
    if own.value("model.base").is_some() {
        own = own.over(&Base::sampling(name, given, hub)?);
    }
    own.set("data.aspects", [""; 0])?;
    own.set("data.lengths", [0; 0])?;
    if let Some(size) = given.over(&own).value("sample.size") {
        own.set("data.size", size)?;
    }
    Ok(own)
}

/// The config for a model that is no run, and the folder of the export that it is, if it is one.
pub(crate) fn resolve<M: BlockModel>(
    name: &Path,
    given: &Settings,
    report: &mut Report,
) -> Result<(Config, Option<Place>), Error> {
    let (settings, folder) = with_hub(report, |hub| {
        let Some(base) = adapters::base_of(name)? else {
            let own = sampling_settings(name, given, hub)?;
            let folder = match own
                .get::<PathBuf>("model.base")?
                .map(|it| Base::open(&it, hub))
                .transpose()?
            {
                Some(Base::Wan(wan)) => wan.folder().cloned(),
                _ => None,
            };
            return Ok::<_, Error>((given.over(&own), folder));
        };
        let folder = Place::of_file(name, hub)?.map_or_else(|| Place::open(name), |it| Ok(it.0))?;
        let exported = diffusers::exported(Some(&folder))?;
        let mut settings = given.over(&exported.clone().unwrap_or_default().without("data"));
        let others: Vec<String> = given.get("sample.loras")?.unwrap_or_default();
        settings.set(
            "sample.loras",
            [vec![name.display().to_string()], others].concat(),
        )?;
        let mut own = sampling_settings(&base, &settings, hub)?.without("attention");
        own.set("attention.mode", Mode::Dense)?;
        if let Some(fps) = exported.as_ref().and_then(|it| it.value("data.fps")) {
            own.set("data.fps", fps)?;
        }
        Ok((settings.over(&own), exported.map(|_| folder)))
    })?;
    let config = settings.resolve_new(report)?.for_model::<M>();
    base::check::<M>(&config, true, report)?;
    Ok((config, folder))
}
