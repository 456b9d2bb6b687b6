//! The layers and element-wise functions that the model is made of, in plain Burn operations.

use burn::module::{Initializer, Module, Param};
use burn::nn::{Linear, LinearConfig};
use burn::tensor::activation::sigmoid;
use burn::tensor::{Device, Tensor};

const EPSILON: f32 = 1e-6;

/// Like every constructor below the model, this gives shapes only; `weights.rs` fills them.
pub(crate) fn linear(inputs: usize, outputs: usize, device: &Device) -> Linear {
    LinearConfig::new(inputs, outputs)
        .with_initializer(Initializer::Zeros)
        .init(device)
}

pub(crate) fn parameter<const D: usize>(shape: [usize; D], device: &Device) -> Param<Tensor<D>> {
    Initializer::Zeros.init(shape, device)
}

/// Divides each token by its root mean square.
fn unit_rms(x: Tensor<3>) -> Tensor<3> {
    let mean_square = (x.clone() * x.clone()).mean_dim(2);
    x * (mean_square + EPSILON).sqrt().recip()
}

fn layer_norm(x: Tensor<3>) -> Tensor<3> {
    unit_rms(x.clone() - x.mean_dim(2))
}

/// Adaptive layer norm: `shift` and `scale` are `[batch, 1, width]`.
pub(crate) fn modulate(x: Tensor<3>, shift: Tensor<3>, scale: Tensor<3>) -> Tensor<3> {
    layer_norm(x) * (scale + 1.0) + shift
}

/// GELU's tanh form, by `(1 + tanh u) / 2 = sigmoid 2u`, which takes fewer passes over the tensor.
pub(crate) fn gelu(x: Tensor<3>) -> Tensor<3> {
    let slope = 2.0 * (2.0 / std::f32::consts::PI).sqrt();
    let twice_u = (x.clone() * x.clone() * (slope * 0.044715) + slope) * x.clone();
    sigmoid(twice_u) * x
}

#[derive(Module, Debug)]
pub(crate) struct RmsNorm {
    weight: Param<Tensor<1>>,
}

impl RmsNorm {
    pub fn new(width: usize, device: &Device) -> Self {
        Self {
            weight: parameter([width], device),
        }
    }

    pub fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        unit_rms(x) * self.weight.val().unsqueeze()
    }
}

#[derive(Module, Debug)]
pub(crate) struct LayerNorm {
    weight: Param<Tensor<1>>,
    bias: Param<Tensor<1>>,
}

impl LayerNorm {
    pub fn new(width: usize, device: &Device) -> Self {
        Self {
            weight: parameter([width], device),
            bias: parameter([width], device),
        }
    }

    pub fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        layer_norm(x) * self.weight.val().unsqueeze() + self.bias.val().unsqueeze()
    }
}

/// Two linear layers with an activation between them.
#[derive(Module, Debug)]
pub(crate) struct Mlp {
    linear_1: Linear,
    linear_2: Linear,
}

impl Mlp {
    pub fn new([inputs, hidden, outputs]: [usize; 3], device: &Device) -> Self {
        Self {
            linear_1: linear(inputs, hidden, device),
            linear_2: linear(hidden, outputs, device),
        }
    }

    pub fn forward(&self, x: Tensor<3>, activation: fn(Tensor<3>) -> Tensor<3>) -> Tensor<3> {
        self.linear_2.forward(activation(self.linear_1.forward(x)))
    }
}
