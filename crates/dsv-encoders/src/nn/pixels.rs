//! Pictures on a GPU. Tensors are `[frames, channels, height, width]` like the CPU's, but lie in
//! memory with their channels last.

use burn::tensor::Tensor;

use super::{join, on_gpu};

pub(super) fn flat(x: Tensor<4>) -> Tensor<1> {
    x.permute([0, 2, 3, 1]).flatten(0, 3)
}

pub(super) fn unflat(x: Tensor<1>, [frames, channels, height, width]: [usize; 4]) -> Tensor<4> {
    x.reshape([frames, height, width, channels])
        .permute([0, 3, 1, 2])
}

/// Concatenates frames. On a GPU their channels stay last.
pub(crate) fn join_frames(parts: Vec<Tensor<4>>) -> Tensor<4> {
    if parts.len() == 1 || !on_gpu(&parts[0].device()) {
        return join(parts, 0);
    }
    let mut shape = parts[0].dims();
    shape[0] = parts.iter().map(|part| part.dims()[0]).sum();
    unflat(join(parts.into_iter().map(flat).collect(), 0), shape)
}

/// A multiple of `x` in memory of its own, where on a GPU the channels are last and not padded.
pub(crate) fn scaled_copy(x: Tensor<4>, factor: f32) -> Tensor<4> {
    let shape = x.dims();
    match on_gpu(&x.device()) {
        true => unflat(flat(x) * factor, shape),
        false => x * factor,
    }
}
