//! The layers that the model is made of. They compute in the type of their input.

use burn::module::{Initializer, Module, Param};
use burn::tensor::{Device, Tensor};
use dsv_layers::{Projected, Rotation, gelu};

/// Like every constructor below the model, this gives shapes only; `weights` fills them.
pub(crate) fn parameter<const D: usize>(shape: [usize; D], device: &Device) -> Param<Tensor<D>> {
    Initializer::Zeros.init(shape, device)
}

/// A linear layer's weight and bias.
type Parts = (Tensor<2>, Tensor<1>);

#[derive(Module, Debug)]
pub(crate) struct Linear {
    /// `[inputs, outputs]`
    weight: Param<Tensor<2>>,
    bias: Param<Tensor<1>>,
    fp8: bool,
}

impl Linear {
    pub fn new(inputs: usize, outputs: usize, device: &Device) -> Self {
        Self {
            weight: parameter([inputs, outputs], device),
            bias: parameter([outputs], device),
            fp8: false,
        }
    }

    pub fn with_fp8(self, fp8: bool) -> Self {
        Self { fp8, ..self }
    }

    /// The weight with any adapter added, and the bias.
    fn merged(&self) -> Parts {
        (self.weight.val(), self.bias.val())
    }

    /// If it has an adapter: the layer without that, the two factors, and their scale.
    fn adapted(&self) -> Option<(Parts, [Tensor<2>; 2], f64)> {
        let adapter = self.weight.adapter()?;
        let layer = (self.weight.base(), self.bias.val());
        Some((layer, [adapter.a.val(), adapter.b.val()], adapter.scale))
    }

    pub fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        let [y] = project(x, [self]);
        y.finish()
    }
}

/// Several layers of one shape on one input.
pub(crate) fn project<const N: usize>(x: Tensor<3>, layers: [&Linear; N]) -> [Projected; N] {
    let merged = || layers.map(Linear::merged);
    if layers[0].fp8 {
        return dsv_layers::project_fp8(x, merged());
    } else if layers.iter().any(|it| it.weight.adapter().is_none()) {
        return dsv_layers::project(x, merged());
    }
    layers.map(|it| {
        let (layer, factors, scale) = it.adapted().expect("all have one");
        dsv_layers::project_adapted(x.clone(), layer, factors, scale)
    })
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
    pub fn forward(&self, y: Projected, rotation: Option<&Rotation>) -> Tensor<4> {
        dsv_layers::head_norm(y, self.weight.val(), self.heads, rotation)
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

    /// `x` for the residual, and its norm.
    pub fn forward(&self, x: Tensor<3>) -> [Tensor<3>; 2] {
        dsv_layers::pre_norm(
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

    pub fn with_fp8(self, fp8: bool) -> Self {
        Self {
            linear_1: self.linear_1.with_fp8(fp8),
            linear_2: self.linear_2.with_fp8(fp8),
        }
    }

    /// With GELU as the activation. Unless the result `is_read`, only its graph counts.
    pub fn forward_gelu(&self, x: Tensor<3>, is_read: bool) -> Projected {
        if self.linear_1.fp8 {
            let layers = [&self.linear_1, &self.linear_2].map(Linear::merged);
            return dsv_layers::feed_forward_fp8(x, layers);
        }
        let Some((layer, factors, scale)) = self.linear_2.adapted().filter(|_| !is_read) else {
            return self.forward(x, gelu);
        };
        let [hidden] = project(x, [&self.linear_1]);
        dsv_layers::trace_adapted(gelu(hidden), layer, factors, scale)
    }

    pub fn forward(&self, x: Tensor<3>, activation: fn(Projected) -> Tensor<3>) -> Projected {
        let [hidden] = project(x, [&self.linear_1]);
        let [y] = project(activation(hidden), [&self.linear_2]);
        y
    }
}
