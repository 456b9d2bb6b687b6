//! The weights that a new run starts from: random ones, another run's, or a diffusers model's.

pub(crate) mod diffusers;
pub(crate) mod predictors;

use std::collections::HashMap;
use std::path::Path;

use burn::tensor::Device;
use dsv_attention::SparseAttention;
use dsv_dit::{BlockModel, Parameters};
use dsv_pipeline::{Wan, WeightSharding};
use dsv_weights::Hub;

use crate::checkpoint::Checkpoint;
use crate::config::{Config, Weights};
use crate::hub::with_hub;
use crate::run::Run;
use crate::{Error, Event, Report, Settings};

pub(crate) enum Base {
    Run(Run),
    Diffusers(Box<Wan>),
}

impl Base {
    pub fn open(name: &Path, hub: &Hub) -> Result<Self, Error> {
        if Run::is_at(name) {
            return Run::open(name).map(Self::Run);
        }
        if !name.exists() && name.components().count() == 1 {
            return Err(Error::Config(format!(
                "there is no preset or folder {}; a model is tiny, small, wan-1.3b, 0.8b, 2.7b, 30b, \
                 a run's folder, a diffusers folder, or a hub id such as owner/name",
                name.display()
            )));
        }
        Ok(Self::Diffusers(Box::new(Wan::open(name, hub)?)))
    }

    /// The settings that the weights of `name` were trained with, as far as it tells.
    pub fn settings(name: &Path, hub: &Hub) -> Result<Settings, Error> {
        match Self::open(name, hub)? {
            Self::Run(run) => run.settings()?.heritage(),
            Self::Diffusers(wan) => diffusers::settings(&wan, name),
        }
    }
}

/// Fetches the weights of `model.base` and checks their shapes, before any time goes into the data.
pub(crate) fn check<M: BlockModel>(config: &Config, report: &mut Report) -> Result<(), Error> {
    let Some(name) = &config.model.base else {
        return Ok(());
    };
    let foreign = with_hub(report, |hub| match Base::open(name, hub)? {
        Base::Diffusers(_) if config.architecture.is_some() => Err(Error::file(
            name,
            format!("it is a Wan model, and this program trains {:?}", M::NAME),
        )),
        Base::Diffusers(wan) => {
            wan.weights(&config.dit())?;
            Ok(wan.extra_file(diffusers::SETTINGS)?.is_none())
        }
        Base::Run(run) => run
            .settings()?
            .resolve()?
            .check_architecture::<M>()
            .map(|()| false),
    })?;
    for (given, part, flag) in [
        (&config.codec.model, "video codec", "--autoencoder"),
        (&config.text.model, "caption embedding", "--text-encoder"),
    ] {
        if foreign && given.is_none() {
            report(Event::Note(format!(
                "using the built-in {part}, which {} was not trained with; name its own with {flag}",
                name.display()
            )));
        }
    }
    Ok(())
}

/// `model.base` or random weights, with new adapters if the run has LoRA. `attention` gets the
/// base's predictors.
pub(crate) fn first_model<M: BlockModel>(
    config: &Config,
    attention: &mut SparseAttention,
    sharding: &WeightSharding<M>,
    report: &mut Report,
) -> Result<M, Error> {
    let Some(name) = &config.model.base else {
        return Ok(sharding.random(config.seed)?);
    };
    let (model, saved, source) = match Base::open(name, &Hub::from_env())? {
        Base::Run(run) => {
            let theirs = run.settings()?.resolve()?;
            let checkpoint = run.trained_checkpoint(report)?;
            let model = match theirs.lora.is_on() {
                true => merged(&checkpoint, &theirs, config.weights, sharding)?,
                false => checkpoint.model(&theirs, config.weights, sharding)?,
            };
            let source = format!("step {} of {}", checkpoint.progress.step, name.display());
            let saved = Some(checkpoint.attention()?.tensors).filter(|it| !it.is_empty());
            (model, saved, source)
        }
        Base::Diffusers(wan) => (
            wan.load(sharding)?,
            predictors::read(&wan)?,
            name.display().to_string(),
        ),
    };
    let found = match saved.map(|saved| predictors::adopt(attention, saved)) {
        _ if !config.attention.learns() => "",
        Some(true) => ", with its predictors",
        Some(false) => "; its predictors are of another size, so new ones are initialised",
        None => "; it has no predictors, so new ones are initialised",
    };
    report(Event::Note(format!("starting from {source}{found}")));
    if config.lora.is_on() {
        return Ok(config.lora.apply(model, config.seed)?);
    }
    Ok(model)
}

/// A run's model with its adapters added into the weights, which is done on the host.
fn merged<M: BlockModel>(
    checkpoint: &Checkpoint,
    config: &Config,
    weights: Weights,
    sharding: &WeightSharding<M>,
) -> Result<M, Error> {
    let host = WeightSharding::<M>::new(config.dit(), &Device::flex(), None)?;
    let model = checkpoint.model(config, weights, &host)?.materialize();
    let mut merged = HashMap::new();
    for weight in model.lazy_weights()? {
        merged.insert(weight.name().to_owned(), weight.read()?);
    }
    Ok(sharding.load(|name| {
        merged
            .remove(name)
            .ok_or_else(|| "it is missing".to_owned())
    })?)
}
