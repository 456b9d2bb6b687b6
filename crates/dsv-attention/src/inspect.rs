//! What each head does: its budget, its keys, and how far its output is from dense attention's.

use std::ops::Range;

use burn::tensor::{DType, Tensor, TensorData};
use dsv_kernels::{Density, Error};
use dsv_predictor::{Audit, Calibration, HeadProfile, OneRank, Shards};
use serde::Serialize;

use crate::SparseAttention;
use crate::config::without_tail;

/// What one block will do on the next step.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct BlockStatus {
    /// The dispatcher's decision.
    pub sparse: bool,
    /// Each head's budget with the tail, before it is rounded to whole units; 1 in a dense block.
    pub density: Vec<f32>,
    /// Each head's share of keys outside those that hold 90% of a query's attention. Empty until
    /// the profiler has seen the block.
    pub sparsity: Vec<f32>,
}

/// How one head compares with dense attention on one batch, over a sample of groups.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct HeadMeasurement {
    /// The share of the true attention on the selected keys.
    pub recall: f32,
    /// The share of keys attended to, with the tail's.
    pub density: f32,
    /// The norm of the output's difference from dense attention's, over the norm of the latter.
    pub error: f32,
    /// Recall less density, at the config's density: of the selector, of mean pooling, and at best.
    gains: [f32; 3],
}

impl HeadMeasurement {
    /// The mean over batches, heads or both. Its skills weigh each by what there was to gain.
    pub fn mean<'a>(all: impl IntoIterator<Item = &'a Self>) -> Self {
        let all: Vec<_> = all.into_iter().collect();
        let mean = |of: &dyn Fn(&Self) -> f32| {
            all.iter().map(|it| of(it)).sum::<f32>() / all.len().max(1) as f32
        };
        Self {
            recall: mean(&|it| it.recall),
            density: mean(&|it| it.density),
            error: mean(&|it| it.error),
            gains: [0, 1, 2].map(|rival| mean(&|it| it.gains[rival])),
        }
    }

    /// The selector's (recall - density) / (best recall - density), at the config's density
    /// whatever the block ran with. It is 1 when there is nothing to choose.
    pub fn skill(&self) -> f32 {
        self.share_of_best(self.gains[0])
    }

    /// The same for a group's mean query times a unit's mean key.
    pub fn pooled_skill(&self) -> f32 {
        self.share_of_best(self.gains[1])
    }

    fn share_of_best(&self, gain: f32) -> f32 {
        let best = self.gains[2];
        if best <= 1e-4 { 1.0 } else { gain / best }
    }
}

/// The keys that one group selects, for the batch's first item. Tokens count along the whole sequence.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct AttendedKeys {
    /// The group's queries.
    pub queries: Range<usize>,
    /// Each head's keys, ascending and without the tail; all of them in a dense block.
    pub heads: Vec<Vec<usize>>,
}

impl SparseAttention {
    /// Each block's decision and budgets for the next step. It reads nothing from the device.
    pub fn status(&self) -> Vec<BlockStatus> {
        let run = &self.run;
        let tail = self.run.pattern.tail_density();
        let blocks = run.plan.iter().zip(run.schedule.profile.blocks());
        blocks
            .map(|(plan, profile)| BlockStatus {
                sparse: plan.is_some(),
                density: match plan {
                    Some(plan) => plan.iter().map(|it| (it.get() + tail).min(1.0)).collect(),
                    None => vec![1.0; run.heads],
                },
                sparsity: profile.iter().map(HeadProfile::sparsity).collect(),
            })
            .collect()
    }

    /// The density below which the dispatcher runs a block sparse, once it is pinned or timed.
    pub fn sparse_below(&self) -> Option<Density> {
        let timed = self.run.schedule.calibration.map(Calibration::limit);
        self.run.config.sparse_below.or(timed)
    }

    /// [`measure`](Self::measure) for each head, with its output's error and its skill.
    pub fn measure_heads(
        &self,
        block: usize,
        q: &Tensor<4>,
        k: &Tensor<4>,
        v: &Tensor<4>,
    ) -> Result<Vec<HeadMeasurement>, Error> {
        let [q, k, v] = self.detached([q, k, v]);
        let output = self.attend(block, q.clone(), k.clone(), v.clone())?;
        self.measure_heads_on(block, [&q, &k, &v], &output, &OneRank)
    }

