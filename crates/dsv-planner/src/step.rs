//! The parts of a step that no plan changes: the other layers, the weights' traffic, and memory.

use crate::cost::VALUE_BYTES;
use crate::kernels::Kernels;
use crate::links::Links;
use crate::{Cluster, Job, Memory, Storage, Work};

pub(crate) const GIB: f64 = (1_u64 << 30) as f64;
/// Rounding, packing, cutting and summing what travels for the weights takes as long as so many copies
/// of it. That was measured on two sharded ranks, and does not shrink with more.
const WEIGHT_COPIES: f64 = 1.7;

pub(crate) struct Fixed {
    pub layer_seconds: f64,
    pub weight_seconds: f64,
    pub collectives: u32,
    pub sharded: bool,
    pub bytes: f64,
    pub capacity: f64,
    /// Blocks whose attention holds its memory at the same time.
    pub live_blocks: f64,
}

impl Fixed {
    pub fn new(job: &Job, cluster: &Cluster) -> Self {
        let model = job.model;
        let (layers, gpus) = (model.layers as f64, job.gpus as f64);
        let width = (model.heads * model.head_dim) as f64;
        let ffn = model.ffn_dim as f64;
        let (batch, text) = (job.batch as f64, model.text_tokens as f64);
        let tokens = batch * job.tokens_of(1);

        // Six projections and the feed-forward layer see the video; two more see the caption.
        let for_video = 6.0 * width * width + 2.0 * width * ffn;
        let for_text = 2.0 * width * width;
        let flops = 2.0 * (tokens * (for_video + 2.0 * width * text) + batch * text * for_text);
        let parameters = layers * (for_video + for_text);
        let storage = job.storage.unwrap_or(Storage::new(parameters));
        let (forwards, live_blocks, saved_blocks) = match job.work {
            Work::Train => (2, 1, 0),
            Work::TrainSavingAttention => (2, 1, model.layers - 1),
            Work::TrainWithoutRecomputing => (1, model.layers, 0),
            Work::Sample => (1, 1, 0),
        };

        let training = job.work != Work::Sample;
        // A backward pass has twice the products of a forward one.
        let passes = f64::from(forwards + 2 * u32::from(training));
        let own = [job.batch, job.tokens_of(1) as usize];
        let whole = Memory::new(model, storage, own, 1);
        let state = match training {
            true => whole.state(),
            false => storage.parameters * VALUE_BYTES,
        };
        let capacity = cluster.0.gpu.memory_gib * GIB;
        let sharded = job.gpus > 1 && job.shard.unwrap_or(state > capacity / 2.0);
        // Sharded weights are gathered in bf16 for each forward pass. Gradients are scattered in f32,
        // and unless they are shards their sums are gathered too. Those of adapters are few bytes.
        let lora = storage.adapted > 0.0;
        let gathers = u32::from(sharded) * forwards;
        let reductions = u32::from(training) * if sharded && !lora { 1 } else { 2 };
        let moved =
            f64::from(gathers) * VALUE_BYTES + f64::from(reductions * u32::from(!lora)) * 4.0;
        let collectives = u32::from(job.gpus > 1) * (gathers + reductions);
        let links = Links::among(cluster, &[(0..job.gpus).collect()]);
        let shards = if sharded { job.gpus } else { 1 };
        // Sampling holds one block's activations, and with shards that block's weights.
        let sampling = whole.sampling() - whole.state() + f64::from(sharded) * state / layers / 2.0;
        let bytes = match training {
            true => Memory::new(model, storage, own, shards).peak_saving(live_blocks, saved_blocks),
            false => state / shards as f64 + sampling,
        };
        let kernels = Kernels {
            speed: cluster.0.gpu.speed,
            unit: None,
        };
        let copies = if sharded { WEIGHT_COPIES } else { 1.0 };
        Self {
            layer_seconds: layers * passes * kernels.linear(flops),
            weight_seconds: parameters * moved * (1.0 - 1.0 / gpus) * links.spread
                + layers * f64::from(collectives) * links.latency
                + f64::from(job.gpus > 1) * kernels.copy(copies * parameters * moved),
            collectives,
            sharded,
            bytes,
            capacity,
            live_blocks: live_blocks as f64,
        }
    }

    /// The bytes that each block's attention may take.
    pub fn allowance(&self) -> f64 {
        (self.capacity - self.bytes) / self.live_blocks
    }
}
