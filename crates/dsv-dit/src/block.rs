//! Wan's transformer block: self-attention, attention to the caption, and a feed-forward layer.

use burn::module::{Module, Param};
use burn::tensor::{Device, Tensor};
use dsv_layers::{modulated_norm, residual, unbind};

use crate::attention::Projections;
use crate::ops::{LayerNorm, Mlp, parameter};
use crate::{Conditioning, DitConfig, Error, Rope, SelfAttention};

/// One layer of the model.
#[derive(Module, Debug)]
pub struct Block {
    attn1: Projections,
    norm2: LayerNorm,
    attn2: Projections,
    ffn: Mlp,
    scale_shift_table: Param<Tensor<3>>,
    index: usize,
}

impl Block {
    pub(crate) fn new(index: usize, config: &DitConfig, device: &Device) -> Self {
        let width = config.width();
        Self {
            attn1: Projections::new(config, false, device),
            norm2: LayerNorm::new(width, device),
            attn2: Projections::new(config, true, device),
            ffn: Mlp::new([width, config.ffn_dim, width], device).with_fp8(config.fp8),
            scale_shift_table: parameter([1, 6, width], device),
            index,
        }
    }

    /// Maps `[batch, tokens, width]` to the same shape and type.
    pub fn forward(
        &self,
        x: Tensor<3>,
        conditioning: &Conditioning,
        rope: &Rope,
        attention: &dyn SelfAttention,
    ) -> Result<Tensor<3>, Error> {
        self.run(x, conditioning, rope, attention, true)
    }

    /// Unless the result `is_read`, only its graph counts.
    pub(crate) fn run(
        &self,
        x: Tensor<3>,
        conditioning: &Conditioning,
        rope: &Rope,
        attention: &dyn SelfAttention,
        is_read: bool,
    ) -> Result<Tensor<3>, Error> {
        let table = self.scale_shift_table.val() + conditioning.modulation.clone();
        let [shift, scale, gate, ffn_shift, ffn_scale, ffn_gate] = unbind(table);

        let [x, normed] = modulated_norm(x, scale, shift);
        let attend = |q, k, v| attention.attend(self.index, q, k, v);
        let mixed = self.attn1.forward(normed, None, Some(&rope.0), attend)?;
        let x = residual(x, mixed, Some(gate));

        let [x, normed] = self.norm2.forward(x);
        let text = conditioning.text.clone().cast(x.dtype());
        let attend = |q, k, v| Ok(dsv_kernels::attention(q, k, v, None)?);
        let x = residual(
            x,
            self.attn2.forward(normed, Some(text), None, attend)?,
            None,
        );

        let [x, normed] = modulated_norm(x, ffn_scale, ffn_shift);
        // The gate's gradient needs the values that it multiplies.
        let y = self
            .ffn
            .forward_gelu(normed, is_read || ffn_gate.is_tracked());
        Ok(residual(x, y, Some(ffn_gate)))
    }
}
