//! The projections around attention, and the seam where an attention method plugs in.

use burn::module::Module;
use burn::tensor::{Device, Tensor};
use dsv_attention::{SparseAttention, dense_attention};
use dsv_layers::{Projected, Rotation, merge_heads, split_heads};

use crate::ops::{HeadNorm, Linear, project};
use crate::{DitConfig, Error};

/// How the tokens of a video attend to one another.
pub trait SelfAttention {
    /// `q`, `k`, `v` and the result are `[batch, heads, tokens, head_dim]`; `q` and `k` are rotated.
    fn attend(
        &self,
        block: usize,
        q: Tensor<4>,
        k: Tensor<4>,
        v: Tensor<4>,
    ) -> Result<Tensor<4>, Error>;
}

/// Every token attends to every token.
#[derive(Clone, Copy, Debug, Default)]
pub struct DenseAttention;

impl SelfAttention for DenseAttention {
    fn attend(
        &self,
        _: usize,
        q: Tensor<4>,
        k: Tensor<4>,
        v: Tensor<4>,
    ) -> Result<Tensor<4>, Error> {
        Ok(dense_attention(q, k, v)?)
    }
}

/// Under autodiff it learns too, so end each training step with [`SparseAttention::end_step`].
impl SelfAttention for SparseAttention {
    fn attend(
        &self,
        block: usize,
        q: Tensor<4>,
        k: Tensor<4>,
        v: Tensor<4>,
    ) -> Result<Tensor<4>, Error> {
        Ok(self.forward(block, q, k, v)?)
    }
}

#[derive(Module, Debug)]
pub(crate) struct Projections {
    to_q: Linear,
    to_k: Linear,
    to_v: Linear,
    to_out: Linear,
    norm_q: HeadNorm,
    norm_k: HeadNorm,
    heads: usize,
}

impl Projections {
    /// Attention `to_caption` has too few keys for FP8 to pay.
    pub fn new(config: &DitConfig, to_caption: bool, device: &Device) -> Self {
        let width = config.width();
        let layer = |fp8| Linear::new(width, width, device).with_fp8(fp8);
        let [to_q, to_out] = [config.fp8; 2].map(layer);
        let [to_k, to_v] = [config.fp8 && !to_caption; 2].map(layer);
        let [norm_q, norm_k] = std::array::from_fn(|_| HeadNorm::new(width, config.heads, device));
        Self {
            to_q,
            to_k,
            to_v,
            to_out,
            norm_q,
            norm_k,
            heads: config.heads,
        }
    }

    /// Lets `x` attend to `context`, or else to itself. Both are `[batch, tokens, width]`.
    pub fn forward(
        &self,
        x: Tensor<3>,
        context: Option<Tensor<3>>,
        rotation: Option<&Rotation>,
        attend: impl FnOnce(Tensor<4>, Tensor<4>, Tensor<4>) -> Result<Tensor<4>, Error>,
    ) -> Result<Projected, Error> {
        let [q, k, v] = match context {
            Some(context) => {
                let [q] = project(x, [&self.to_q]);
                let [k, v] = project(context, [&self.to_k, &self.to_v]);
                [q, k, v]
            }
            None => project(x, [&self.to_q, &self.to_k, &self.to_v]),
        };
        let q = self.norm_q.forward(q, rotation);
        let k = self.norm_k.forward(k, rotation);
        let attended = attend(q, k, split_heads(v, self.heads))?;
        let [y] = project(merge_heads(attended), [&self.to_out]);
        Ok(y)
    }
}
