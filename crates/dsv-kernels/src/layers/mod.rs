//! The rest of a transformer's step: linear layers, norms, the activation and the optimisers.
//!
//! On a GPU each is one fused kernel in each direction, and on CUDA the products go to cuBLASLt.
//! The CPU fuses the norms, the residual and the activation. Widths that are no multiple of 4 get
//! the same in plain Burn operations.
//!
//! Activations are f32, or bf16 on CUDA, and a result has the type of its `x`. Parameters, their
//! gradients and every sum are f32. Like Burn's operations, these panic on shapes that do not fit.
//!
//! ```
//! use burn::tensor::{Device, Tensor};
//! use dsv_kernels::layers::{backward_from, gelu, linear};
//!
//! let device = Device::flex().autodiff();
//! let weight = Tensor::<2>::ones([8, 4], &device).require_grad();
//! let x = Tensor::<3>::ones([1, 5, 8], &device);
//! let y = gelu(linear(x, weight.clone(), Tensor::zeros([4], &device)));
//! let gradients = backward_from(y.clone(), y.inner().ones_like());
//! assert_eq!(weight.grad(&gradients).unwrap().dims(), [8, 4]);
//! ```

mod adamw;
pub(crate) mod muon;
mod node;
mod plain;
mod rotation;

use std::fmt;

use burn::backend::DispatchTensor;
use burn::tensor::{DType, Device, Gradients, Tensor};

pub use adamw::{AdamWState, AdamWStep, squared_norm};
pub use muon::{MuonStep, orthogonalise};
use node::apply;
pub(crate) use node::{Layer, Layers};
pub use rotation::Rotation;

use crate::problem::INDEX_LIMIT;
use crate::{cube_device, gpu};

/// Added to a variance before its root is taken.
pub(crate) const NORM_EPSILON: f32 = 1e-6;
/// GELU's tanh form is `x · sigmoid(x · (GELU_LINEAR + GELU_CUBIC · x²))`.
pub(crate) const GELU_LINEAR: f32 = 1.595_769;
pub(crate) const GELU_CUBIC: f32 = GELU_LINEAR * 0.044_715;
/// A norm holds a token in registers.
const NORM_WIDTH_LIMIT: usize = 8192;
/// The batch is one axis of the launch grid.
const BATCH_LIMIT: usize = u16::MAX as usize;

/// How a device computes these layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LayerPath {
    /// Fused loops, with Burn's matrix product and optimiser steps.
    Cpu,
    /// Fused kernels, with Burn's matrix product.
    Fused,
    /// Fused kernels, with cuBLASLt's matrix product.
    CublasLt,
}

impl LayerPath {
    /// The path of `device`.
    pub fn of(device: &Device) -> Self {
        cube_device(device).map_or(Self::Cpu, |cube| gpu::layers::path(&cube))
    }
}

impl fmt::Display for LayerPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cpu => "fused loops",
            Self::Fused => "fused kernels, without cuBLASLt",
            Self::CublasLt => "fused kernels and cuBLASLt",
        })
    }
}

/// Whether the kernels take `x`. They move 4 values at a time, in runs of `run`.
fn fused<const D: usize>(x: &Tensor<D>, run: usize) -> bool {
    let quads = x.shape().num_elements() as u64 / 4;
    (x.dtype() == DType::F32 || x.dtype() == DType::BF16 && on_gpu(x))
        && run.is_multiple_of(4)
        && (1..=INDEX_LIMIT / 2).contains(&quads)
        && x.dims()[0] <= BATCH_LIMIT
}

fn on_gpu<const D: usize>(x: &Tensor<D>) -> bool {
    LayerPath::of(&x.device()) != LayerPath::Cpu
}

fn parameter<const D: usize>(tensor: Tensor<D>) -> DispatchTensor {
    tensor.cast(DType::F32).into_dispatch()
}

#[track_caller]
fn assert_per_item(x: &Tensor<3>, values: &Tensor<3>) {
    let ([batch, _, width], found) = (x.dims(), values.dims());
    assert!(
        found == [batch, 1, width] || found == [1, 1, width],
        "{found:?} is not one row, or one for each batch item, of {:?}",
        x.dims()
    );
}

#[track_caller]
fn head_dim(x: &Tensor<3>, heads: usize) -> usize {
    let width = x.dims()[2];
    assert!(
        width.is_multiple_of(heads),
        "a width of {width} does not split into {heads} heads"
    );
    width / heads
}

