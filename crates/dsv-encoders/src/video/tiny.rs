//! The TAESD family: diffusers' `AutoencoderTiny`, and the pairs of files that its author publishes.

use std::fs;

use dsv_weights::{Place, Weights};
use serde::{Deserialize, Serialize};

use super::design::{Architecture, Design, Geometry, Halves, factor, scaling};
use super::layer::Layer;
use crate::Error;
use crate::nn::{Activation, Conv, Loader, identify, unsupported};

const RELU: Layer = Layer::Activation(Activation::Relu);

/// The defaults are diffusers', and those of every published pair.
#[derive(Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Config {
    latent_channels: usize,
    encoder_block_out_channels: Vec<usize>,
    decoder_block_out_channels: Vec<usize>,
    num_encoder_blocks: Vec<usize>,
    num_decoder_blocks: Vec<usize>,
    act_fn: String,
    upsample_fn: String,
    upsampling_scaling_factor: usize,
    scaling_factor: f32,
    shift_factor: Option<f32>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            latent_channels: 4,
            encoder_block_out_channels: vec![64; 4],
            decoder_block_out_channels: vec![64; 4],
            num_encoder_blocks: vec![1, 3, 3, 3],
            num_decoder_blocks: vec![3, 3, 3, 1],
            act_fn: "relu".into(),
            upsample_fn: "nearest".into(),
            upsampling_scaling_factor: 2,
            scaling_factor: 1.0,
            shift_factor: None,
        }
    }
}

impl Architecture for Config {
    const FAMILY: &'static str = "taesd";

    fn geometry(&self) -> Result<Geometry, String> {
        let levels = self.num_encoder_blocks.len();
        let factor = factor(levels)?;
        let widths = [
            &self.encoder_block_out_channels,
            &self.decoder_block_out_channels,
        ];
        let even = |widths: &&Vec<usize>| {
            widths.len() == levels && widths.iter().all(|&width| width == widths[0])
        };
        if self.num_decoder_blocks.len() != levels || !widths.iter().all(even) {
            return Err(format!(
                "its encoder and its decoder must each have {levels} levels of one width"
            ));
        }
        if (
            &*self.act_fn,
            &*self.upsample_fn,
            self.upsampling_scaling_factor,
        ) != ("relu", "nearest", 2)
        {
            return Err("only ReLU and nearest upsampling by 2 are supported".into());
        }
        let shift = [self.shift_factor.unwrap_or(0.0)];
        Ok(Geometry {
            factor,
            frame_factor: 1,
            width: widths[0][0].max(widths[1][0]),
            scaling: scaling(self.latent_channels, &shift, &[1.0], self.scaling_factor)?,
        })
    }

    fn build(&self, from: &Loader) -> Result<Halves, Error> {
        Ok(Halves {
            encoder: self.encoder(&from.at("encoder.layers"))?,
            decoder: self.decoder(&from.at("decoder.layers"), 0)?,
        })
    }
}

/// Tensors are named by their layer's place in the list, so `layers.len()` gives the next name.
impl Config {
    fn encoder(&self, from: &Loader) -> Result<Vec<Layer>, Error> {
        let width = self.encoder_block_out_channels[0];
        let mut layers = vec![Layer::conv(&from.at(0), 3, width, 3)?];
        for (level, &blocks) in self.num_encoder_blocks.iter().enumerate() {
            if level > 0 {
                let conv = Conv::unbiased(&from.at(layers.len()), &[width, width, 3, 3])?;
                layers.push(Layer::Conv(conv.strided(2, (1, 1))));
            }
            for _ in 0..blocks {
                layers.push(block(&from.at(layers.len()), width)?);
            }
        }
        layers.push(Layer::conv(
            &from.at(layers.len()),
            width,
            self.latent_channels,
            3,
        )?);
        Ok(layers)
    }