    /// [`measure_heads`](Self::measure_heads) on this rank's tokens, given its `output` too. Every
    /// rank gets the same result.
    pub fn measure_heads_on(
        &self,
        block: usize,
        [q, k, v]: [&Tensor<4>; 3],
        output: &Tensor<4>,
        shards: &dyn Shards,
    ) -> Result<Vec<HeadMeasurement>, Error> {
        let run = &self.run;
        let [q, k, v, output] = self.detached([q, k, v, output]);
        let selection = self.select_on(block, &self.all_heads(), [&q, &k], shards)?;
        let audit = Audit::new([&q, &k], run.pattern, run.measuring_key(block), shards)?;
        let target = without_tail(run.config.target(), run.pattern);
        let own = self.observation(block, audit.sample(), [&q, &k], shards)?;
        let rivals = audit.rivals(&own, target)?;
        let (coverage, errors) = match selection {
            Some(selection) => (audit.coverage(&selection)?, audit.errors(&v, &output)?),
            None => (vec![[1.0; 2]; run.heads], vec![0.0; run.heads]),
        };
        let heads = coverage.into_iter().zip(errors).zip(rivals);
        Ok(heads
            .map(|(([recall, density], error), rivals)| HeadMeasurement {
                recall,
                density,
                error,
                gains: rivals.map(|recall| recall - target.get()),
            })
            .collect())
    }

    /// The keys of the group that holds the query `token`.
    pub fn attended_keys(
        &self,
        block: usize,
        token: usize,
        q: &Tensor<4>,
        k: &Tensor<4>,
    ) -> Result<AttendedKeys, Error> {
        self.attended_keys_on(block, token, [q, k], &OneRank)
    }

    /// [`attended_keys`](Self::attended_keys) on this rank's tokens. Every rank gets the same result.
    pub fn attended_keys_on(
        &self,
        block: usize,
        token: usize,
        [q, k]: [&Tensor<4>; 2],
        shards: &dyn Shards,
    ) -> Result<AttendedKeys, Error> {
        self.check_block(block)?;
        let (pattern, heads) = (self.run.pattern, self.run.heads);
        let mut groups = self.held_groups([q, k], shards);
        let [tokens, keys] = groups.tokens;
        if token >= tokens {
            return Err(Error::Shape(format!(
                "there is no query {token}: the sequence has {tokens}"
            )));
        }
        let size = pattern.group();
        let group = token / pattern.group();
        let units = pattern.units(keys);
        let queries = group * size..tokens.min((group + 1) * size);
        // Every group's list of single keys would take gigabytes, so each rank selects for one.
        let place = groups.indices.binary_search(&group);
        let first = place.unwrap_or(0) * size;
        groups.indices = vec![groups.indices[first / size]];
        let q = q.clone().narrow(2, first, size.min(q.dims()[2] - first));
        let select =
            |budgets| self.select(block, &self.all_heads(), budgets, [&q, k], &groups, shards);
        let selection = self.budgets(block).map(select).transpose()?;
        let mut chosen = vec![f32::from(selection.is_none()); heads * units];
        if let (Some(selection), Ok(_)) = (selection, place) {
            for (chosen, list) in chosen.chunks_mut(units).zip(selection.to_lists()?) {
                list.into_iter().for_each(|unit| chosen[unit] = 1.0);
            }
        }
        let own = TensorData::new(chosen, [1, heads, units, 1]);
        let all = shards.sum(Tensor::from_data(own, (&self.run.device, DType::F32)))?;
        let chosen: Vec<f32> = all.into_data().iter().collect();
        let unit = pattern.unit().keys();
        let keys_of = |chosen: &[f32]| (0..keys).filter(|key| chosen[key / unit] > 0.0).collect();
        Ok(AttendedKeys {
            queries,
            heads: chosen.chunks(units).map(keys_of).collect(),
        })
    }
}
