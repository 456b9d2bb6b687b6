//! What each head does: its budget, its keys, and how far its output is from dense attention's.

use std::ops::Range;

use burn::tensor::{DType, Tensor, TensorData};
use dsv_kernels::{Density, Error, Selection};
use dsv_predictor::{Audit, Calibration, HeadProfile, Shards};
use serde::Serialize;

use crate::config::without_tail;
use crate::{Mode, SparseAttention};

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
    /// Recall less density, at the config's density: of the predictor, of mean pooling, and at best.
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

    /// The predictor's (recall - density) / (best recall - density), at the config's density
    /// whatever the block ran with. It is 1 when there is nothing to choose.
    pub fn skill(&self) -> f32 {
        self.share_of_best(self.gains[0])
    }

    /// The same with no predictor, for a group's mean query times a unit's mean key.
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
        let (run, tail) = (&self.run, self.run.pattern.tail_density());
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
        self.audit(block, [&q, &k, &v, &output], None)
    }

    /// [`measure_heads`](Self::measure_heads) on this rank's tokens, given its `output` too. Every
    /// rank gets the same result.
    #[doc(hidden)]
    pub fn measure_heads_across(
        &self,
        block: usize,
        [q, k, v]: [&Tensor<4>; 3],
        output: &Tensor<4>,
        shards: &dyn Shards,
    ) -> Result<Vec<HeadMeasurement>, Error> {
        let tensors = self.detached([q, k, v, output]);
        self.audit(block, tensors.each_ref(), Some(shards))
    }

    /// The keys of the group that holds the query `token`.
    pub fn attended_keys(
        &self,
        block: usize,
        token: usize,
        q: &Tensor<4>,
        k: &Tensor<4>,
    ) -> Result<AttendedKeys, Error> {
        self.keys_of(block, token, [q, k], None)
    }

    /// [`attended_keys`](Self::attended_keys) on this rank's tokens. Every rank gets the same result.
    #[doc(hidden)]
    pub fn attended_keys_across(
        &self,
        block: usize,
        token: usize,
        [q, k]: [&Tensor<4>; 2],
        shards: &dyn Shards,
    ) -> Result<AttendedKeys, Error> {
        self.keys_of(block, token, [q, k], Some(shards))
    }

    fn select_all_heads(
        &self,
        block: usize,
        [q, k]: [&Tensor<4>; 2],
        shards: Option<&dyn Shards>,
    ) -> Result<Option<Selection>, Error> {
        let heads: Vec<usize> = (0..self.run.heads).collect();
        match shards {
            None => self.selection(block, q, k),
            Some(shards) => self.select_across(block, &heads, [q, k], shards),
        }
    }

    fn audit(
        &self,
        block: usize,
        [q, k, v, output]: [&Tensor<4>; 4],
        shards: Option<&dyn Shards>,
    ) -> Result<Vec<HeadMeasurement>, Error> {
        let (run, predictor) = (&self.run, self.predictor(block)?);
        let audit = Audit::new([q, k], run.pattern, run.measuring_key(block), shards)?;
        let target = without_tail(run.config.target(), run.pattern);
        let rivals = audit.rivals(predictor, target)?;
        let (coverage, errors) = match self.select_all_heads(block, [q, k], shards)? {
            Some(selection) => (audit.coverage(&selection)?, audit.errors(v, output)?),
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

    fn keys_of(
        &self,
        block: usize,
        token: usize,
        [q, k]: [&Tensor<4>; 2],
        shards: Option<&dyn Shards>,
    ) -> Result<AttendedKeys, Error> {
        let (pattern, heads, [q, k]) = (self.run.pattern, self.run.heads, self.detached([q, k]));
        let [tokens, keys] = [&q, &k].map(|x| shards.map_or(x.dims()[2], Shards::tokens));
        if token >= tokens {
            return Err(Error::Shape(format!(
                "there is no query {token}: the sequence has {tokens}"
            )));
        }
        let (size, group, units) = (
            pattern.group(),
            token / pattern.group(),
            pattern.units(keys),
        );
        let queries = group * size..tokens.min((group + 1) * size);
        // Every group's list of single keys would take gigabytes.
        let (q, place) = match shards {
            Some(shards) => (q, shards.held(size).binary_search(&group)),
            None if self.run.config.mode == Mode::Window => (q, Ok(group)),
            None => (q.narrow(2, queries.start, queries.len()), Ok(0)),
        };
        let selection = self.select_all_heads(block, [&q, &k], shards)?;
        let mut chosen = vec![f32::from(selection.is_none()); heads * units];
        if let (Some(selection), Ok(place)) = (selection, place) {
            let lists = selection.to_lists()?;
            let of_heads = lists.chunks(pattern.groups(q.dims()[2]));
            for (chosen, lists) in chosen.chunks_mut(units).zip(of_heads) {
                lists[place].iter().for_each(|&unit| chosen[unit] = 1.0);
            }
        }
        if let Some(shards) = shards {
            let own = TensorData::new(chosen, [1, heads, units, 1]);
            let all = shards.sum(Tensor::from_data(own, (&q.device(), DType::F32)))?;
            chosen = all.into_data().iter().collect();
        }
        let unit = pattern.unit().keys();
        let keys_of = |chosen: &[f32]| (0..keys).filter(|key| chosen[key / unit] > 0.0).collect();
        Ok(AttendedKeys {
            queries,
            heads: chosen.chunks(units).map(keys_of).collect(),
        })
    }
}
