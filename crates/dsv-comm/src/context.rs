//! A model's attention across ranks, from step to step.

mod heads;
#[cfg(test)]
mod tests;

use std::sync::{Mutex, MutexGuard, PoisonError};

use dsv_attention::{SparseAttention, StepReport};
use dsv_planner::{
    BlockLoad, BlockPlan, Cluster, Job, Kind, Layout, Model, Placement, Strategy, Work,
};

use crate::attention::{SpGroup, grain};
use crate::planning::{Orders, Planning, describe};
use crate::{Error, Group, Split};

/// How a run is spread over its ranks.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ContextConfig {
    /// Copies of the model that work on other sequences. Each is a run of neighbouring ranks.
    pub replicas: usize,
    /// The part of a video that a rank owns.
    pub layout: Layout,
    /// One strategy for all blocks, in place of the planner's choice. Heads are still dealt by load.
    pub strategy: Option<Strategy>,
    /// The hardware that plans are made for.
    pub cluster: Cluster,
    /// The kind of step that plans are made for.
    pub work: Work,
    /// Whether plans take the weights to be sharded.
    pub sharded: bool,
    /// The most [`Strategy::remote_keys`] that a plan may have, if the memory is known.
    pub remote_keys: Option<usize>,
}

impl Default for ContextConfig {
    fn default() -> Self {
        Self {
            replicas: 1,
            layout: Layout::default(),
            strategy: None,
            cluster: Cluster::default(),
            work: Work::default(),
            sharded: false,
            remote_keys: None,
        }
    }
}

/// One rank's share in a model's attention.
#[derive(Debug)]
pub struct Context {
    all: Group,
    sequence: Group,
    model: Model,
    config: ContextConfig,
    planning: Mutex<Planning>,
}

impl Context {
    /// For the ranks of `all`.
    pub fn new(all: &Group, model: Model, config: ContextConfig) -> Result<Self, Error> {
        if !all.ranks().is_multiple_of(config.replicas) {
            return Err(Error::Invalid(format!(
                "{} ranks do not divide among {} replicas",
                all.ranks(),
                config.replicas
            )));
        }
        let each = all.ranks() / config.replicas;
        if let Some(strategy) = config.strategy {
            BlockPlan::even(strategy, 1).check(each, 1)?;
        }
        let first = all.rank() / each * each;
        Ok(Self {
            all: all.clone(),
            sequence: all.subgroup(&(first..first + each).collect::<Vec<_>>())?,
            model,
            config,
            planning: Mutex::default(),
        })
    }

    /// The index of this rank's replica.
    pub fn replica(&self) -> usize {
        self.all.rank() / self.sequence.ranks()
    }

    /// The ranks of this replica.
    pub fn sequence(&self) -> &Group {
        &self.sequence
    }

    /// Places the tokens at `positions`, and plans for the present budgets of `attention` and a
    /// `batch` of such sequences. All ranks of a replica call it before each step, evaluation or
    /// sample. A plan is kept until a density moves by a tenth or a union is measured again.
    pub fn split<'a>(
        &'a self,
        attention: &'a SparseAttention,
        positions: &[[u32; 3]],
        batch: usize,
    ) -> Result<Split<'a>, Error> {
        let group = &self.sequence;
        let config = &self.config;
        let grain = grain(attention.pattern());
        let placement = Placement::new(positions, grain.span(), group.ranks(), config.layout)?;
        let orders = (group.rank() == 0).then(|| {
            let mut job = Job::new(self.model, positions.len(), self.all.ranks());
            (job.replicas, job.batch) = (config.replicas, batch);
            (job.work, job.shard) = (config.work, Some(config.sharded));
            job.remote_keys = config.remote_keys;
            describe(attention, &mut job);
            let orders = self.planning().orders(job, config);
            orders.map_err(|error| error.to_string())
        });
        let orders = serde_json::to_vec(&orders).expect("plans are plain data");
        let orders: Result<Orders, String> =
            serde_json::from_slice(&group.broadcast_bytes(&orders)?)
                .unwrap_or_else(|error| Err(format!("rank 0's plan cannot be read: {error}")));
        Ok(Split {
            context: self,
            attention,
            orders: orders.map_err(Error::Invalid)?,
            sp_group: SpGroup {
                group: group.clone(),
                placement,
                kind: Kind::Learning,
            },
        })
    }

    /// Ends a training step on all ranks, in place of `attention.end_step()`. Their predictors and
    /// profiles learn from every replica's batch, and stay equal.
    pub fn end_step(&self, attention: &mut SparseAttention) -> Result<StepReport, Error> {
        self.planning().step += 1;
        let all = &self.all;
        let mean = |x| Ok(all.sum::<1>(Kind::Learning, x)? / all.ranks() as f32);
        match all.ranks() {
            1 => attention.end_step(),
            _ => attention.end_step_across(&mean),
        }
        .map_err(|error| all.explain(error))
    }

    pub(crate) fn planning(&self) -> MutexGuard<'_, Planning> {
        self.planning.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) fn load(attention: &SparseAttention, block: usize) -> BlockLoad {
    attention
        .budgets(block)
        .map_or_else(BlockLoad::dense, |it| {
            BlockLoad::sparse(it.iter().map(|budget| budget.get().into()).collect())
        })
}
