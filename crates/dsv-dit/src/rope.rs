//! Rotary position embedding over frames, rows and columns.

use burn::tensor::{DType, Device, Tensor};
use dsv_layers::Rotation;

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
pub struct Rope(pub(crate) Rotation);

impl Rope {
    /// `positions` holds each token's (frame, row, column), in sequence order.
    pub fn new(positions: &[[u32; 3]], head_dim: usize, device: &Device) -> Self {
        let rates = rates(head_dim);
        let angle = |token: usize, pair: usize| {
            let (axis, rate) = rates[pair];
            f64::from(positions[token][axis]) * rate
        };
        Self(Rotation::new([positions.len(), head_dim], angle, device))
    }

    /// Rotates queries or keys, `[batch, heads, tokens, head_dim]`.
    pub fn rotate(&self, x: Tensor<4>) -> Tensor<4> {
        let dtype = x.dtype();
        let rotated = self.0.apply(x.cast(DType::F32).swap_dims(1, 2));
        rotated.swap_dims(1, 2).cast(dtype)
    }
}
