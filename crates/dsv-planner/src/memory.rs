//! What a training step holds in one rank's memory. The trainer and the simulator both plan with it.

use crate::Model;

/// A block's graph keeps `GRAPH_WIDTHS x width + GRAPH_FFN_DIMS x ffn_dim` values for each token,
/// counted from the tensors that the fused layers keep. A recomputed block keeps `width`.
const GRAPH_WIDTHS: f64 = 20.0;
const GRAPH_FFN_DIMS: f64 = 2.0;
/// With products in FP8, so many widths and `ffn_dim` values take a byte less.
const FP8_WIDTHS: f64 = 4.0;
/// Without a graph, a block holds so many widths beside those of its feed-forward layer.
const SAMPLING_WIDTHS: f64 = 6.0;
/// The block in its backward pass takes this many times its graph.
const BACKWARD_GRAPHS: f64 = 1.5;
/// With shards it also has so many f32 copies of its parameters: whole gradients, and buffers that travel.
const TRAVELLING_COPIES: f64 = 2.5;

/// For each token, in f32 values: what the embedding and the head hold in units of the width, and
/// the batches and the loss in units of a token's own size.
const OUTER_WIDTHS: f64 = 4.0;
const OUTER_TOKEN_DIMS: f64 = 10.0;
/// What a block's graph keeps for each token of the caption, in units of the width.
const TEXT_WIDTHS: f64 = 5.0;

/// The batches whose captions are held at once: the step's, and those that the loader has ready.
const TEXT_COPIES: f64 = 4.0;

/// What a run stores, apart from its sequence.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Storage {
    /// The model's parameters, without adapters.
    pub parameters: f64,
    /// All f32 values that last: weights, gradients, the optimiser's moments and any average.
    pub state: f64,
    /// Those of them that are gradients, and so do not exist yet when the backward pass starts.
    pub late: f64,
    /// Those of them that every rank holds whole, even with shards.
    pub replicated: f64,
    /// Values in a token of a caption.
    pub text_dim: f64,
    /// The values of one block's matrices that have adapters.
    pub adapted: f64,
    /// Whether those matrices get gradients on the way to their adapters'.
    pub merges: bool,
    /// Values in a token of the latent.
    pub token_dim: f64,
    /// Bytes in an activation.
    pub activation_bytes: f64,
    /// Whether the blocks' products are in FP8.
    pub fp8: bool,
    /// Whether a block's gathered matrices are f32 even when the activations are not.
    pub widens: bool,
}

impl Storage {
    /// All of so many `parameters` train with AdamW, on Wan's latents and in bf16.
    pub fn new(parameters: f64) -> Self {
        Self {
            parameters,
            state: 4.0 * parameters,
            late: 0.0,
            replicated: 0.0,
            text_dim: 4096.0,
            adapted: 0.0,
            merges: false,
            token_dim: 64.0,
            activation_bytes: 2.0,
            fp8: false,
            widens: false,
        }
    }
}

/// One rank's bytes in a training step.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    layers: usize,
    /// The first so many blocks keep their input on the host.
    offloaded: usize,
    state: f64,
    late: f64,
    /// What does not depend on the blocks kept.
    outer: f64,
    /// What a recomputed block keeps.
    input: f64,
    /// What any other block keeps.
    graph: f64,
    /// What the block in its backward pass takes beyond its graph.
    backward: f64,
    /// What a forward pass alone holds at once.
    forward: f64,
}

impl Memory {
    /// For a `batch` of which the rank has `tokens` each, with the state shared out among `shards` ranks.
    pub fn new(model: Model, storage: Storage, [batch, tokens]: [usize; 2], shards: usize) -> Self {
        let width = (model.heads * model.head_dim) as f64;
        let tokens = batch as f64 * tokens as f64;
        let text = batch as f64 * model.text_tokens as f64;
        let values = tokens * (GRAPH_WIDTHS * width + GRAPH_FFN_DIMS * model.ffn_dim as f64)
            + text * TEXT_WIDTHS * width;
        let block = storage.parameters / model.layers as f64;
        let gathered = if shards > 1 { 4.0 * block } else { 0.0 };
        // A graph holds its block's weights as they are multiplied: rounded, or else merged with adapters.
        let bytes = storage.activation_bytes;
        let held = if bytes < 4.0 { block } else { storage.adapted };
        let in_fp8 = tokens * (FP8_WIDTHS * width + model.ffn_dim as f64) + block;
        // With shards those are the gathered ones, unless they come in another type.
        let both = f64::from(storage.widens || storage.fp8 || bytes == 4.0);
        let graph = bytes * (values + held) - f64::from(storage.fp8) * in_fp8 + both * gathered;
        // Under adapters the embedding keeps no graph.
        let outer_widths = if storage.adapted > 0.0 {
            1.0
        } else {
            OUTER_WIDTHS
        };
        let merged_gradients = if storage.merges {
            4.0 * storage.adapted
        } else {
            0.0
        };
        Self {
            layers: model.layers,
            offloaded: 0,
            state: 4.0
                * (storage.replicated + (storage.state - storage.replicated) / shards as f64),
            late: 4.0 * storage.late / shards as f64,
            outer: 4.0 * tokens * (outer_widths * width + OUTER_TOKEN_DIMS * storage.token_dim)
                + 4.0 * text * (OUTER_WIDTHS * width + TEXT_COPIES * storage.text_dim),
            input: bytes * tokens * width,
            graph,
            forward: bytes
                * tokens
                * (SAMPLING_WIDTHS * width + GRAPH_FFN_DIMS * model.ffn_dim as f64)
                + gathered,
            backward: (BACKWARD_GRAPHS - 1.0) * graph
                + merged_gradients
                + TRAVELLING_COPIES * gathered,
        }
    }

    /// The same when the first `blocks` keep their input on the host.
    #[must_use]
    pub fn offloading(self, blocks: usize) -> Self {
        Self {
            offloaded: blocks,
            ..self
        }
    }

    /// What a recomputed block keeps.
    pub fn input(&self) -> f64 {
        self.input
    }

    /// The part that lasts from step to step.
    pub fn state(&self) -> f64 {
        self.state
    }

    /// The state and one block's forward pass.
    pub fn sampling(&self) -> f64 {
        self.state + self.forward
    }

    /// With the graphs of the last `kept` blocks. A recomputed block has a graph too while its
    /// turn lasts, so the first kept one is free.
    pub fn peak(&self, kept: usize) -> f64 {
        self.peak_saving(kept, 0)
    }

    /// The same when `saved` of the recomputed blocks also keep attention's output.
    pub fn peak_saving(&self, kept: usize, saved: usize) -> f64 {
        // One of the offloaded inputs is on its way back.
        let away = self.offloaded.saturating_sub(1);
        let inputs =
            (self.layers.saturating_sub(kept).saturating_sub(away) + saved) as f64 * self.input;
        let blocks = inputs + kept.clamp(1, self.layers) as f64 * self.graph;
        // The backward pass trades the blocks for their gradients, so one of its ends is the peak.
        self.state + self.outer + (blocks - self.late).max(self.graph) + self.backward
    }

    /// The most blocks that can keep their graph within `budget` bytes, and one at least.
    pub fn most_kept(&self, budget: f64) -> usize {
        let fitting = (1..=self.layers).rfind(|&kept| self.peak(kept) <= budget);
        fitting.unwrap_or(1)
    }
}
