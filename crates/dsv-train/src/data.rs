//! Joins a run's clips to its encoders.

use dsv_data::{Cache, Clip, Dataset, Size, Source, Video};
use dsv_dit::TokenOrder;
use dsv_encoders::{DctCodec, TextEncoder, VideoCodec, WordEmbedding};

use crate::config::Config;
use crate::{Error, Event, Report, Settings};

/// All that stands between a captioned video and the model's tokens.
pub(crate) struct Encoders {
    pub video: Box<dyn VideoCodec>,
    pub text: Box<dyn TextEncoder>,
    pub order: TokenOrder,
    size: Size,
    shape: [usize; 4],
}

impl Encoders {
    pub fn new(config: &Config) -> Result<Self, Error> {
        let video = Box::new(DctCodec::new(config.codec.factor, config.codec.channels)?);
        let text = Box::new(WordEmbedding::new(config.text.tokens, config.text.dim));
        config.check_size()?;
        let size = config.data.size;
        let shape = video.latent_shape(size.dims())?;
        let order = TokenOrder::new(shape, config.attention.group)?;
        Ok(Self {
            video,
            text,
            order,
            size,
            shape,
        })
    }
}

impl dsv_data::Encoder for Encoders {
    fn id(&self) -> String {
        self.video.id()
    }

    fn shape(&self) -> [usize; 4] {
        self.shape
    }

    fn encode(&self, video: &Video) -> Result<Vec<f32>, String> {
        self.video
            .encode(video.rgb(), self.size.dims())
            .map_err(|error| error.to_string())
    }
}

pub(crate) fn source(config: &Config) -> Result<Source, Error> {
    match &config.data.path {
        Some(path) => Ok(Source::open(path, config.data.videos.as_deref())?),
        None => Ok(Source::Rendered),
    }
}

pub(crate) fn dataset(
    config: &Config,
    encoders: &Encoders,
    report: &mut Report,
) -> Result<Dataset, Error> {
    let (cache, source) = (Cache::new(&config.data.cache), source(config)?);
    let examples = cache.prepare(&source, config.format()?, encoders, &mut |event| {
        report(Event::Data(event))
    })?;
    Ok(Dataset::split(examples, config.data.held_out))
}

/// Decodes and encodes the clips that the cache lacks.
pub fn prepare(settings: &Settings, report: &mut Report) -> Result<Dataset, Error> {
    let config = settings.resolve()?;
    dataset(&config, &Encoders::new(&config)?, report)
}

/// The clips that training with these settings would use. Nothing is written.
pub fn check(settings: &Settings, report: &mut Report) -> Result<Vec<Clip>, Error> {
    let config = settings.resolve()?;
    Ok(dsv_data::check(
        &source(&config)?,
        config.format()?,
        &mut |event| report(Event::Data(event)),
    )?)
}
