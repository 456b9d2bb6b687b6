//! Joins a run's clips to its encoders.

use std::collections::BTreeMap;

use burn::tensor::Device;
use dsv_data::{Aspect, Cache, Clip, Dataset, Size, Source, Warning};
use dsv_encoders::{TextEncoder, WordEmbedding};
use dsv_pipeline::Encoders;
use dsv_weights::Place;

use crate::config::Config;
use crate::hub::with_hub;
use crate::{Error, Event, Report, Settings, encoders};

fn source(config: &Config) -> Result<Source, Error> {
    let data = &config.data;
    let source = match &data.path {
        Some(path) => {
            Source::open_with(path, data.videos.as_deref(), &data.columns, config.rules()?)?
        }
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
    let captions = Vec::from_iter(examples.iter().map(|it| it.caption.as_str()));
    note_cuts(
        examples.iter().map(|it| &it.id),
        encoders.text.cuts(&captions)?,
        report,
    );
    note_buckets(config, examples.iter().map(|example| example.size), report);
    Ok(Dataset::split(examples, config.data.held_out))
}

/// `cuts` has, for each clip, the tokens that its caption is cut to.
fn note_cuts<'a>(
    ids: impl Iterator<Item = &'a String>,
    cuts: Vec<Option<usize>>,
    report: &mut Report,
) {
    for (id, &cut) in ids.zip(&cuts) {
        if let Some(tokens) = cut {
            report(Event::Data(dsv_data::Event::warning(
                id,
                Warning::CaptionCut(tokens),
            )));
        }
    }
    if let Some(tokens) = cuts.iter().flatten().next() {
        report(Event::Note(format!(
            "warning: {} of {} captions are cut to text.tokens = {tokens}",
            cuts.iter().flatten().count(),
            cuts.len()
        )));
    }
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
    let captions = Vec::from_iter(clips.iter().map(|(clip, _)| clip.caption.as_str()));
    let tokens = config.text.tokens;
    let cuts = match &config.text.model {
        None => WordEmbedding::new(tokens, 1).cuts(&captions),
        Some(name) => with_hub(report, |hub| {
            dsv_encoders::cut_captions(&Place::open_with(name, hub)?, tokens, &captions)
        }),
    };
    match cuts {
        Ok(cuts) => note_cuts(clips.iter().map(|(clip, _)| &clip.id), cuts, report),
        Err(error) => report(Event::Note(format!(
            "the captions' lengths are not checked: {error}"
        ))),
    }
    note_buckets(&config, clips.iter().map(|(_, size)| *size), report);
    Ok(clips)
}
