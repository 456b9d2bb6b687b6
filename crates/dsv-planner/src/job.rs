//! What is to be planned.

use dsv_common::TAIL_RUN;
use serde::{Deserialize, Serialize};

use crate::deal::{Load, MAX_HEADS};
use crate::{
    Demand, Error, Grain, MAX_RANKS, Order, Placement, Routing, Storage, Strategy, check_count,
};

pub(crate) const MAX_TOKENS: usize = 1 << 21;

/// A rank's groups ask for as many remote keys as this many independent selections would, unless
/// that was measured. SparSP reports 81% of the traffic at 29% of the work: 1 - 0.71^4.85 = 0.81.
const ASSUMED_SPREAD: f64 = 4.85;

/// The sizes of a diffusion transformer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Model {
    /// Transformer blocks.
    pub layers: usize,
    /// Attention heads.
    pub heads: usize,
    /// Values in a head.
    pub head_dim: usize,
    /// Width of the feed-forward layer.
    pub ffn_dim: usize,
    /// Tokens of a caption.
    pub text_tokens: usize,
}

impl Model {
    /// A model with captions of 512 tokens.
    pub fn new(layers: usize, heads: usize, head_dim: usize, ffn_dim: usize) -> Self {
        Self {
            layers,
            heads,
            head_dim,
            ffn_dim,
            text_tokens: 512,
        }
    }
}

/// What a step does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Work {
    /// Trains, and runs each block again in the backward pass.
    #[default]
    Train,
    /// Trains, and keeps every block's activations.
    TrainWithoutRecomputing,
    /// Evaluates the model once.
    Sample,
    /// As [`Train`](Self::Train), whose name it has in JSON, but each block saves its attention's
    /// output and does not attend again.
    #[serde(rename = "train")]
    TrainSavingAttention,
}

/// How much one block's heads attend to, and how far their selections reach.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BlockLoad {
    /// `None` when the block is dense.
    densities: Option<Vec<f64>>,
    spreads: Vec<Spread>,
}

/// For each head, the m for which an HP group wants 1 - (1 - density)^m of the remote keys.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Spread {
    hp_groups: usize,
    order: Order,
    heads: Vec<f64>,
}

impl BlockLoad {
    /// A block that attends to every key.
    pub fn dense() -> Self {
        Self::default()
    }

    /// `densities` has each head's share of selected keys, without the tail.
    pub fn sparse(densities: Vec<f64>) -> Self {
        Self::dense().with_densities(Some(densities))
    }

    /// Other densities, or none for dense attention. What was measured is scaled to them.
    #[must_use]
    pub fn with_densities(self, densities: Option<Vec<f64>>) -> Self {
        Self { densities, ..self }
    }

    /// Each head's share of selected keys; `None` when the block is dense.
    pub fn densities(&self) -> Option<&[f64]> {
        self.densities.as_deref()
    }

    /// Records the unions of a selection that was made at this block's densities.
    pub fn measure(&mut self, demand: &Demand) -> Result<(), Error> {
        let densities = self.densities.as_deref().unwrap_or_default();
        if !demand.lines.is_multiple_of(densities.len()) {
            return Err(Error::Invalid(format!(
                "a demand of {} lines is not for a sparse block of {} heads",
                demand.lines,
                densities.len()
            )));
        }
        let missed = |share: f64| (1.0 - share.min(1.0 - 1e-6)).ln();
        let spread = |strategy: Strategy| Spread {
            hp_groups: strategy.sequence_ranks,
            order: strategy.order,
            heads: (demand
                .reach(strategy, densities.len())
                .into_iter()
                .zip(densities))
            .map(|(reach, density)| missed(reach) / missed(density.max(1e-6)))
            .collect(),
        };
        self.spreads = Strategy::all(demand.placement.ranks(), densities.len())
            .into_iter()
            .filter(|strategy| strategy.sequence_ranks > 1 && strategy.routing == Routing::Direct)
            .map(spread)
            .collect();
        Ok(())
    }

    pub(crate) fn is_assumed(&self) -> bool {
        self.densities.is_some() && self.spreads.is_empty()
    }

