//! Transfers, and the layers that work on tokens.

use burn::backend::DispatchDevice;
use burn::tensor::activation::{gelu, gelu_approximate, relu, sigmoid, silu, softmax};
use burn::tensor::module::layer_norm;
use burn::tensor::{DType, Device, Tensor, TensorData};
use serde::{Deserialize, Serialize};

use super::Loader;
use crate::Error;

pub(crate) fn on_gpu(device: &Device) -> bool {
    matches!(device.as_dispatch(), DispatchDevice::Cube(_))
}

/// bf16 where this crate's kernels have tensor cores, and otherwise f32.
pub(crate) fn rounded_dtype(device: &Device) -> DType {
    match device {
        #[cfg(feature = "kernels")]
        _ if on_gpu(device) => dsv_kernels::KernelPath::fastest(device).dtype(),
        _ => DType::F32,
    }
}

/// How many values an intermediate tensor should hold at most: 64 MiB of them on the CPU, and on a
/// GPU 512 MiB or half of its largest buffer.
pub(crate) fn working_values(device: &Device) -> usize {
    match device.as_dispatch() {
        DispatchDevice::Cube(gpu) => {
            (gpu.client().properties().memory.max_page_size / 8).min(1 << 27) as usize
        }
        _ => 1 << 24,
    }
}

pub(crate) fn require_length(length: usize, shape: &[usize]) -> Result<(), Error> {
    match shape
        .iter()
        .try_fold(1, |count: usize, &size| count.checked_mul(size))
    {
        Some(count) if count == length => Ok(()),
        _ => Err(Error::Invalid(format!(
            "got {length} values for the shape {shape:?}"
        ))),
    }
}

pub(crate) fn upload<const D: usize>(
    values: Vec<f32>,
    shape: [usize; D],
    device: &Device,
) -> Tensor<D> {
    // CUDA pads the rows of a tensor with several axes, and the kernels would have to copy it.
    let count = values.len();
    Tensor::<1>::from_data(TensorData::new(values, [count]), (device, DType::F32)).reshape(shape)
}

pub(crate) fn download<const D: usize>(tensor: Tensor<D>) -> Result<Vec<f32>, Error> {
    let values: Vec<f32> = tensor
        .flatten::<1>(0, D - 1)
        .cast(DType::F32)
        .try_into_vec_as()
        .map_err(|error| Error::Device(format!("the device failed: {error}")))?;
    // Without an early exit the loop is vectorised.
    if !values.iter().fold(true, |all, it| all & it.is_finite()) {
        let problem =
            "the model gave values that are not finite; its weights or its input are damaged";
        return Err(Error::Invalid(problem.into()));
    }
    Ok(values)
}

/// Under transformers' names.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Activation {
    Relu,
    #[serde(alias = "swish")]
    Silu,
    Gelu,
    #[serde(alias = "gelu_pytorch_tanh")]
    GeluNew,
    QuickGelu,
}

impl Activation {
    pub fn apply<const D: usize>(self, x: Tensor<D>) -> Tensor<D> {
        match self {
            Self::Relu => relu(x),
            Self::Silu => silu(x),
            Self::Gelu => gelu(x),
            Self::GeluNew => gelu_approximate(x),
            Self::QuickGelu => sigmoid(x.clone() * 1.702) * x,
        }
    }
}

/// `a · b`. On CUDA a single `b` goes to cuBLASLt, which is faster than Burn and does not round to TF32.
fn product(a: Tensor<3>, b: Tensor<3>) -> Tensor<3> {
    #[cfg(feature = "kernels")]
    if let ([1, _, columns], true) = (b.dims(), on_gpu(&b.device())) {
        let zeros = upload(vec![0.0; columns], [columns], &b.device());
        let [y] = dsv_layers::project(a, [(b.squeeze_dim(0), zeros)]);
        return y.finish();
    }
    a.matmul(b)
}

pub(crate) struct Linear {
    /// `[1, inputs, outputs]`.
    weight: Tensor<3>,
    bias: Option<Tensor<3>>,
}

impl Linear {
    pub fn unbiased(from: &Loader, inputs: usize, outputs: usize) -> Result<Self, Error> {
        let stored = from.tensor("weight", &[outputs, inputs], [1, outputs, inputs])?;
        let mut weight = stored.transpose();
        if from.gpu().is_some() {
            // Copies it into that order once, rather than in every product.
            weight = weight.flatten::<1>(0, 2).reshape([1, inputs, outputs]);
        }
        Ok(Self { weight, bias: None })
    }

    pub fn new(from: &Loader, inputs: usize, outputs: usize) -> Result<Self, Error> {
        let layer = Self::unbiased(from, inputs, outputs)?;
        Ok(Self {
            bias: Some(from.tensor("bias", &[outputs], [1, 1, outputs])?),
            ..layer
        })
    }

    /// Takes `[batch, tokens, inputs]`.
    pub fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        let y = product(x, self.weight.clone());
        match &self.bias {
            Some(bias) => y + bias.clone(),
            None => y,
        }
    }
}

pub(crate) struct LayerNorm {
    weight: Tensor<1>,
    bias: Tensor<1>,
    epsilon: f64,
}

impl LayerNorm {
    pub fn new(from: &Loader, width: usize, epsilon: f64) -> Result<Self, Error> {
        Ok(Self {
            weight: from.tensor("weight", &[width], [width])?,
            bias: from.tensor("bias", &[width], [width])?,
            epsilon,
        })
    }

    pub fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        layer_norm(
            x,
            self.weight.clone(),
            Some(self.bias.clone()),
            self.epsilon,
        )
    }
}

/// `softmax(q kᵀ + bias) v` on `[batch, tokens, dim]`, for as many queries at a time as the working
/// memory allows. `bias` is `[batch or 1, tokens, tokens]`.
pub(crate) fn attend([q, k, v]: [Tensor<3>; 3], bias: Option<&Tensor<3>>) -> Tensor<3> {
    let [batch, tokens, _] = q.dims();
    let step = (working_values(&q.device()) / (batch * tokens)).max(1);
    let runs = (0..tokens).step_by(step).map(|first| {
        let queries = |x: &Tensor<3>| x.clone().narrow(1, first, step.min(tokens - first));
        let mut scores = product(queries(&q), k.clone().transpose());
        if let Some(bias) = bias {
            scores = scores + queries(bias);
        }
        product(softmax(scores, 2), v.clone())
    });
    join(runs.collect(), 1)
}

/// [`attend`] on `[batch, tokens, heads x dim]`.
pub(crate) fn attend_heads(
    qkv: [Tensor<3>; 3],
    heads: usize,
    bias: Option<&Tensor<3>>,
) -> Tensor<3> {
    let [batch, tokens, width] = qkv[0].dims();
    let dim = width / heads;
    let split = |x: Tensor<3>| {
        x.reshape([batch, tokens, heads, dim])
            .swap_dims(1, 2)
            .reshape([batch * heads, tokens, dim])
    };
    attend(qkv.map(split), bias)
        .reshape([batch, heads, tokens, dim])
        .swap_dims(1, 2)
        .reshape([batch, tokens, width])
}

/// Concatenates, without copying a single part.
pub(crate) fn join<const D: usize>(mut parts: Vec<Tensor<D>>, axis: usize) -> Tensor<D> {
    match parts.len() {
        1 => parts.remove(0),
        _ => Tensor::cat(parts, axis),
    }
}