/// `x · weight + bias`, from `[batch, tokens, inputs]`, `[inputs, outputs]` and `[outputs]`.
pub fn linear(x: Tensor<3>, weight: Tensor<2>, bias: Tensor<1>) -> Tensor<3> {
    let ([batch, tokens, inputs], [outputs]) = (x.dims(), bias.dims());
    assert_eq!(weight.dims(), [inputs, outputs], "the weight's shape");
    if !(on_gpu(&x) && fused(&x, outputs)) || (batch * tokens * outputs) as u64 / 4 > INDEX_LIMIT {
        return plain::linear(x, weight, bias);
    }
    let inputs = vec![x.into_dispatch(), parameter(weight), parameter(bias)];
    apply(Layer::Linear, inputs)
}

/// Gives each token of `[batch, tokens, width]` mean 0 and variance 1, then `· scale + shift`.
/// Those two are both `[batch, 1, width]` or both `[1, 1, width]`.
pub fn layer_norm(x: Tensor<3>, scale: Tensor<3>, shift: Tensor<3>) -> Tensor<3> {
    assert_per_item(&x, &scale);
    assert_eq!(shift.dims(), scale.dims(), "the shift's shape");
    let width = x.dims()[2];
    if !fused(&x, width) || width > NORM_WIDTH_LIMIT {
        return plain::layer_norm(x, scale, shift);
    }
    let inputs = vec![x.into_dispatch(), parameter(scale), parameter(shift)];
    apply(Layer::CentredNorm, inputs)
}

/// Queries or keys from their projection: divides each token of `[batch, tokens, width]` by its
/// root mean square, multiplies by `weight`, rotates, and gives `[batch, heads, tokens, head_dim]`.
pub fn head_norm(
    x: Tensor<3>,
    weight: Tensor<1>,
    heads: usize,
    rotation: Option<&Rotation>,
) -> Tensor<4> {
    let ([_, tokens, width], head_dim) = (x.dims(), head_dim(&x, heads));
    let weight = weight.unsqueeze();
    assert_per_item(&x, &weight);
    if let Some(rotation) = rotation {
        let expected = [1, tokens, 1, head_dim];
        assert_eq!(rotation.cos.dims(), expected, "the rotation's shape");
    }
    if !fused(&x, head_dim) || width > NORM_WIDTH_LIMIT {
        return plain::head_norm(x, weight, heads, rotation);
    }
    let mut inputs = vec![x.into_dispatch(), parameter(weight)];
    let tables = rotation.into_iter().flat_map(|it| [&it.cos, &it.sin]);
    inputs.extend(tables.cloned().map(parameter));
    apply(Layer::HeadNorm { heads }, inputs)
}

/// `[batch, tokens, width]` as `[batch, heads, tokens, head_dim]`.
pub fn split_heads(x: Tensor<3>, heads: usize) -> Tensor<4> {
    let ([batch, tokens, _], head_dim) = (x.dims(), head_dim(&x, heads));
    transpose(x.reshape([batch, tokens, heads, head_dim]))
}

/// Undoes [`split_heads`].
pub fn merge_heads(x: Tensor<4>) -> Tensor<3> {
    let [batch, heads, tokens, head_dim] = x.dims();
    transpose(x).reshape([batch, tokens, heads * head_dim])
}

fn transpose(x: Tensor<4>) -> Tensor<4> {
    if !(on_gpu(&x) && fused(&x, x.dims()[3])) {
        return x.swap_dims(1, 2);
    }
    apply(Layer::Transpose, vec![x.into_dispatch()])
}

/// `x + y · gate`, for `[batch, tokens, width]` and a gate of `[batch, 1, width]` or `[1, 1, width]`.
pub fn gated_add(x: Tensor<3>, y: Tensor<3>, gate: Tensor<3>) -> Tensor<3> {
    assert_per_item(&x, &gate);
    assert_eq!(y.dims(), x.dims(), "the shapes of the two terms");
    if !fused(&x, x.dims()[2]) {
        return plain::gated_add(x, y, gate);
    }
    let y = y.cast(x.dtype()).into_dispatch();
    apply(Layer::GatedAdd, vec![x.into_dispatch(), y, parameter(gate)])
}

/// GELU's tanh form.
pub fn gelu(x: Tensor<3>) -> Tensor<3> {
    if !fused(&x, x.dims()[2]) {
        return plain::gelu(x);
    }
    apply(Layer::Gelu, vec![x.into_dispatch()])
}

/// The backward pass from `output`, given its gradient. Burn itself starts only from ones, and
/// `(output * gradient).sum()` takes several passes over both.
pub fn backward_from<const D: usize>(output: Tensor<D>, gradient: Tensor<D>) -> Gradients {
    assert_eq!(gradient.dims(), output.dims(), "the gradient's shape");
    let gradient = gradient.inner().cast(output.dtype());
    if !(on_gpu(&output) && fused(&output, 4)) {
        return (output * gradient).sum().backward();
    }
    let inputs = vec![output.into_dispatch(), gradient.into_dispatch()];
    apply::<1>(Layer::Seed, inputs).backward()
}