    /// `first` is the number of the first convolution. The author counts the clamp, diffusers does not.
    fn decoder(&self, from: &Loader, first: usize) -> Result<Vec<Layer>, Error> {
        let width = self.decoder_block_out_channels[0];
        let from = from.rounded();
        let next = |layers: &[Layer]| from.at(first + layers.len() - 1);
        let mut layers = vec![
            Layer::SoftClamp(3.0),
            Layer::conv(&from.at(first), self.latent_channels, width, 3)?,
            RELU,
        ];
        for (level, &blocks) in self.num_decoder_blocks.iter().enumerate() {
            if level > 0 {
                // The upsampling has a number of its own, and is a part of the convolution here.
                layers.push(Layer::List(Vec::new()));
                let conv = Conv::unbiased(&next(&layers), &[width, width, 3, 3])?;
                layers.push(Layer::Conv(conv.upsampled()));
            }
            for _ in 0..blocks {
                layers.push(block(&next(&layers), width)?);
            }
        }
        layers.push(Layer::conv(&next(&layers), width, 3, 3)?);
        Ok(layers)
    }
}

fn block(from: &Loader, width: usize) -> Result<Layer, Error> {
    let mut layers = Vec::new();
    if from.has("pool.0.weight") {
        let pointwise = |name, inputs, outputs| {
            Conv::unbiased(&from.at(name), &[outputs, inputs, 1, 1]).map(Layer::Conv)
        };
        let pool = vec![
            pointwise("pool.0", width, 4 * width)?,
            Layer::group_norm(&from.at("pool.1"), 4 * width, 4, 1e-5)?,
            RELU,
            pointwise("pool.3", 4 * width, width)?,
        ];
        layers.push(Layer::Sum(pool, vec![]));
    }
    let conv = |name| Layer::conv(&from.at(name), width, width, 3);
    let body = vec![
        conv("conv.0")?,
        RELU,
        conv("conv.2")?,
        RELU,
        conv("conv.4")?,
    ];
    layers.extend([Layer::Sum(body, vec![]), RELU]);
    Ok(Layer::List(layers))
}

/// A folder without a config that holds `NAME_encoder.safetensors` and `NAME_decoder.safetensors`.
pub(super) fn open_bare(place: &Place) -> Result<Option<Design>, Error> {
    let configured = ["config.json", "vae/config.json"]
        .iter()
        .any(|name| place.present(name).is_some());
    let Some(Ok(entries)) = place.folder().filter(|_| !configured).map(fs::read_dir) else {
        return Ok(None);
    };
    let files = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let mut names: Vec<_> = files
        .filter_map(|file| Some(file.strip_suffix("_encoder.safetensors")?.to_owned()))
        .collect();
    names.retain(|name| !name.starts_with('.'));
    names.sort();
    let name = match &names[..] {
        [] => return Ok(None),
        [name] => name,
        _ => {
            return Err(unsupported(
                place,
                format!(
                    "it holds several autoencoders ({}); give each a folder",
                    names.join(", ")
                ),
            ));
        }
    };
    let open = |half: &str| Weights::open(&place.file(&format!("{name}_{half}.safetensors"))?);
    let (encoder, decoder) = (open("encoder")?, open("decoder")?);
    let &[width, latent_channels, _, _] = decoder.shape("1.weight")? else {
        return Err(unsupported(
            place,
            "its decoder does not start with a convolution",
        ));
    };
    let config = Config {
        latent_channels,
        encoder_block_out_channels: vec![width; 4],
        decoder_block_out_channels: vec![width; 4],
        ..Config::default()
    };
    let geometry = config
        .geometry()
        .map_err(|problem| unsupported(place, problem))?;
    let values = [
        Loader::check(&encoder, |_| false, |from| config.encoder(from))?,
        Loader::check(&decoder, |_| false, |from| config.decoder(from, 1))?,
    ];
    Ok(Some(Design {
        id: identify(Config::FAMILY, &(&config, values)),
        geometry,
        build: Box::new(move |device| {
            Ok(Halves {
                encoder: config.encoder(&Loader::new(&encoder, device))?,
                decoder: config.decoder(&Loader::new(&decoder, device), 1)?,
            })
        }),
    }))
}
