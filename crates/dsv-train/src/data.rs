//! Joins a run's clips to its encoders.

use std::collections::BTreeMap;

use burn::tensor::Device;
use dsv_data::{Aspect, Cache, Clip, Dataset, Size, Source};
use dsv_pipeline::Encoders;

use crate::config::Config;
use crate::{Error, Event, Report, Settings, encoders};

fn source(config: &Config) -> Result<Source, Error> {
    let data = &config.data;
    let source = match &data.path {
        Some(path) => Source::open(path, data.videos.as_deref(), &data.columns)?,
        None => Source::rendered(),
    };
    Ok(source
        .with_subset(data.subset.clone())
        .with_max_bad(data.max_bad))
}

pub(crate) fn dataset(
    config: &Config,
    encoders: &Encoders,
    report: &mut Report,
) -> Result<Dataset, Error> {
    let cache = Cache::new(&config.data.cache);
    let examples = cache.prepare(
        &source(config)?,
        &config.decoder()?,
        encoders,
        &mut |event| report(Event::Data(event)),
    )?;
    let prompts = config.data.prompts.iter().chain(&config.sample.prompts);
    // Caption dropout and guidance use the empty text.
    for text in prompts.map(String::as_str).chain([""]) {
        cache.keep_text(text, encoders)?;
    }
    encoders.unload();
    note_buckets(config, examples.iter().map(|example| example.size), report);
    Ok(Dataset::split(examples, config.data.held_out))
}

fn count(sizes: impl Iterator<Item = Size>) -> BTreeMap<Size, usize> {
    let mut counts = BTreeMap::new();
    sizes.for_each(|size| *counts.entry(size).or_default() += 1);
    counts
}

/// The shape that the model will know best, which need not be that of `data.size`.
pub(crate) fn commonest_aspect(dataset: &Dataset) -> Aspect {
    let counts = count(dataset.train.iter().map(|example| example.size));
    let commonest = counts.into_iter().max_by_key(|&(_, count)| count);
    Aspect::of(commonest.expect("one clip is always trained on").0)
}

/// Says nothing when every clip has the size that the user asked for.
fn note_buckets(config: &Config, sizes: impl Iterator<Item = Size>, report: &mut Report) {
    let counts = count(sizes);
    if counts
        .keys()
        .any(|&size| size != config.data.crop_from.unwrap_or(config.data.size))
    {
        let parts: Vec<_> = counts
            .iter()
            .map(|(size, count)| format!("{count} at {size}"))
            .collect();
        report(Event::Note(format!(
            "clips by aspect ratio: {}",
            parts.join(", ")
        )));
    }
}

/// Decodes and encodes the clips, captions and prompts that the cache lacks.
pub fn prepare(settings: &Settings, report: &mut Report) -> Result<Dataset, Error> {
    let config = settings.resolve_new(report)?;
    // The built-in encoders need no device, so a host with a broken one can still prepare.
    let device = match config.codec.model.is_some() || config.text.model.is_some() {
        true => config.device.open(0)?.device,
        false => Device::flex(),
    };
    dataset(&config, &encoders::open(&config, &device, report)?, report)
}

/// The clips that training with these settings would use, each with its size. Nothing is written.
pub fn check(settings: &Settings, report: &mut Report) -> Result<Vec<(Clip, Size)>, Error> {
    let config = settings.resolve_for_clips(report)?;
    let clips = dsv_data::check(&source(&config)?, &config.decoder()?, &mut |event| {
        report(Event::Data(event))
    })?;
    note_buckets(&config, clips.iter().map(|(_, size)| *size), report);
    Ok(clips)
}
