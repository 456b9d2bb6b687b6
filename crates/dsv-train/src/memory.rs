//! What a training step holds in memory, and so how many blocks can keep their graph.

use std::fs::read_to_string;

use burn::tensor::Device;
use dsv_dit::{BlockModel, PATCH, Parameters};

use crate::config::{Config, OptimizerKind, Target};
use crate::device::ComputeDevice;
use crate::{DeviceChoice, Error, Event, Ranks, Report};

const GIB: f64 = (1_u64 << 30) as f64;
/// The share of free memory that is planned with. The rest is for the allocator and the runtime.
const USABLE: f64 = 0.9;
/// What the kept graphs may take on a device that does not tell its memory.
const BLIND_GRAPHS: f64 = 4.0 * GIB;

/// A block's graph keeps `GRAPH_WIDTHS x width + GRAPH_FFN_DIMS x ffn_dim` values for each token,
/// counted from the tensors that the fused layers keep. A recomputed block keeps `width`.
const GRAPH_WIDTHS: f64 = 20.0;
const GRAPH_FFN_DIMS: f64 = 2.0;
/// The block in its backward pass takes this many times its graph.
const BACKWARD_GRAPHS: f64 = 1.5;

/// For each token, in f32 values: what the embedding and the head hold in units of the width, and
/// the batches and the loss in units of a token's own size.
const OUTER_WIDTHS: f64 = 4.0;
const OUTER_TOKEN_DIMS: f64 = 10.0;
/// What a block's graph keeps for each token of the caption, in units of the width.
const TEXT_WIDTHS: f64 = 5.0;

/// All in bytes.
struct Estimate {
    layers: usize,
    /// Weights, gradients, the moments and the average.
    state: f64,
    /// What does not depend on the blocks kept.
    outer: f64,
    /// What a recomputed block keeps.
    input: f64,
    /// What any other block keeps.
    graph: f64,
    /// What the block in its backward pass takes beyond its graph.
    backward: f64,
}

impl Estimate {
    /// For one of `ranks`, with activations of so many `bytes`.
    fn new<M: BlockModel>(
        config: &Config,
        tokens: usize,
        ranks: usize,
        bytes: f64,
    ) -> Result<Self, Error> {
        let (dit, batch) = (config.dit(), config.train.batch as f64);
        let (width, ffn_dim) = (dit.width() as f64, dit.ffn_dim as f64);
        let tokens = tokens.div_ceil(ranks / config.parallel.replicas);
        let (tokens, text) = (batch * tokens as f64, batch * config.text.tokens as f64);

        // In one block: the values in the adapters, and in the matrices that they are added to.
        let (mut adapters, mut adapted) = (0.0, 0.0);
        for target in config.lora.targets.iter().filter(|_| config.lora.is_on()) {
            let (matrices, side) = match target {
                Target::Ffn => (2.0, ffn_dim),
                Target::Attn1 | Target::Attn2 => (4.0, width),
            };
            adapters += matrices * config.lora.rank as f64 * (width + side);
            adapted += matrices * width * side;
        }
        let skeleton = M::skeleton(&dit, &Device::flex())?;
        let weights = skeleton.num_params() as f64;
        let (frozen, trained) = if config.lora.is_on() {
            (weights, adapters * dit.layers as f64)
        } else {
            (0.0, weights)
        };
        let copies = if config.train.ema > 0.0 { 5.0 } else { 4.0 };
        // Muon has one moment for each value of a block's matrices.
        let spared = match config.train.optimizer {
            OptimizerKind::AdamW => 0.0,
            OptimizerKind::Muon if config.lora.is_on() => trained,
            OptimizerKind::Muon => {
                let all = skeleton.lazy_weights()?;
                let shapes = all.iter().filter_map(|it| OptimizerKind::Muon.matrix(it));
                shapes.map(|[rows, columns]| (rows * columns) as f64).sum()
            }
        };

        let values =
            tokens * (GRAPH_WIDTHS * width + GRAPH_FFN_DIMS * ffn_dim) + text * TEXT_WIDTHS * width;
        // With shards, a block's graph holds its gathered weights, and its gradients are whole at first.
        let (sharers, gathered) = match config.parallel.shard && ranks > 1 {
            true => (ranks as f64, 4.0 * weights / dit.layers as f64),
            false => (1.0, 0.0),
        };
        // A graph holds its block's weights as they are multiplied: rounded, or else merged with adapters.
        let held = if bytes < 4.0 {
            weights / dit.layers as f64
        } else {
            adapted
        };
        let graph = bytes * (values + held) + gathered;
        let token_dim = (dit.channels * PATCH * PATCH) as f64;
        Ok(Self {
            layers: dit.layers,
            state: 4.0 * (frozen + copies * trained - spared) / sharers,
            outer: 4.0 * tokens * (OUTER_WIDTHS * width + OUTER_TOKEN_DIMS * token_dim),
            input: bytes * tokens * width,
            graph,
            backward: (BACKWARD_GRAPHS - 1.0) * graph + 4.0 * adapted + gathered,
        })
    }

    /// A recomputed block has a graph too while its turn lasts, so the first kept one is free.
    fn peak(&self, kept: usize) -> f64 {
        let blocks = (self.layers - kept) as f64 * self.input + kept.max(1) as f64 * self.graph;
        self.state + self.outer + blocks + self.backward
    }

