//! Keeps the plans up with the budgets and the measured unions. Only a sequence's first rank does
//! this, and it tells the others, so that no rounding can make them disagree.

use dsv_attention::SparseAttention;
use dsv_planner::{BlockLoad, BlockPlan, Demand, Job, deal_heads, plan};
use serde::{Deserialize, Serialize};

use crate::attention::grain;
use crate::context::load;
use crate::{ContextConfig, Error};

/// The change in any head's density, as a share of it, that calls for a new plan.
const REPLAN_DRIFT: f64 = 0.1;

/// The same for measuring a block's union again, and the most steps between two measurements.
const REMEASURE_DRIFT: f64 = 0.3;
const REMEASURE_STEPS: u64 = 100;

/// Plans that are kept: for buckets of several sizes, and for dense evaluations in between.
const KEPT: usize = 32;

/// What every rank needs to know for a step.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Orders {
    pub plans: Vec<BlockPlan>,
    /// The blocks whose unions are to be measured when they are observed.
    pub measure: Vec<bool>,
}

#[derive(Debug, Default)]
pub(crate) struct Planning {
    pub step: u64,
    /// For each block, its last measurement and the step of that.
    measured: Vec<Option<(BlockLoad, u64)>>,
    kept: Vec<(Job, Vec<BlockPlan>)>,
}

impl Planning {
    /// `job` has the blocks' densities.
    pub fn orders(&mut self, mut job: Job, config: &ContextConfig) -> Result<Orders, Error> {
        let ranks = job.gpus / job.replicas;
        let heads = job.model.heads;
        if let Some(strategy) = config.strategy {
            let deal = |block: &BlockLoad| {
                let loads = block.densities().map_or(vec![1.0; heads], <[f64]>::to_vec);
                Ok(BlockPlan::new(
                    strategy,
                    deal_heads(&loads, strategy.head_ranks)?,
                ))
            };
            return Ok(Orders {
                plans: job.blocks.iter().map(deal).collect::<Result<_, Error>>()?,
                measure: vec![false; job.blocks.len()],
            });
        }
        self.measured.resize(job.blocks.len(), None);
        let mut measure = Vec::new();
        for (block, measured) in job.blocks.iter_mut().zip(&self.measured) {
            let fresh = measured.as_ref().is_some_and(|(then, step)| {
                self.step < step + REMEASURE_STEPS && is_near(then, block, REMEASURE_DRIFT)
            });
            measure.push(ranks > 1 && block.densities().is_some() && !fresh);
            if let Some((then, _)) = measured {
                *block = then
                    .clone()
                    .with_densities(block.densities().map(<[f64]>::to_vec));
            }
        }
        let serves = |(then, _): &&(Job, _)| {
            let mut blocks = then.blocks.iter().zip(&job.blocks);
            (then.tokens, then.batch, then.grain) == (job.tokens, job.batch, job.grain)
                && blocks.all(|(then, now)| is_near(then, now, REPLAN_DRIFT))
        };
        if let Some((_, plans)) = self.kept.iter().find(serves) {
            let plans = plans.clone();
            return Ok(Orders { plans, measure });
        }
        let blocks = plan(&job, &config.cluster)?.blocks;
        let plans: Vec<_> = blocks.into_iter().map(|block| block.plan).collect();
        self.kept.truncate(KEPT - 1);
        self.kept.insert(0, (job, plans.clone()));
        Ok(Orders { plans, measure })
    }

    /// Notes the `demand` of a block that has the densities of `load`.
    pub fn record(
        &mut self,
        block: usize,
        mut load: BlockLoad,
        demand: &Demand,
    ) -> Result<(), Error> {
        load.measure(demand)?;
        self.measured[block] = Some((load, self.step));
        self.kept.clear();
        Ok(())
    }
}

/// Gives `job` the budgets and the pattern that `attention` would use on its next step.
pub fn describe(attention: &SparseAttention, job: &mut Job) {
    job.grain = grain(attention.pattern());
    job.blocks = (0..job.blocks.len())
        .map(|it| load(attention, it))
        .collect();
}

fn is_near(then: &BlockLoad, now: &BlockLoad, drift: f64) -> bool {
    match (then.densities(), now.densities()) {
        (Some(then), Some(now)) => then
            .iter()
            .zip(now)
            .all(|(a, b)| (a - b).abs() <= drift * a),
        (then, now) => then.is_none() && now.is_none(),
    }
}
