//! Recognises an autoencoder, and checks its files without loading them.

use std::path::Path;

use burn::tensor::Device;
use dsv_weights::{Place, Weights};
use serde::Serialize;
use serde_json::Value;

use super::layer::Layer;
use super::{kl, tiny, wan, wan_file};
use crate::Error;
use crate::nn::{Loader, identify, parse_config, unsupported};

const MAX_LEVELS: usize = 8;
const MAX_CHANNELS: usize = 4096;

/// Both work on pixels from 0 to 1 and on unscaled latents.
pub(super) struct Halves {
    pub encoder: Vec<Layer>,
    pub decoder: Vec<Layer>,
}

#[derive(Clone)]
pub(super) struct Geometry {
    pub factor: usize,
    pub frame_factor: usize,
    /// The most channels that a layer has at the picture's full size.
    pub width: usize,
    /// For each channel, what is subtracted from the encoder's output and what it is then multiplied by.
    pub scaling: Vec<(f32, f32)>,
}

/// The pixels across a latent cell, when each level but the last halves the picture.
pub(super) fn factor(levels: usize) -> Result<usize, String> {
    match levels {
        1..=MAX_LEVELS => Ok(1 << (levels - 1)),
        _ => Err(format!(
            "it has {levels} levels, and 1 to {MAX_LEVELS} are supported"
        )),
    }
}

/// `(latent - mean) * scale / deviation`. A list of one value serves every channel.
pub(super) fn scaling(
    channels: usize,
    means: &[f32],
    deviations: &[f32],
    scale: f32,
) -> Result<Vec<(f32, f32)>, String> {
    if !(1..=MAX_CHANNELS).contains(&channels) {
        return Err(format!(
            "it has {channels} latent channels, and 1 to {MAX_CHANNELS} are supported"
        ));
    }
    if [means, deviations]
        .iter()
        .any(|list| ![1, channels].contains(&list.len()))
    {
        return Err(format!(
            "its latents_mean and latents_std must have {channels} values each"
        ));
    }
    let scales = deviations.iter().map(|deviation| scale / deviation);
    if !scales.clone().all(f32::is_normal) {
        return Err("its scaling_factor and latents_std must not be zero".into());
    }
    Ok(means
        .iter()
        .copied()
        .cycle()
        .zip(scales.cycle())
        .take(channels)
        .collect())
}

/// A config, which serialises to all that the latents depend on beside the weights.
pub(super) trait Architecture: Serialize + Send + Sync + 'static {
    const FAMILY: &'static str;
    /// The sizes, or what about the config is not supported.
    fn geometry(&self) -> Result<Geometry, String>;
    fn build(&self, from: &Loader) -> Result<Halves, Error>;
}

type Build = Box<dyn Fn(&Device) -> Result<Halves, Error> + Send + Sync>;

pub(super) struct Design {
    pub id: String,
    pub geometry: Geometry,
    pub build: Build,
}

impl Design {
    pub fn open(place: &Place) -> Result<Self, Error> {
        if let Some(design) = tiny::open_bare(place)? {
            return Ok(design);
        }
        let place = &place.component("vae")?;
        let config: Value = place.json("config.json")?;
        match config["_class_name"]
            .as_str()
            .or(config["model_type"].as_str())
        {
            Some("AutoencoderTiny") => {
                Self::new::<tiny::Config>(place, parse_config(place, &config)?)
            }
            Some("AutoencoderKL") => Self::new::<kl::Config>(place, parse_config(place, &config)?),
            Some("AutoencoderKLWan") => {
                Self::new::<wan::Config>(place, parse_config(place, &config)?)
            }
            other => Err(unsupported(
                place,
                format!(
                    "it is {}, and an autoencoder must be AutoencoderTiny, AutoencoderKL or AutoencoderKLWan",
                    other.unwrap_or("of no stated type")
                ),
            )),
        }
    }

    pub fn open_file(path: &Path) -> Result<Self, Error> {
        let weights = Weights::open(path)?;
        let is_original = weights.contains("conv1.weight");
        let weights = weights.renamed(wan_file::diffusers_name)?;
        let refuse =
            |problem: &str| Error::Invalid(format!("cannot use {}: {problem}", path.display()));
        let config = wan_file::config(&weights)
            .and_then(|it| serde_json::from_value::<wan::Config>(it).ok());
        let Some(config) = config.filter(|_| is_original) else {
            return Err(refuse(
                "a single file must be Wan 2.1's autoencoder, as ComfyUI keeps it; for any other, \
                 name its folder",
            ));
        };
        let geometry = config.geometry().map_err(|problem| refuse(&problem))?;
        Self::checked(config, geometry, weights)
    }

    fn new<A: Architecture>(place: &Place, config: A) -> Result<Self, Error> {
        let geometry = config
            .geometry()
            .map_err(|problem| unsupported(place, problem))?;
        Self::checked(config, geometry, place.weights()?)
    }

    fn checked<A: Architecture>(
        config: A,
        geometry: Geometry,
        weights: Weights,
    ) -> Result<Self, Error> {
        let values = Loader::check(&weights, |_| false, |from| config.build(from))?;
        Ok(Self {
            id: identify(A::FAMILY, &(&config, values)),
            geometry,
            build: Box::new(move |device| config.build(&Loader::new(&weights, device))),
        })
    }
}
