//! Rotary position embedding over frames, rows and columns.

use burn::tensor::module::linear;
use burn::tensor::{Device, Tensor, TensorData};

const THETA: f64 = 10_000.0;

/// For each pair of values in a head, the axis that turns it, and the radians for one token.
pub(crate) fn rates(head_dim: usize) -> Vec<(usize, f64)> {
    let spatial_pairs = head_dim / 6;
    let pairs = [
        head_dim / 2 - 2 * spatial_pairs,
        spatial_pairs,
        spatial_pairs,
    ];
    let rate = |axis: usize, pair: usize| THETA.powf(-(pair as f64) / pairs[axis] as f64);
    (0..3)
        .flat_map(|axis| (0..pairs[axis]).map(move |pair| (axis, rate(axis, pair))))
        .collect()
}

/// The rotation of each token of one sequence.
#[derive(Clone, Debug)]
pub struct Rope {
    /// `[1, tokens, 1, head_dim]`, equal within each pair of values.
    cos: Tensor<4>,
    sin: Tensor<4>,
    /// Maps each pair `(a, b)` to `(-b, a)`. One small product beats slicing with a stride of two.
    quarter_turn: Tensor<2>,
}

impl Rope {
    /// `positions` holds each token's (frame, row, column), in sequence order.
    pub fn new(positions: &[[u32; 3]], head_dim: usize, device: &Device) -> Self {
        let rates = rates(head_dim);
        let table = |function: fn(f64) -> f64| {
            let angles = positions
                .iter()
                .flat_map(|at| rates.iter().map(|&(axis, rate)| f64::from(at[axis]) * rate));
            let values: Vec<f32> = angles
                .flat_map(|angle| [function(angle) as f32; 2])
                .collect();
            Tensor::from_data(
                TensorData::new(values, [1, positions.len(), 1, head_dim]),
                device,
            )
        };

        let mut turn = vec![0.0_f32; head_dim * head_dim];
        for a in (0..head_dim).step_by(2) {
            turn[a * head_dim + a + 1] = 1.0;
            turn[(a + 1) * head_dim + a] = -1.0;
        }
        let quarter_turn = Tensor::from_data(TensorData::new(turn, [head_dim, head_dim]), device);
        Self {
            cos: table(f64::cos),
            sin: table(f64::sin),
            quarter_turn,
        }
    }

    /// Rotates `[batch, tokens, heads, head_dim]`.
    pub(crate) fn apply(&self, x: Tensor<4>) -> Tensor<4> {
        let shape @ [batch, tokens, heads, head_dim] = x.dims();
        let rows = x.clone().reshape([batch * tokens * heads, head_dim]);
        let turned = linear(rows, self.quarter_turn.clone(), None).reshape(shape);
        x * self.cos.clone() + turned * self.sin.clone()
    }
}
