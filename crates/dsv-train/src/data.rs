//! Joins a run's clips to its encoders.

use std::collections::BTreeMap;

use dsv_data::{Aspect, Cache, Clip, Dataset, Size, Source, Video};
use dsv_dit::TokenOrder;
use dsv_encoders::{DctCodec, TextEncoder, VideoCodec, WordEmbedding};

use crate::config::Config;
use crate::{Error, Event, Report, Settings};

/// All that stands between a captioned video and the model's tokens.
pub(crate) struct Encoders {
    pub video: Box<dyn VideoCodec>,
    text: Box<dyn TextEncoder>,
    /// For each bucket. None has more tokens than `data.size`.
    pub orders: BTreeMap<Size, TokenOrder>,
    cache: Cache,
}

impl Encoders {
    pub fn new(config: &Config) -> Result<Self, Error> {
        let video = Box::new(DctCodec::new(config.codec.factor, config.codec.channels)?);
        let text = Box::new(WordEmbedding::new(config.text.tokens, config.text.dim));
        config.check_size()?;
        let mut orders = BTreeMap::new();
        for &size in config.decoder()?.sizes() {
            let shape = video.latent_shape(size.dims())?;
            orders.insert(size, TokenOrder::new(shape, config.attention.group)?);
        }
        Ok(Self {
            video,
            text,
            orders,
            cache: Cache::new(&config.data.cache),
        })
    }

    pub fn tokens(&self, size: Size) -> usize {
        self.orders[&size].positions().len()
    }

    /// The embedding of a caption or a prompt, from the cache if it is there.
    pub fn embed(&self, text: &str) -> Result<Vec<f32>, Error> {
        Ok(self.cache.text(text, self)?)
    }
}

impl dsv_data::Encoder for Encoders {
    fn video_id(&self) -> String {
        self.video.id()
    }

    fn latent_shape(&self, size: Size) -> Result<[usize; 4], String> {
        self.video
            .latent_shape(size.dims())
            .map_err(|error| error.to_string())
    }

    fn encode_video(&self, video: &Video) -> Result<Vec<f32>, String> {
        self.video
            .encode(video.rgb(), video.size().dims())
            .map_err(|error| error.to_string())
    }

    fn text_id(&self) -> String {
        self.text.id()
    }

    fn text_shape(&self) -> [usize; 2] {
        self.text.shape()
    }

    fn encode_text(&self, text: &str) -> Result<Vec<f32>, String> {
        self.text.encode(text).map_err(|error| error.to_string())
    }
}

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
    let (cache, source, decoder) = (&encoders.cache, source(config)?, config.decoder()?);
    let examples = cache.prepare(&source, &decoder, encoders, &mut |event| {
        report(Event::Data(event))
    })?;
    let prompts = config.data.prompts.iter().chain(&config.sample.prompt);
    // Caption dropout and guidance use the empty text.
    for text in prompts.map(String::as_str).chain([""]) {
        cache.keep_text(text, encoders)?;
    }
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
    if counts.keys().any(|&size| size != config.data.size) {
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
    let config = settings.resolve()?;
    dataset(&config, &Encoders::new(&config)?, report)
}

/// The clips that training with these settings would use, each with its size. Nothing is written.
pub fn check(settings: &Settings, report: &mut Report) -> Result<Vec<(Clip, Size)>, Error> {
    let config = settings.resolve()?;
    let clips = dsv_data::check(&source(&config)?, &config.decoder()?, &mut |event| {
        report(Event::Data(event))
    })?;
    note_buckets(&config, clips.iter().map(|(_, size)| *size), report);
    Ok(clips)
}
