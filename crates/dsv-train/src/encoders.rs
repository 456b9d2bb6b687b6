//! All that stands between a captioned video and the model's tokens.

use std::collections::BTreeMap;
use std::path::Path;

use burn::tensor::Device;
use dsv_data::{Cache, Example, Size, Video};
use dsv_dit::TokenOrder;
use dsv_encoders::{Autoencoder, DctCodec, RecordedText, TextEncoder, VideoCodec, WordEmbedding};
use dsv_weights::{Hub, Place};

use crate::config::Config;
use crate::crop::Crop;
use crate::hub::with_hub;
use crate::{Error, Report};

/// Where the cache notes each text encoder's id and width, for hosts that lack the encoder.
const TEXT_RECORDS: &str = "text-encoders-v1";

pub(crate) struct Encoders {
    pub video: Box<dyn VideoCodec>,
    text: Box<dyn TextEncoder>,
    /// For each bucket. None has more tokens than `data.size`.
    pub orders: BTreeMap<Size, TokenOrder>,
    pub crop: Option<Crop>,
    pub cache: Cache,
}

pub(crate) fn autoencoder(name: &Path, hub: &Hub, device: &Device) -> Result<Autoencoder, Error> {
    Ok(Autoencoder::open(&Place::open_with(name, hub)?, device)?)
}

pub(crate) fn text_model(
    name: &Path,
    config: &Config,
    hub: &Hub,
    device: &Device,
) -> Result<RecordedText, Error> {
    let records = config.data.cache.join(TEXT_RECORDS);
    Ok(RecordedText::open(
        name,
        hub,
        config.text.tokens,
        device,
        &records,
    )?)
}

/// A pretrained encoder may move, but it must stay the one that the run was made with.
fn check_same(
    key: &str,
    name: &Option<std::path::PathBuf>,
    expected: &Option<String>,
    found: String,
) -> Result<(), Error> {
    match name {
        Some(name) if *expected != Some(found) => Err(Error::Config(format!(
            "{} is not the encoder that the run was made with; set {key} to that one, or start a \
             new run",
            name.display()
        ))),
        _ => Ok(()),
    }
}

impl Encoders {
    /// Finds and checks pretrained encoders. Their weights are loaded when they are first needed.
    pub fn open(config: &Config, device: &Device, report: &mut Report) -> Result<Self, Error> {
        with_hub(report, |hub| {
            let (codec, words) = (&config.codec, &config.text);
            let video: Box<dyn VideoCodec> = match &codec.model {
                Some(name) => Box::new(autoencoder(name, hub, device)?),
                None => Box::new(DctCodec::new(codec.factor, codec.channels)?),
            };
            check_same("codec.model", &codec.model, &codec.id, video.id())?;
            let text: Box<dyn TextEncoder> = match &words.model {
                Some(name) => Box::new(text_model(name, config, hub, device)?),
                None => Box::new(WordEmbedding::new(words.tokens, words.dim)),
            };
            check_same("text.model", &words.model, &words.id, text.id())?;
            Ok(Self {
                orders: config.token_orders(&*video)?,
                crop: config.crop(&*video)?,
                video,
                text,
                cache: Cache::new(&config.data.cache),
            })
        })
    }

    pub fn trained_size(&self, example: &Example) -> Size {
        self.crop.as_ref().map_or(example.size, Crop::size)
    }

    pub fn tokens(&self, size: Size) -> usize {
        self.orders[&size].positions().len()
    }

    /// The embedding of a caption or a prompt, from the cache if it is there.
    pub fn embed(&self, text: &str) -> Result<Vec<f32>, Error> {
        Ok(self.cache.text(text, self)?)
    }

    /// Gives the encoders' memory back, so that the model can have it.
    pub fn unload(&self) {
        self.video.unload();
        self.text.unload();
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
