//! The layers that the autoencoders are lists of. All take `[frames, channels, height, width]`.
//! A convolution's result has the type that it computes in.

use burn::tensor::{DType, Tensor};

use super::causal::{History, Temporal};
use crate::Error;
use crate::nn::{Activation, Conv, Loader, attend, join_frames, on_gpu};

pub(super) enum Layer {
    Conv(Conv),
    Temporal(Temporal),
    Activation(Activation),
    /// `x * scale + shift`.
    Affine {
        scale: f32,
        shift: f32,
    },
    /// `limit * tanh(x / limit)`.
    SoftClamp(f32),
    Clamp(f32),
    GroupNorm {
        groups: usize,
        epsilon: f32,
        weight: Tensor<4>,
        bias: Tensor<4>,
    },
    /// Gives each pixel's channels a root mean square of one, times a weight, and applies any SiLU.
    PixelNorm {
        weight: Tensor<4>,
        silu: bool,
    },
    /// Keeps the first half of the channels: a distribution's mean, without its variance.
    Mean,
    /// One head over the pixels of each frame, on queries, keys and values stacked as channels.
    Attention,
    /// The channels of several layers' outputs, side by side.
    Stack(Vec<Layer>),
    /// One layer after another.
    List(Vec<Layer>),
    /// The sum of two paths. An empty one passes its input on.
    Sum(Vec<Layer>, Vec<Layer>),
}

/// From pixels in 0 to 1 to pixels in -1 to 1, and back.
pub(super) const TO_SIGNED: Layer = Layer::Affine {
    scale: 2.0,
    shift: -1.0,
};
pub(super) const FROM_SIGNED: Layer = Layer::Affine {
    scale: 0.5,
    shift: 0.5,
};

pub(super) fn run(layers: &[Layer], x: Tensor<4>, history: &mut History) -> Tensor<4> {
    layers.iter().fold(x, |x, layer| layer.forward(x, history))
}

impl Layer {
    /// A convolution with a bias that keeps the picture's size.
    pub fn conv(from: &Loader, inputs: usize, outputs: usize, side: usize) -> Result<Self, Error> {
        Conv::new(from, &[outputs, inputs, side, side]).map(Self::Conv)
    }

    /// Doubles the picture, and convolves it.
    pub fn upsample(from: &Loader, inputs: usize, outputs: usize) -> Result<Self, Error> {
        Conv::new(from, &[outputs, inputs, 3, 3]).map(|conv| Self::Conv(conv.upsampled()))
    }

    /// Halves the picture, with zeros below it and to its right.
    pub fn downsample(from: &Loader, channels: usize) -> Result<Self, Error> {
        Ok(Self::Conv(
            Conv::new(from, &[channels, channels, 3, 3])?.strided(2, (0, 1)),
        ))
    }

    pub fn group_norm(
        from: &Loader,
        channels: usize,
        groups: usize,
        epsilon: f32,
    ) -> Result<Self, Error> {
        if channels == 0 || !channels.is_multiple_of(groups) {
            return Err(Error::Invalid(format!(
                "the autoencoder's {channels} channels cannot be split into {groups} groups"
            )));
        }
        let vector = |name| from.tensor(name, &[channels], [1, channels, 1, 1]);
        Ok(Self::GroupNorm {
            groups,
            epsilon,
            weight: vector("weight")?,
            bias: vector("bias")?,
        })
    }

    fn forward(&self, x: Tensor<4>, history: &mut History) -> Tensor<4> {
        let [frames, channels, height, width] = x.dims();
        let dtype = x.dtype();
        match self {
            Self::Conv(conv) => conv.forward(x),
            Self::Temporal(layer) => layer.forward(x, history),
            Self::Activation(activation) => activation.apply(x),
            Self::Affine { scale, shift } => x.cast(DType::F32) * *scale + *shift,
            Self::SoftClamp(limit) => (x / *limit).tanh() * *limit,
            Self::Clamp(limit) => x.clamp(-limit, *limit),
            Self::GroupNorm {
                groups,
                epsilon,
                weight,
                bias,
            } => {
                // Two short sums round less than one long one, and give a GPU more to do at once.
                let mean = |x: Tensor<3>| x.mean_dim(2).mean_dim(1);
                let x = x.cast(DType::F32).reshape([
                    frames * groups,
                    channels / groups * height,
                    width,
                ]);
                let x = x.clone() - mean(x);
                let deviation = (mean(x.clone() * x.clone()) + *epsilon).sqrt();
                let x = (x / deviation).reshape([frames, channels, height, width]);
                (x * weight.clone() + bias.clone()).cast(dtype)
            }
            #[cfg(feature = "kernels")]
            Self::PixelNorm { weight, silu } if on_gpu(&x.device()) => {
                crate::nn::pixel_norm(x, weight.clone(), *silu)
            }
            Self::PixelNorm { weight, silu } => {
                let length = (x.clone() * x.clone()).sum_dim(1).sqrt().clamp_min(1e-12);
                let x = x / (length / (channels as f32).sqrt()) * weight.clone();
                if *silu { Activation::Silu.apply(x) } else { x }
            }
            Self::Mean => x.narrow(1, 0, channels / 2),
            Self::Attention if frames > 1 && on_gpu(&x.device()) => {
                let each = x.split(1, 0).into_iter();
                join_frames(each.map(|frame| self.forward(frame, history)).collect())
            }
            Self::Attention => {
                let dim = channels / 3;
                let tokens = x
                    .cast(DType::F32)
                    .reshape([frames, channels, height * width]);
                let [q, k, v] =
                    [0, 1, 2].map(|at| tokens.clone().narrow(1, at * dim, dim).transpose());
                attend([q / (dim as f32).sqrt(), k, v], None)
                    .transpose()
                    .reshape([frames, dim, height, width])
            }
            Self::Stack(layers) => Tensor::cat(
                layers
                    .iter()
                    .map(|layer| layer.forward(x.clone(), history))
                    .collect(),
                1,
            ),
            Self::List(layers) => run(layers, x, history),
            Self::Sum(first, second) => run(first, x.clone(), history) + run(second, x, history),
        }
    }
}
