//! The projections around attention, and the seam where an attention method plugs in.

use burn::module::Module;
use burn::nn::Linear;
use burn::tensor::{Device, Tensor};
use dsv_attention::{SparseAttention, dense_attention};

use crate::ops::{RmsNorm, linear};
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

impl SelfAttention for SparseAttention {
    fn attend(
        &self,
        block: usize,
        q: Tensor<4>,
        k: Tensor<4>,
        v: Tensor<4>,
    ) -> Result<Tensor<4>, Error> {
        Ok(SparseAttention::attend(self, block, q, k, v)?)
    }
}

#[derive(Module, Debug)]
pub(crate) struct Projections {
    to_q: Linear,
    to_k: Linear,
    to_v: Linear,
    to_out: Linear,
    norm_q: RmsNorm,
    norm_k: RmsNorm,
    heads: usize,
}

impl Projections {
    pub fn new(config: &DitConfig, device: &Device) -> Self {
        let width = config.width();
        let [to_q, to_k, to_v, to_out] = std::array::from_fn(|_| linear(width, width, device));
        let [norm_q, norm_k] = std::array::from_fn(|_| RmsNorm::new(width, device));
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

    /// Lets `x` attend to `context`, both `[batch, tokens, width]`. `rotate` sees queries and keys
    /// as `[batch, tokens, heads, head_dim]`. Their norm spans all heads, as in Wan.
    pub fn forward(
        &self,
        x: Tensor<3>,
        context: Tensor<3>,
        rotate: impl Fn(Tensor<4>) -> Tensor<4>,
        attend: impl FnOnce(Tensor<4>, Tensor<4>, Tensor<4>) -> Result<Tensor<4>, Error>,
    ) -> Result<Tensor<3>, Error> {
        let shape = x.dims();
        let split = |x: Tensor<3>| {
            let [batch, tokens, width] = x.dims();
            x.reshape([batch, tokens, self.heads, width / self.heads])
        };
        let q = rotate(split(self.norm_q.forward(self.to_q.forward(x))));
        let k = rotate(split(
            self.norm_k.forward(self.to_k.forward(context.clone())),
        ));
        let v = split(self.to_v.forward(context));
        let mixed = attend(q.swap_dims(1, 2), k.swap_dims(1, 2), v.swap_dims(1, 2))?;
        Ok(self.to_out.forward(mixed.swap_dims(1, 2).reshape(shape)))
    }
}
