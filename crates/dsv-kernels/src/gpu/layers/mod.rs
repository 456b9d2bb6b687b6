//! The fused layers on CubeCL devices. All but the products are bound by memory, so each kernel
//! reads its tensors once and writes them once. No sum uses atomics, so results repeat exactly.

pub mod adamw;
mod cublaslt;
mod elementwise;
mod linear;
pub mod muon;
mod norm;
mod stream;
mod sums;

use burn::backend::TensorMetadata;
use burn::tensor::DType;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeBackend, CubeDevice};

use super::launch::empty;
use crate::layers::{Layer, LayerPath, Layers};
use norm::Norm;
pub(super) use sums::column_sums;

/// Runs `$body` with `$F` as the element type of the f32 or bf16 tensor `$x`.
macro_rules! with_float {
    ($F:ident of $x:expr, $body:expr) => {
        if $x.dtype == burn::tensor::DType::BF16 {
            type $F = half::bf16;
            $body
        } else {
            type $F = f32;
            $body
        }
    };
}
use with_float;

pub fn path(device: &CubeDevice) -> LayerPath {
    match device {
        CubeDevice::Cuda(_) if cublaslt::is_installed() => LayerPath::CublasLt,
        _ => LayerPath::Fused,
    }
}

impl Layers for CubeBackend {
    fn layer(layer: Layer, inputs: Vec<CubeTensor>) -> CubeTensor {
        if let Layer::Seed = layer {
            return empty(&inputs[0], [1], DType::F32);
        }
        let inputs: Vec<_> = inputs.into_iter().map(into_contiguous).collect();
        match (layer, &inputs[..]) {
            (Layer::Linear, [x, weight, bias]) => linear::forward(x, weight, bias),
            (Layer::CentredNorm, [x, scale, shift]) => Norm::layer(x, scale, shift).forward(),
            (Layer::HeadNorm { heads }, [x, weight, tables @ ..]) => {
                Norm::heads(x, weight, heads, tables).forward()
            }
            (Layer::Transpose, [x]) => elementwise::transpose(x),
            (Layer::GatedAdd, [x, y, gate]) => elementwise::gated_add(x, y, gate),
            (Layer::Gelu, [x]) => elementwise::gelu(x, None),
            _ => unreachable!("{layer:?} got {} inputs", inputs.len()),
        }
    }

    fn layer_gradients(
        layer: Layer,
        kept: Vec<CubeTensor>,
        d_output: CubeTensor,
        wanted: &[bool],
    ) -> Vec<Option<CubeTensor>> {
        let kept: Vec<_> = kept.into_iter().map(into_contiguous).collect();
        let d_output = into_contiguous(d_output);
        let all = match (layer, &kept[..]) {
            (Layer::Linear, [x, weight, _]) => {
                return linear::backward(x, weight, &d_output, wanted);
            }
            (Layer::CentredNorm, [x, scale, shift]) => {
                Norm::layer(x, scale, shift).backward(&d_output)
            }
            (Layer::HeadNorm { heads }, [x, weight, tables @ ..]) => {
                Norm::heads(x, weight, heads, tables).backward(&d_output)
            }
            (Layer::Transpose, []) => vec![elementwise::transpose(&d_output)],
            (Layer::GatedAdd, [y, gate]) => {
                let [dy, d_gate] = sums::gate_gradients(&d_output, y, gate);
                vec![d_output, dy, d_gate]
            }
            (Layer::Gelu, [x]) => vec![elementwise::gelu(x, Some(&d_output))],
            (Layer::Seed, _) => kept,
            _ => unreachable!("{layer:?} kept {} inputs", kept.len()),
        };
        all.into_iter().map(Some).collect()
    }
}

/// The contiguous `x` under another shape with as many elements.
pub(super) fn view<const D: usize>(x: &CubeTensor, shape: [usize; D]) -> CubeTensor {
    burn_cubecl::ops::reshape(x.clone(), shape.into())
}

/// A contiguous `x` that may be changed in place: a copy, if it is shared.
fn owned(x: CubeTensor) -> CubeTensor {
    into_contiguous(if x.can_mut() { x } else { x.copy() })
}

fn len(x: &CubeTensor) -> usize {
    x.shape().num_elements()
}
