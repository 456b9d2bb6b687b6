//! The layers that the model is made of. They compute in the type of their input.

use burn::module::{Initializer, Module, Param};
use burn::tensor::{Device, Tensor};
use dsv_kernels::layers::{self, Rotation};

/// Like every constructor below the model, this gives shapes only; `weights` fills them.
pub(crate) fn parameter<const D: usize>(shape: [usize; D], device: &Device) -> Param<Tensor<D>> {
    Initializer::Zeros.init(shape, device)
}

/// Adaptive layer norm: `shift` and `scale` are `[batch, 1, width]`.
pub(crate) fn modulate(x: Tensor<3>, shift: Tensor<3>, scale: Tensor<3>) -> Tensor<3> {
    layers::layer_norm(x, scale + 1.0, shift)
}

#[derive(Module, Debug)]
pub(crate) struct Linear {
    /// `[inputs, outputs]`
    weight: Param<Tensor<2>>,
    bias: Param<Tensor<1>>,
}

impl Linear {
    pub fn new(inputs: usize, outputs: usize, device: &Device) -> Self {
        Self {
            weight: parameter([inputs, outputs], device),
            bias: parameter([outputs], device),
        }
    }

    pub fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        layers::linear(x, self.weight.val(), self.bias.val())
    }
}

/// The norm of queries or keys. It spans all heads, as in Wan.
#[derive(Module, Debug)]
pub(crate) struct HeadNorm {
    weight: Param<Tensor<1>>,
    heads: usize,
}

impl HeadNorm {
    pub fn new(width: usize, heads: usize, device: &Device) -> Self {
        Self {
            weight: parameter([width], device),
            heads,
        }
    }

    /// From `[batch, tokens, width]` to `[batch, heads, tokens, head_dim]`.
    pub fn forward(&self, x: Tensor<3>, rotation: Option<&Rotation>) -> Tensor<4> {
        layers::head_norm(x, self.weight.val(), self.heads, rotation)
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
        layers::layer_norm(
            x,
            self.weight.val().unsqueeze(),
            self.bias.val().unsqueeze(),
        )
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
            linear_1: Linear::new(inputs, hidden, device),
            linear_2: Linear::new(hidden, outputs, device),
        }
    }

    pub fn forward(&self, x: Tensor<3>, activation: fn(Tensor<3>) -> Tensor<3>) -> Tensor<3> {
        self.linear_2.forward(activation(self.linear_1.forward(x)))
    }
}
