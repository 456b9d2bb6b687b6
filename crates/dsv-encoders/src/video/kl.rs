//! Stable Diffusion's autoencoder, diffusers' `AutoencoderKL`. It takes each frame on its own.

use serde::{Deserialize, Serialize};

use super::design::{Architecture, Geometry, Halves, factor, scaling};
use super::layer::{FROM_SIGNED, Layer, TO_SIGNED};
use crate::Error;
use crate::nn::{Activation, Conv, Loader};

/// The defaults are diffusers'.
#[derive(Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Config {
    block_out_channels: Vec<usize>,
    layers_per_block: usize,
    latent_channels: usize,
    norm_num_groups: usize,
    act_fn: Activation,
    mid_block_add_attention: bool,
    use_quant_conv: bool,
    use_post_quant_conv: bool,
    scaling_factor: f32,
    shift_factor: Option<f32>,
    latents_mean: Option<Vec<f32>>,
    latents_std: Option<Vec<f32>>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            block_out_channels: vec![64],
            layers_per_block: 1,
            latent_channels: 4,
            norm_num_groups: 32,
            act_fn: Activation::Silu,
            mid_block_add_attention: true,
            use_quant_conv: true,
            use_post_quant_conv: true,
            scaling_factor: 0.18215,
            shift_factor: None,
            latents_mean: None,
            latents_std: None,
        }
    }
}

impl Architecture for Config {
    const FAMILY: &'static str = "kl";

    fn geometry(&self) -> Result<Geometry, String> {
        let shift = [self.shift_factor.unwrap_or(0.0)];
        let means = self.latents_mean.as_deref().unwrap_or(&shift);
        let deviations = self.latents_std.as_deref().unwrap_or(&[1.0]);
        Ok(Geometry {
            factor: factor(self.block_out_channels.len())?,
            frame_factor: 1,
            width: self
                .block_out_channels
                .iter()
                .take(2)
                .copied()
                .fold(1, usize::max),
            scaling: scaling(self.latent_channels, means, deviations, self.scaling_factor)?,
        })
    }

    fn build(&self, from: &Loader) -> Result<Halves, Error> {
        let latent = self.latent_channels;
        let mut encoder = self.encoder(&from.at("encoder"))?;
        if self.use_quant_conv {
            encoder.push(Layer::conv(
                &from.at("quant_conv"),
                2 * latent,
                2 * latent,
                1,
            )?);
        }
        encoder.push(Layer::Mean);
        let from = from.rounded();
        let mut decoder = self.decoder(&from.at("decoder"))?;
        if self.use_post_quant_conv {
            decoder.insert(
                0,
                Layer::conv(&from.at("post_quant_conv"), latent, latent, 1)?,
            );
        }
        Ok(Halves { encoder, decoder })
    }
}

impl Config {
    fn encoder(&self, from: &Loader) -> Result<Vec<Layer>, Error> {
        let mut width = self.block_out_channels[0];
        let mut layers = vec![TO_SIGNED, Layer::conv(&from.at("conv_in"), 3, width, 3)?];
        for (level, &outputs) in self.block_out_channels.iter().enumerate() {
            let from = from.at("down_blocks").at(level);
            for at in 0..self.layers_per_block {
                layers.push(self.resnet(&from.at("resnets").at(at), width, outputs)?);
                width = outputs;
            }
            if level + 1 < self.block_out_channels.len() {
                layers.push(Layer::downsample(&from.at("downsamplers.0.conv"), width)?);
            }
        }
        layers.push(self.middle(&from.at("mid_block"), width)?);
        layers.push(self.head(from, width, 2 * self.latent_channels)?);
        Ok(layers)
    }

    fn decoder(&self, from: &Loader) -> Result<Vec<Layer>, Error> {
        let levels = self.block_out_channels.len();
        let mut width = self.block_out_channels[levels - 1];
        let mut layers = vec![
            Layer::conv(&from.at("conv_in"), self.latent_channels, width, 3)?,
            self.middle(&from.at("mid_block"), width)?,
        ];
        for (level, &outputs) in self.block_out_channels.iter().rev().enumerate() {
            let from = from.at("up_blocks").at(level);
            for at in 0..=self.layers_per_block {
                layers.push(self.resnet(&from.at("resnets").at(at), width, outputs)?);
                width = outputs;
            }
            if level + 1 < levels {
                layers.push(Layer::upsample(
                    &from.at("upsamplers.0.conv"),
                    width,
                    width,
                )?);
            }
        }
        layers.extend([self.head(from, width, 3)?, FROM_SIGNED]);
        Ok(layers)
    }

    fn norm(&self, from: &Loader, width: usize) -> Result<Layer, Error> {
        Layer::group_norm(from, width, self.norm_num_groups, 1e-6)
    }

    fn resnet(&self, from: &Loader, inputs: usize, outputs: usize) -> Result<Layer, Error> {
        let body = vec![
            self.norm(&from.at("norm1"), inputs)?,
            Layer::Activation(self.act_fn),
            Layer::conv(&from.at("conv1"), inputs, outputs, 3)?,
            self.norm(&from.at("norm2"), outputs)?,
            Layer::Activation(self.act_fn),
            Layer::conv(&from.at("conv2"), outputs, outputs, 3)?,
        ];
        let shortcut =
            (inputs != outputs).then(|| Layer::conv(&from.at("conv_shortcut"), inputs, outputs, 1));
        Ok(Layer::Sum(
            body,
            shortcut.into_iter().collect::<Result<_, _>>()?,
        ))
    }

    fn middle(&self, from: &Loader, width: usize) -> Result<Layer, Error> {
        let mut layers = vec![self.resnet(&from.at("resnets.0"), width, width)?];
        if self.mid_block_add_attention {
            let from = from.at("attentions.0");
            // Stable Diffusion 1 and 2 were saved under the first set of names.
            let [q, k, v, out] = if from.has("query.weight") {
                ["query", "key", "value", "proj_attn"]
            } else {
                ["to_q", "to_k", "to_v", "to_out.0"]
            };
            let linear = |name| Conv::new(&from.at(name), &[width, width]).map(Layer::Conv);
            let body = vec![
                self.norm(&from.at("group_norm"), width)?,
                Layer::Stack(vec![linear(q)?, linear(k)?, linear(v)?]),
                Layer::Attention,
                linear(out)?,
            ];
            layers.push(Layer::Sum(body, vec![]));
        }
        layers.push(self.resnet(&from.at("resnets.1"), width, width)?);
        Ok(Layer::List(layers))
    }

    fn head(&self, from: &Loader, inputs: usize, outputs: usize) -> Result<Layer, Error> {
        Ok(Layer::List(vec![
            self.norm(&from.at("conv_norm_out"), inputs)?,
            Layer::Activation(Activation::Silu),
            Layer::conv(&from.at("conv_out"), inputs, outputs, 3)?,
        ]))
    }
}
