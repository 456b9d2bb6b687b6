//! `metrics.jsonl`: one JSON object for each step.

use std::collections::BTreeMap;

use dsv_attention::Comparison;
use serde::Serialize;

/// What one training step measured.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Metrics {
    /// Counts from 1.
    pub step: u64,
    /// 1 while attention is dense and the predictors learn, then 2.
    pub stage: u8,
    /// The flow-matching loss of the step's batch.
    pub loss: f32,
    /// The share of keys attended to, averaged over blocks.
    pub density: f32,
    /// How many blocks ran sparse attention.
    pub sparse_blocks: usize,
    /// The step's time, without evaluation and saving.
    pub seconds: f32,
    /// After warm-up and decay.
    pub learning_rate: f32,
    /// The norm of all gradients, before clipping.
    pub gradient_norm: f32,
    /// Whether the step changed nothing, because its loss or gradient was not finite.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub skipped: bool,
    /// How many steps of the run have been skipped.
    pub skipped_steps: u64,
    /// The predictors' own loss.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub predictor_loss: Option<f32>,
    /// The share of the true attention mass that the predicted keys hold.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recall: Option<f32>,
    /// That recall, from 0 for keys picked at random to 1 for the best possible.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub skill: Option<f32>,
    /// The loss on held-out clips at fixed noise, after the step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held_out_loss: Option<f32>,
    /// The guard's comparison of sparse with dense loss.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guard: Option<Comparison>,
    /// Where the time went, on the steps that are timed by part.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parts: Option<Parts>,
    /// On the same steps, what all ranks sent one another, by kind.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub bytes: BTreeMap<String, u64>,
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