    /// Each head's load. A grid that was not measured takes the spread of the most similar one.
    pub(crate) fn loads(&self, job: &Job, strategy: Strategy) -> Vec<Load> {
        let distance = |spread: &&Spread| {
            let hp_groups = spread.hp_groups.abs_diff(strategy.sequence_ranks);
            (hp_groups, spread.order != strategy.order)
        };
        let measured = self.spreads.iter().min_by_key(distance);
        let tail = f64::from(job.grain.tail) / TAIL_RUN as f64;
        let load = |head: usize| {
            let density = self.densities().map_or(1.0, |densities| densities[head]);
            let spread = measured.map_or(ASSUMED_SPREAD, |spread| spread.heads[head]);
            let missed = (1.0 - density).powf(spread.max(1e-9));
            Load {
                heads: 1.0,
                density: (density + tail).min(1.0),
                reach: 1.0 - missed * (1.0 - tail),
            }
        };
        (0..job.model.heads).map(load).collect()
    }

    fn fits(&self, heads: usize) -> bool {
        let within = |values: &[f64], most: f64| {
            values.len() == heads && values.iter().all(|value| (0.0..=most).contains(value))
        };
        self.densities().is_none_or(|it| within(it, 1.0))
            && self.spreads.iter().all(|it| within(&it.heads, f64::MAX))
    }
}

/// A model, a sequence, and the GPUs that share it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Job {
    /// The model's sizes.
    pub model: Model,
    /// Tokens in a sequence.
    pub tokens: usize,
    /// All GPUs.
    pub gpus: usize,
    /// Copies of the model that work on other sequences; each has `gpus / replicas` ranks.
    pub replicas: usize,
    /// Sequences that one replica takes in a step.
    pub batch: usize,
    /// What a step does.
    pub work: Work,
    /// Whether weights, gradients and moments are shared out among all GPUs. Unset, they are once
    /// they would take over half of a GPU's memory.
    pub shard: Option<bool>,
    /// Unset, the blocks' matrices are counted, and all train with AdamW.
    pub storage: Option<Storage>,
    /// The most [`Strategy::remote_keys`] that a plan may have. Unset, only the cluster's memory limits them.
    pub remote_keys: Option<usize>,
    /// The sizes in which attention selects.
    pub grain: Grain,
    /// One for each block.
    pub blocks: Vec<BlockLoad>,
}

impl Job {
    /// Trains on one sequence a step, with every block dense.
    pub fn new(model: Model, tokens: usize, gpus: usize) -> Self {
        Self {
            model,
            tokens,
            gpus,
            replicas: 1,
            batch: 1,
            work: Work::default(),
            shard: None,
            storage: None,
            remote_keys: None,
            grain: Grain::default(),
            blocks: vec![BlockLoad::dense(); model.layers.min(256)],
        }
    }

    /// Ranks that share one sequence.
    pub(crate) fn ranks(&self) -> usize {
        self.gpus / self.replicas
    }

    /// The most tokens that `ranks` of them hold together.
    pub(crate) fn tokens_of(&self, ranks: usize) -> f64 {
        let span = self.grain.span();
        let spans = (self.tokens.div_ceil(span) * ranks).div_ceil(self.ranks());
        (spans * span).min(self.tokens) as f64
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        let model = self.model;
        check_count("layers", model.layers, 256)?;
        check_count("heads", model.heads, MAX_HEADS)?;
        check_count("values in a head", model.head_dim, 256)?;
        check_count("values in the feed-forward layer", model.ffn_dim, 1 << 17)?;
        check_count("tokens in a caption", model.text_tokens, 1 << 14)?;
        check_count("GPUs", self.gpus, MAX_RANKS)?;
        check_count("sequences in a batch", self.batch, 1 << 16)?;
        if !self.gpus.is_multiple_of(self.replicas) {
            return Err(Error::Invalid(format!(
                "{} GPUs do not divide among {} replicas",
                self.gpus, self.replicas
            )));
        }
        self.grain.check(self.grain.span())?;
        Placement::runs(self.tokens, self.grain.span(), self.ranks())?;
        if self.blocks.len() != model.layers || !self.blocks.iter().all(|it| it.fits(model.heads)) {
            return Err(Error::Invalid(format!(
                "the profile does not give {} blocks of {} heads densities from 0 to 1; is it \
                 another model's?",
                model.layers, model.heads
            )));
        }
        Ok(())
    }
}