    fn most_kept(&self, budget: f64) -> usize {
        let fitting = (1..=self.layers).rfind(|&kept| self.peak(kept) <= budget);
        fitting.unwrap_or(1)
    }

    /// The change that would help most.
    fn advice(&self, config: &Config, budget: f64) -> String {
        if self.peak(1) <= budget {
            return format!("lower train.keep_blocks to {}", self.most_kept(budget));
        }
        let (train, mut changes) = (&config.train, Vec::new());
        if self.state < budget {
            if train.batch > 1 {
                changes.push("lower train.batch and raise train.accumulate");
            }
            changes.push("choose a smaller --size or more --ranks");
        }
        if !config.lora.is_on() && self.state > budget / 2.0 {
            if train.ema > 0.0 && self.peak(1) - self.state / 5.0 <= budget {
                changes.push("set train.ema = 0");
            }
            changes.push("train adapters with --lora");
            if !config.parallel.shard {
                changes.push("set parallel.shard = true on several --ranks");
            }
        }
        changes.push("choose a smaller --model");
        changes.join(", or ")
    }
}

/// How a step uses memory.
#[derive(Clone, Copy)]
pub(crate) struct Plan {
    /// The blocks before these last ones are recomputed.
    pub kept_blocks: usize,
    /// How many such steps would fit at once.
    copies: f64,
}

impl Plan {
    /// Whether there is room for [`dsv_compute::ExactSizes`] with clips of so many `sizes`. Each size
    /// then has its own buffers, and one share more allows for those that are idle at the peak.
    pub fn has_room_for(self, sizes: usize) -> bool {
        self.copies >= (sizes + 1) as f64
    }
}

/// Call it before the model is on the device.
pub(crate) fn plan<M: BlockModel>(
    config: &Config,
    tokens: usize,
    compute: &ComputeDevice,
    ranks: &Ranks,
    report: &mut Report,
) -> Result<Plan, Error> {
    let bytes = compute.dtype(&config.attention).size() as f64;
    let estimate = Estimate::new::<M>(config, tokens, ranks.count(), bytes)?;
    let free = match compute.kind {
        DeviceChoice::Cpu => free_host_bytes(),
        _ => dsv_compute::spare_memory(&compute.device),
    };
    let (budget, source) = match config.train.memory_gib {
        Some(gib) => (Some(gib * GIB), "train.memory_gib allows"),
        None => (
            free.map(|free| USABLE * (free / compute.sharers as u64) as f64),
            "the device can spare",
        ),
    };
    let kept = match config.train.keep_blocks {
        Some(kept) => kept.min(estimate.layers),
        None => estimate.most_kept(budget.unwrap_or(estimate.peak(1) + BLIND_GRAPHS)),
    };
    // A recomputed block communicates again, so all ranks must recompute the same ones.
    let kept = ranks.gather(kept)?.into_iter().fold(kept, usize::min);
    let needed = estimate.peak(kept);
    let mut text = format!("about {:.2} GiB of memory", needed / GIB);
    if let Some(budget) = budget {
        text += &format!(", and {source} {:.2}", budget / GIB);
        if needed > budget {
            return Err(Error::Device(format!(
                "at {tokens} tokens this run needs {text}; {}",
                estimate.advice(config, budget)
            )));
        }
    }
    report(Event::Note(format!(
        "a step needs {text}; {kept} of {} blocks keep their graph",
        estimate.layers
    )));
    Ok(Plan {
        kept_blocks: kept,
        copies: budget.map_or(1.0, |budget| budget / needed),
    })
}

/// What Linux can still hand out, within a container's limit.
fn free_host_bytes() -> Option<u64> {
    let info = read_to_string("/proc/meminfo").ok()?;
    let line = info.split_once("MemAvailable:")?.1;
    let kib: u64 = line.split_whitespace().next()?.parse().ok()?;
    let limit = read_to_string("/sys/fs/cgroup/memory.max").ok();
    let limit = limit.and_then(|text| text.trim().parse().ok());
    Some((kib * 1024).min(limit.unwrap_or(u64::MAX)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Settings;

    fn on_tensor_cores(preset: &str, tokens: usize) -> (Config, Estimate) {
        let mut settings = Settings::default();
        settings.set("model.preset", preset).unwrap();
        let config = settings.resolve().unwrap();
        let estimate = Estimate::new::<dsv_dit::Dit>(&config, tokens, 1, 2.0).unwrap();
        (config, estimate)
    }

    #[test]
    fn as_many_blocks_are_kept_as_fit() {
        let (_, estimate) = on_tensor_cores("wan-1.3b", 32_768);
        let kept = estimate.most_kept(70.0 * GIB);
        assert!((2..30).contains(&kept));
        assert!(estimate.peak(kept) <= 70.0 * GIB && estimate.peak(kept + 1) > 70.0 * GIB);
        assert_eq!(estimate.most_kept(200.0 * GIB), 30);
    }

    #[test]
    fn a_shorter_sequence_is_advised_only_when_the_weights_fit() {
        for (preset, tokens, helps) in [("wan-1.3b", 1 << 20, true), ("30b", 1024, false)] {
            let (config, estimate) = on_tensor_cores(preset, tokens);
            let advice = estimate.advice(&config, 70.0 * GIB);
            assert_eq!(advice.contains("--size"), helps, "{advice}");
        }
    }
}
