//! The tables of a rotary position embedding.

use burn::tensor::module::linear;
use burn::tensor::{Device, Tensor, TensorData};
use rayon::prelude::*;

/// For each token, the angles by which the neighbouring pairs of values in a head turn.
#[derive(Clone, Debug)]
pub struct Rotation {
    /// `[tokens, head_dim]`: the cosine and the sine for each pair of values.
    pub(crate) table: Tensor<2>,
    /// `[1, tokens, 1, head_dim]`, equal within each pair of values.
    cos: Tensor<4>,
    sin: Tensor<4>,
    /// Maps each pair `(a, b)` to `(-b, a)`. One small product beats slicing with a stride of two.
    quarter_turn: Tensor<2>,
}

impl Rotation {
    /// `angle(token, pair)` is in radians. `head_dim` is even.
    pub fn new(
        [tokens, head_dim]: [usize; 2],
        angle: impl Fn(usize, usize) -> f64 + Sync,
        device: &Device,
    ) -> Self {
        assert!(head_dim.is_multiple_of(2), "a head is made of pairs");
        let pairs = head_dim / 2;
        let angles = (0..tokens * pairs).into_par_iter();
        let angles = angles.map(|at| angle(at / pairs, at % pairs));
        let both: Vec<_> = angles
            .map(|it| [it.cos() as f32, it.sin() as f32])
            .collect();
        let table = |sides: [usize; 2]| {
            let values = Vec::from_iter(both.iter().map(|pair| sides.map(|side| pair[side])));
            let shape = [1, tokens, 1, head_dim];
            Tensor::from_data(TensorData::new(values.into_flattened(), shape), device)
        };
        let mut turn = vec![0.0_f32; head_dim * head_dim];
        for a in (0..head_dim).step_by(2) {
            turn[a * head_dim + a + 1] = 1.0;
            turn[(a + 1) * head_dim + a] = -1.0;
        }
        Self {
            table: table([0, 1]).reshape([tokens, head_dim]),
            cos: table([0, 0]),
            sin: table([1, 1]),
            quarter_turn: Tensor::from_data(TensorData::new(turn, [head_dim, head_dim]), device),
        }
    }

    /// Rotates `[batch, tokens, heads, head_dim]` in plain operations.
    pub fn apply(&self, x: Tensor<4>) -> Tensor<4> {
        let shape @ [batch, tokens, heads, head_dim] = x.dims();
        let rows = x.clone().reshape([batch * tokens * heads, head_dim]);
        let turned = linear(rows, self.quarter_turn.clone(), None).reshape(shape);
        x * self.cos.clone() + turned * self.sin.clone()
    }
}
