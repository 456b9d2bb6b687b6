//! Wan 2.1's causal video autoencoder, diffusers' `AutoencoderKLWan`.

use serde::{Deserialize, Serialize};

use super::causal::Temporal;
use super::design::{Architecture, Geometry, Halves, factor, scaling};
use super::layer::{FROM_SIGNED, Layer, TO_SIGNED};
use crate::Error;
use crate::nn::{Conv, Loader};

#[derive(Serialize, Deserialize)]
pub(super) struct Config {
    base_dim: usize,
    decoder_base_dim: Option<usize>,
    z_dim: usize,
    dim_mult: Vec<usize>,
    num_res_blocks: usize,
    #[serde(rename = "temperal_downsample")]
    halves_time: Vec<bool>,
    latents_mean: Vec<f32>,
    latents_std: Vec<f32>,
    #[serde(default)]
    attn_scales: Vec<f32>,
    #[serde(default)]
    is_residual: bool,
    patch_size: Option<usize>,
}

impl Architecture for Config {
    const FAMILY: &'static str = "wan";

    fn geometry(&self) -> Result<Geometry, String> {
        if self.is_residual
            || self.patch_size.is_some_and(|size| size != 1)
            || !self.attn_scales.is_empty()
        {
            return Err("only Wan 2.1's design is supported, without is_residual, patch_size or attn_scales".into());
        }
        let factor = factor(self.dim_mult.len())?;
        if self.halves_time.len() + 1 != self.dim_mult.len() {
            return Err(
                "its temperal_downsample must have one value fewer than its dim_mult".into(),
            );
        }
        Ok(Geometry {
            factor,
            frame_factor: 1 << self.halves_time.iter().filter(|&&halves| halves).count(),
            width: self
                .dim_mult
                .iter()
                .take(2)
                .fold(1, |widest, times| widest.max(times * self.base_dim)),
            scaling: scaling(self.z_dim, &self.latents_mean, &self.latents_std, 1.0)?,
        })
    }

    fn build(&self, from: &Loader) -> Result<Halves, Error> {
        let mut encoder = self.encoder(&from.at("encoder"))?;
        encoder.extend([
            pointwise(&from.at("quant_conv"), 2 * self.z_dim, 2 * self.z_dim)?,
            Layer::Mean,
        ]);
        let from = from.rounded();
        let mut decoder = self.decoder(&from.at("decoder"))?;
        decoder.insert(
            0,
            pointwise(&from.at("post_quant_conv"), self.z_dim, self.z_dim)?,
        );
        Ok(Halves { encoder, decoder })
    }
}

impl Config {
    fn encoder(&self, from: &Loader) -> Result<Vec<Layer>, Error> {
        let mut width = self.base_dim;
        let mut blocks = Vec::new();
        let next = |blocks: &[Layer]| from.at("down_blocks").at(blocks.len());
        for (level, times) in self.dim_mult.iter().enumerate() {
            for _ in 0..self.num_res_blocks {
                blocks.push(resnet(&next(&blocks), width, times * self.base_dim)?);
                width = times * self.base_dim;
            }
            if let Some(&halves_time) = self.halves_time.get(level) {
                let from = next(&blocks);
                let mut layers = vec![Layer::downsample(&from.at("resample.1"), width)?];
                if halves_time {
                    let conv = Conv::new(&from.at("time_conv"), &[width, width, 3, 1, 1])?;
                    layers.push(Layer::Temporal(Temporal::Halve(conv.frame_strided(2))));
                }
                blocks.push(Layer::List(layers));
            }
        }
        Ok(vec![
            TO_SIGNED,
            causal(&from.at("conv_in"), 3, self.base_dim)?,
            Layer::List(blocks),
            middle(&from.at("mid_block"), width)?,
            head(from, width, 2 * self.z_dim)?,
        ])
    }

    fn decoder(&self, from: &Loader) -> Result<Vec<Layer>, Error> {
        let base = self.decoder_base_dim.unwrap_or(self.base_dim);
        let mut width = base * self.dim_mult[self.dim_mult.len() - 1];
        let mut layers = vec![
            causal(&from.at("conv_in"), self.z_dim, width)?,
            middle(&from.at("mid_block"), width)?,
        ];
        for (level, times) in self.dim_mult.iter().rev().enumerate() {
            let from = from.at("up_blocks").at(level);
            for at in 0..=self.num_res_blocks {
                layers.push(resnet(&from.at("resnets").at(at), width, times * base)?);
                width = times * base;
            }
            if let Some(&doubles_time) = self.halves_time.iter().rev().nth(level) {
                let from = from.at("upsamplers.0");
                if doubles_time {
                    let conv = Conv::new(&from.at("time_conv"), &[2 * width, width, 3, 1, 1])?;
                    layers.push(Layer::Temporal(Temporal::Double(conv)));
                }
                layers.push(Layer::upsample(&from.at("resample.1"), width, width / 2)?);
                width /= 2;
            }
        }
        layers.extend([head(from, width, 3)?, Layer::Clamp(1.0), FROM_SIGNED]);
        Ok(layers)
    }
}

fn causal(from: &Loader, inputs: usize, outputs: usize) -> Result<Layer, Error> {
    Ok(Layer::Temporal(Temporal::Causal(Conv::new(
        from,
        &[outputs, inputs, 3, 3, 3],
    )?)))
}

fn pointwise(from: &Loader, inputs: usize, outputs: usize) -> Result<Layer, Error> {
    Conv::new(from, &[outputs, inputs, 1, 1, 1]).map(Layer::Conv)
}

fn norm(from: &Loader, stored: &[usize], silu: bool) -> Result<Layer, Error> {
    let weight = from.tensor("gamma", stored, [1, stored[0], 1, 1])?;
    Ok(Layer::PixelNorm { weight, silu })
}

fn resnet(from: &Loader, inputs: usize, outputs: usize) -> Result<Layer, Error> {
    let body = vec![
        norm(&from.at("norm1"), &[inputs, 1, 1, 1], true)?,
        causal(&from.at("conv1"), inputs, outputs)?,
        norm(&from.at("norm2"), &[outputs, 1, 1, 1], true)?,
        causal(&from.at("conv2"), outputs, outputs)?,
    ];
    let shortcut =
        (inputs != outputs).then(|| pointwise(&from.at("conv_shortcut"), inputs, outputs));
    Ok(Layer::Sum(
        body,
        shortcut.into_iter().collect::<Result<_, _>>()?,
    ))
}

fn middle(from: &Loader, width: usize) -> Result<Layer, Error> {
    let attention = from.at("attentions.0");
    let attention = vec![
        norm(&attention.at("norm"), &[width, 1, 1], false)?,
        Layer::conv(&attention.at("to_qkv"), width, 3 * width, 1)?,
        Layer::Attention,
        Layer::conv(&attention.at("proj"), width, width, 1)?,
    ];
    Ok(Layer::List(vec![
        resnet(&from.at("resnets.0"), width, width)?,
        Layer::Sum(attention, vec![]),
        resnet(&from.at("resnets.1"), width, width)?,
    ]))
}

fn head(from: &Loader, inputs: usize, outputs: usize) -> Result<Layer, Error> {
    Ok(Layer::List(vec![
        norm(&from.at("norm_out"), &[inputs, 1, 1, 1], true)?,
        causal(&from.at("conv_out"), inputs, outputs)?,
    ]))
}
