//! `metrics.jsonl`: one JSON object for each step.

use dsv_attention::Comparison;
use serde::Serialize;

dsv_report::step_record! {
    /// What one training step measured.
    #[derive(Clone, Debug, Serialize)]
    Metrics, guard: Comparison, parts: Parts
}

/// The seconds of one step.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Parts {
    /// Waiting for batches, and copying them to the device.
    pub data: f32,
    /// The forward pass, with the selection of keys.
    pub forward: f32,
    /// The backward pass, with recomputed blocks.
    pub backward: f32,
    /// The guard's dense forward pass.
    pub guard: f32,
    /// Summing, clipping and applying the gradients.
    pub optimizer: f32,
    /// The predictors' learning, the profiler and the dispatcher.
    pub predictor: f32,
}
