//! The fused layers on CubeCL devices. All but the products are bound by memory, so each kernel
//! reads its tensors once and writes them once. No sum uses atomics, so results repeat exactly.

// In `#[cube]` code a compile-time `if` must stay apart from a run-time one, and remainders are
// written as the hardware computes them.
#![allow(
    clippy::collapsible_if,
    clippy::manual_is_multiple_of,
    clippy::too_many_arguments
)]

pub mod adamw;
mod adapted;
mod cublaslt;
mod epilogue;
pub mod fp8;
pub mod interleave;
mod layout;
mod linear;
mod linear_fp8;
mod lists;
pub mod muon;
mod norm;
mod product;
mod sums;

use burn::backend::tensor::FloatTensor;
use burn::tensor::DType;
use burn_cubecl::Cube;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use dsv_compute::Buffers;
use dsv_compute::launch::empty;

use crate::layer::{Forward, Layer, Layers};
pub use cublaslt::has_cublaslt;
use epilogue::Epilogue;
pub use lists::owned;
use norm::Norm;

/// Under Burn's fusion this launches what computes the tensors, since it cannot queue a list of them.
fn buffers(tensors: Vec<FloatTensor<Cube>>) -> Vec<CubeTensor> {
    let buffers = tensors.into_iter().map(Cube::into_buffer);
    buffers.map(into_contiguous).collect()
}

impl Layers for Cube {
    fn forward(layer: Layer, inputs: Vec<FloatTensor<Self>>) -> Forward<FloatTensor<Self>> {
        let Forward { outputs, kept } = forward(layer, buffers(inputs));
        let [outputs, kept] =
            [outputs, kept].map(|list| list.into_iter().map(Self::from_buffer).collect());
        Forward { outputs, kept }
    }

    fn backward(
        layer: Layer,
        kept: Vec<FloatTensor<Self>>,
        d_outputs: Vec<FloatTensor<Self>>,
        wanted: &[bool],
    ) -> Vec<Option<FloatTensor<Self>>> {
        let found = backward(layer, buffers(kept), buffers(d_outputs), wanted).into_iter();
        found.map(|it| it.map(Self::from_buffer)).collect()
    }
}

fn forward(layer: Layer, mut inputs: Vec<CubeTensor>) -> Forward<CubeTensor> {
    // With the first input that the backward pass reads.
    let (outputs, kept_from) = match (layer, &inputs[..]) {
        (Layer::Linear, [x, weights @ ..]) => return linear::forward(x, weights),
        (Layer::Fp8Linear { tracked }, [x, weights @ ..]) => {
            return linear_fp8::forward(x, weights, tracked);
        }
        (Layer::Fp8FeedForward { tracked }, [x, up, down, bias]) => {
            return linear_fp8::feed_forward([x, up, down, bias], tracked);
        }
        (Layer::Adapted { scale, computed }, [x, weight, a, b]) => {
            return adapted::forward([x, weight, a, b], scale, computed);
        }
        (Layer::Unbind, [table]) => (layout::unbind(table), 1),
        (Layer::CentredNorm { residual, offset }, [x, scale, shift]) => {
            let mut outputs = vec![Norm::layer(x, scale, shift, offset).forward()];
            outputs.extend(residual.then(|| x.clone()));
            (outputs, 0)
        }
        (Layer::HeadNorm { heads }, [y, weight, table @ .., bias]) => {
            let norm = Norm::heads(y, bias, weight, heads, table.first());
            (vec![norm.forward()], 0)
        }
        (Layer::SplitHeads { heads }, [y, bias]) => {
            (vec![Epilogue::split(y, bias, heads).forward(y)], 1)
        }
        (Layer::Transpose, [x]) => (vec![layout::transpose(x)], 1),
        (Layer::Residual, [x, y, bias]) => (vec![Epilogue::add(y, bias).forward(x)], 2),
        (Layer::Residual, [x, y, gate, bias]) => {
            (vec![Epilogue::gated(y, bias, gate).forward(x)], 1)
        }
        (Layer::Gelu, [y, bias]) => (vec![Epilogue::gelu(y, bias).forward(y)], 0),
        (Layer::Seed, [output, _]) => (vec![empty(output, [1], DType::F32)], 1),
        _ => unreachable!("{layer:?} got {} inputs", inputs.len()),
    };
    inputs.drain(..kept_from);
    let kept = inputs;
    Forward { outputs, kept }
}

fn backward(
    layer: Layer,
    kept: Vec<CubeTensor>,
    d_outputs: Vec<CubeTensor>,
    wanted: &[bool],
) -> Vec<Option<CubeTensor>> {
    let d = &d_outputs[0];
    let whole = |x: &CubeTensor| Some(x.clone());
    // Only activations need a gradient when the parameters are frozen.
    let activations = 1 + usize::from(matches!(layer, Layer::Residual));
    let sums = wanted.iter().skip(activations).any(|&it| it);
    match (layer, &kept[..]) {
        (Layer::Linear, [x, weights @ ..]) => linear::backward(x, weights, &d_outputs, wanted),
        (Layer::Fp8Linear { .. }, kept) => linear_fp8::backward(kept, &d_outputs, wanted),
        (Layer::Fp8FeedForward { .. }, [y, bias, kept @ ..]) => {
            linear_fp8::feed_forward_backward([y, bias], kept, d, wanted)
        }
        (Layer::Adapted { scale, .. }, [x, merged, a, b]) => {
            adapted::backward([x, merged, a, b], scale, d, wanted)
        }
        (Layer::Unbind, []) => vec![Some(layout::bind(&d_outputs))],
        (Layer::CentredNorm { offset, .. }, [x, scale, shift]) => {
            let norm = Norm::layer(x, scale, shift, offset);
            norm.backward(d, d_outputs.get(1), sums).into()
        }
        (Layer::HeadNorm { heads }, [y, weight, table @ .., bias]) => {
            let norm = Norm::heads(y, bias, weight, heads, table.first());
            let [dy, d_weight, d_bias] = norm.backward(d, None, sums);
            let constants = table.iter().map(|_| None);
            let all = [dy, d_weight].into_iter().chain(constants);
            all.chain([d_bias]).collect()
        }
        (Layer::SplitHeads { heads }, [bias]) => Epilogue::split(d, bias, heads).backward(d, sums),
        (Layer::Transpose, []) => vec![Some(layout::transpose(d))],
        (Layer::Residual, [bias]) => {
            [vec![whole(d)], Epilogue::add(d, bias).backward(d, sums)].concat()
        }
        (Layer::Residual, [y, gate, bias]) => {
            let epilogue = Epilogue::gated(y, bias, gate);
            [vec![whole(d)], epilogue.backward(d, sums)].concat()
        }
        (Layer::Gelu, [y, bias]) => Epilogue::gelu(y, bias).backward(d, sums),
        (Layer::Seed, [gradient]) => vec![whole(gradient)],
        _ => unreachable!("{layer:?} kept {} inputs", kept.len()),
    }
}
