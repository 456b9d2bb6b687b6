//! Opens the encoders that a config names.

use std::path::Path;

use burn::tensor::Device;
use dsv_data::Cache;
use dsv_dit::PATCH;
use dsv_encoders::{Autoencoder, DctCodec, RecordedText, TextEncoder, VideoCodec, WordEmbedding};
use dsv_pipeline::Encoders;
use dsv_weights::{Hub, Place};

use crate::config::Config;
use crate::hub::with_hub;
use crate::{Error, Report};

/// Where the cache notes each text encoder's id and width, for hosts that lack the encoder.
const TEXT_RECORDS: &str = "text-encoders-v1";

pub(crate) fn autoencoder(name: &Path, hub: &Hub, device: &Device) -> Result<Autoencoder, Error> {
    Ok(match Place::of_file(name, hub)? {
        Some((folder, file)) => Autoencoder::open_file(&folder.file(&file)?, device)?,
        None => Autoencoder::open(&Place::open_with(name, hub)?, device)?,
    })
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

/// The frames of the latent of a clip of `data.size`.
pub(crate) fn latent_frames(config: &Config, report: &mut Report) -> Result<usize, Error> {
    let size = config.data.size.dims();
    let Some(name) = &config.codec.model else {
        return Ok(size[0]);
    };
    with_hub(report, |hub| {
        Ok(autoencoder(name, hub, &Device::flex())?.latent_shape(size)?[1])
    })
}

/// The tokens of a clip of `data.size` that has so many `latent_frames`.
pub(crate) fn tokens(config: &Config, latent_frames: usize) -> usize {
    let [_, height, width] = config.data.size.dims();
    latent_frames * (height * width / (config.codec.factor * PATCH).pow(2))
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

/// Finds and checks pretrained encoders. Their weights are loaded when they are first needed.
pub(crate) fn open(
    config: &Config,
    device: &Device,
    report: &mut Report,
) -> Result<Encoders, Error> {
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
        config.check_sizes(&*video)?;
        let mut encoders = Encoders::new(video, text, config.attention.group);
        encoders.cache = Some(Cache::new(&config.data.cache));
        Ok(encoders)
    })
}
