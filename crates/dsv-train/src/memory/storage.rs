//! What a config stores, in the terms of the planner's memory model, and what to change if that is too much.

use burn::tensor::{DType, Device};
use dsv_dit::{BlockModel, Parameters};
use dsv_planner::{Memory, Storage, Work};

use crate::Error;
use crate::config::{Config, OptimizerKind, Target};

/// The streamed blocks that are on the device at once: the one in use, and the next.
const STREAM_BUFFERS: usize = 2;

/// The values in a model, and those of them that are in its blocks' matrices.
#[derive(Clone, Copy)]
pub(crate) struct Census {
    parameters: f64,
    matrices: f64,
}

impl Census {
    pub fn of<M: BlockModel>(config: &Config) -> Result<Self, Error> {
        let skeleton = M::skeleton(&config.dit(), &Device::flex())?;
        let weights = skeleton.lazy_weights()?;
        let matrices = weights
            .iter()
            .filter_map(|it| OptimizerKind::Muon.matrix(it))
            .map(|[rows, columns]| (rows * columns) as f64);
        Ok(Self {
            parameters: skeleton.num_params() as f64,
            matrices: matrices.sum(),
        })
    }
}

/// What a job stores, with activations of this type and the first `streamed` blocks on the host.
pub(crate) fn storage(
    config: &Config,
    census: Census,
    work: Work,
    dtype: DType,
    streamed: usize,
) -> Storage {
    let dit = config.dit();
    let width = dit.width() as f64;
    let ffn_dim = dit.ffn_dim as f64;
    let mut storage = Storage::new(census.parameters);
    let mut adapters = 0.0;
    for target in config.lora.targets.iter().filter(|_| config.lora.is_on()) {
        let (matrices, side) = match target {
            Target::Ffn => (2.0, ffn_dim),
            Target::Attn1 | Target::Attn2 => (4.0, width),
        };
        adapters += dit.layers as f64 * matrices * config.lora.rank as f64 * (width + side);
        storage.adapted += matrices * width * side;
    }
    let matrices = census.matrices;
    let resident =
        (dit.layers - streamed + streamed.min(STREAM_BUFFERS)) as f64 / dit.layers as f64;
    let held = config.storage(dtype).dtype().size() as f64 / 4.0;
    let frozen = storage.parameters - matrices + matrices * held * resident;
    let teacher = if config.distill.is_on() { frozen } else { 0.0 };
    let (frozen, trained) = match config.lora.is_on() {
        _ if work == Work::Sample => (frozen + adapters, 0.0),
        true => (frozen, adapters),
        false => (0.0, storage.parameters),
    };
    let copies = if config.train.ema > 0.0 { 5.0 } else { 4.0 };
    // Muon has one moment for each value of a block's matrices.
    let spared = match config.train.optimizer {
        OptimizerKind::AdamW => 0.0,
        OptimizerKind::Muon if config.lora.is_on() => trained,
        OptimizerKind::Muon => matrices.min(trained),
    };
    storage.state = frozen + teacher + copies * trained - spared;
    if config.lora.is_on() || work == Work::Sample {
        storage.replicated = storage.state - matrices * held * resident;
    }
    if config.train.accumulate == config.parallel.replicas {
        storage.late = trained;
    }
    storage.fp8 = dit.fp8 && dtype == DType::BF16;
    storage.merges = held == 1.0 || dtype == DType::F32 || dit.fp8;
    storage.widens = config.architecture.is_some() || config.lora.is_on() && held == 1.0;
    storage.text_dim = dit.text_dim as f64;
    storage.token_dim = dit.token_dim() as f64;
    storage.activation_bytes = dtype.size() as f64;
    storage
}

/// The change that would help most.
pub(super) fn advice(memory: &Memory, config: &Config, budget: f64) -> String {
    if memory.peak(1) <= budget {
        return format!("lower train.keep_blocks to {}", memory.most_kept(budget));
    }
    let mut changes = Vec::new();
    if memory.state() < budget {
        if config.train.batch > 1 {
            changes.push("lower train.batch and raise train.accumulate");
        }
        changes.push("choose a smaller --size or more --ranks");
    }
    if !config.lora.is_on() && memory.state() > budget / 2.0 {
        if config.train.ema > 0.0 && memory.peak(1) - memory.state() / 5.0 <= budget {
            changes.push("set train.ema = 0");
        }
        changes.push("train adapters with --lora");
    }
    if !config.parallel.shard && memory.state() > budget / 2.0 {
        changes.push("set parallel.shard = true on several --ranks");
    }
    if config.text.tokens > 512 {
        changes.push("lower text.tokens");
    }
    changes.push("choose a smaller --model");
    changes.join(", or ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Settings;

    const GIB: f64 = (1_u64 << 30) as f64;

    fn on_tensor_cores(preset: &str, tokens: usize) -> (Config, Memory) {
        let mut settings = Settings::default();
        settings.set("model.preset", preset).unwrap();
        let config = settings.resolve().unwrap();
        let census = Census::of::<dsv_dit::Dit>(&config).unwrap();
        let storage = storage(&config, census, Work::Train, DType::BF16, 0);
        let estimate = Memory::new(config.planned_model(), storage, [1, tokens], 1);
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
            let advice = advice(&estimate, &config, 70.0 * GIB);
            assert_eq!(advice.contains("--size"), helps, "{advice}");
        }
    }
}
