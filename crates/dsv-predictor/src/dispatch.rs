//! Decides between sparse and dense attention from a short timing on the device at hand.

use std::time::Instant;

use burn::tensor::{Device, Tensor};
use dsv_kernels::{Density, Error, Pattern, Selection, backward, forward};
use serde::{Deserialize, Serialize};

use crate::Predictor;

/// The two densities that are timed; the time of any other lies on the line through them.
const TIMED: [f32; 2] = [0.125, 0.5];

/// Timings of each case. The fastest counts, so the first may compile kernels.
const ROUNDS: usize = 4;
const ROUND_SECONDS: f64 = 0.02;

/// The highest density at which a block's sparse attention is worth running.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Calibration {
    limit: Density,
}

impl Calibration {
    /// A limit that the user chose, so that runs do not depend on a timing.
    pub fn pinned(limit: Density) -> Self {
        Self { limit }
    }

    /// Times forward plus backward on tensors like `q` and `k`, with selection included, and checks
    /// what the device's free memory allows.
    pub fn measure(
        predictor: &Predictor,
        q: &Tensor<4>,
        k: &Tensor<4>,
        pattern: Pattern,
    ) -> Result<Self, Error> {
        let select = |budgets: &[Density]| predictor.select(q, k, pattern, budgets);
        Self::measure_with(select, q, k, pattern)
    }

    /// [`measure`](Self::measure) for any way to `select` keys within each head's budget.
    pub fn measure_with(
        select: impl Fn(&[Density]) -> Result<Selection, Error>,
        q: &Tensor<4>,
        k: &Tensor<4>,
        pattern: Pattern,
    ) -> Result<Self, Error> {
        let [batch, heads, queries, head_dim] = q.dims();
        let keys = k.dims()[2];
        let spare = dsv_compute::spare_memory(&q.device()).unwrap_or(u64::MAX) as f64;
        let bytes = |density| {
            pattern.working_bytes([batch, heads, queries, keys], head_dim, density) as f64
        };
        let fitting = crossing(
            [0.0, 1.0].map(|density| (density, bytes(Density::saturating(density)))),
            spare,
        );
        if fitting == 0.0 {
            return Ok(Self::pinned(Density::saturating(0.0)));
        }
        let time = |budget: Option<Density>| {
            let mut density = 1.0;
            let seconds = seconds_a_call(&q.device(), || {
                let selection = budget
                    .map(|budget| select(&vec![budget; heads]))
                    .transpose()?;
                density = selection.as_ref().map_or(1.0, |it| it.density().get());
                let attended = forward(q.clone(), k.clone(), k.clone(), selection.as_ref())?;
                backward(
                    q.clone(),
                    k.clone(),
                    k.clone(),
                    selection.as_ref(),
                    attended,
                    q.clone(),
                )
                .map(drop)
            })?;
            Ok::<_, Error>((density, seconds))
        };
        let [low, high] = TIMED.map(|density| time(Some(Density::saturating(density * fitting))));
        let faster = crossing([low?, high?], time(None)?.1);
        Ok(Self::pinned(Density::saturating(faster.min(fitting))))
    }

    /// The limit.
    pub fn limit(self) -> Density {
        self.limit
    }

    /// Whether a block of this mean density should run sparse.
    pub fn prefers_sparse(self, density: Density) -> bool {
        density < self.limit
    }
}

/// Short calls run back to back, as they do in training, so that the host prepares one while the
/// device runs another.
fn seconds_a_call(
    device: &Device,
    mut call: impl FnMut() -> Result<(), Error>,
) -> Result<f64, Error> {
    let mut calls = 1;
    let mut fastest = f64::INFINITY;
    for _ in 0..ROUNDS {
        let start = Instant::now();
        (0..calls).try_for_each(|_| call())?;
        // A failure of the device surfaces at the caller's next read.
        let _ = device.sync();
        fastest = fastest.min(start.elapsed().as_secs_f64() / f64::from(calls));
        calls = (ROUND_SECONDS / fastest).clamp(1.0, 32.0) as u32;
    }
    Ok(fastest)
}

/// The density, from 0 to 1, up to which the line through two (density, cost) points stays under
/// `ceiling`. Where noise or rounding hides the slope, only the measured points are trusted.
fn crossing([(low, low_cost), (high, high_cost)]: [(f32, f64); 2], ceiling: f64) -> f32 {
    if high <= low || high_cost <= low_cost {
        return if low_cost.max(high_cost) < ceiling {
            high
        } else {
            0.0
        };
    }
    (low + (high - low) * ((ceiling - low_cost) / (high_cost - low_cost)) as f32).clamp(0.0, 1.0)
}

#[cfg(test)]
mod tests {
    use super::crossing;

    #[test]
    fn the_limit_is_where_sparse_costs_as_much_as_dense() {
        assert_eq!(crossing([(0.125, 2.0), (0.5, 5.0)], 7.0), 0.75);
        assert_eq!(crossing([(0.125, 2.0), (0.5, 5.0)], 0.5), 0.0);
        assert_eq!(crossing([(0.125, 2.0), (0.5, 5.0)], 99.0), 1.0);
        assert_eq!(crossing([(0.125, 3.0), (0.5, 2.0)], 7.0), 0.5);
        assert_eq!(crossing([(1.0, 3.0), (1.0, 3.1)], 2.0), 0.0);
    }
}
