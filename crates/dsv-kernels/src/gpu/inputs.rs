//! The tensors that the attention kernels of every path read and write.

use burn::backend::TensorMetadata;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use dsv_common::TAIL_RUN;

use super::tail;
use crate::problem::Problem;

/// The contiguous tensors that both passes read.
pub struct Inputs {
    pub q: CubeTensor,
    pub k: CubeTensor,
    pub v: CubeTensor,
    /// The means of K and V over each run of the tail; without it, K and V again, unread.
    pub tail: [CubeTensor; 2],
    pub bits: CubeTensor,
    pub problem: Problem,
}

impl Inputs {
    pub fn new(tensors: [CubeTensor; 4], problem: Problem) -> Self {
        let [q, k, v, bits] = tensors.map(into_contiguous);
        let tail = match problem.pattern.tail() {
            true => tail::run_means([&k, &v], TAIL_RUN, k.dtype),
            false => [k.clone(), v.clone()],
        };
        Self {
            q,
            k,
            v,
            tail,
            bits,
            problem,
        }
    }
}

/// The forward pass's results, and the gradient that the backward pass starts from.
pub struct Upstream {
    pub output: CubeTensor,
    pub log_sum_exp: CubeTensor,
    pub d_output: CubeTensor,
}

/// dK and dV as the attention kernels leave them.
pub struct KeyGradients {
    pub keys: [CubeTensor; 2],
    /// Of the tail's means; one unwritten row without it.
    pub tail: [CubeTensor; 2],
}

impl KeyGradients {
    pub fn new(inputs: &Inputs, allocate: impl Fn([usize; 4]) -> CubeTensor) -> Self {
        let [batch, heads, keys, head_dim] = inputs.k.shape().dims();
        let pair = |rows| [(); 2].map(|()| allocate([batch, heads, rows, head_dim]));
        Self {
            keys: pair(keys),
            tail: pair(inputs.problem.pattern.runs(keys).max(1)),
        }
    }
}
