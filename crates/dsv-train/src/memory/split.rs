//! A config as the planner of splits sees it, and the memory that its choice will take.

use burn::tensor::Device;
use dsv_attention::SparseAttention;
use dsv_planner::{Job, Work};

use crate::Error;
use crate::config::Config;

/// Attention past stage 1, with every head at the configured density.
pub(crate) fn unprofiled(config: &Config) -> Result<SparseAttention, Error> {
    let mut config = config.clone();
    let attention = &mut config.attention;
    attention.dense_steps = Some(0);
    attention.density.get_or_insert(attention.mean_density);
    config.new_attention(&Device::flex())
}

/// A step with the budgets of `attention`, in which recomputed blocks save their attention.
pub(crate) fn job(config: &Config, attention: &SparseAttention, [tokens, gpus]: [usize; 2]) -> Job {
    let mut job = Job::new(config.planned_model(), tokens, gpus);
    (job.replicas, job.batch) = (config.parallel.replicas, config.train.batch);
    job.work = Work::TrainSavingAttention;
    dsv_comm::describe(attention, &mut job);
    job
}

/// The [`dsv_planner::Strategy::remote_keys`] with which a run's sparse steps will start.
pub(super) fn remote_keys(config: &Config, tokens: usize, ranks: usize) -> Result<usize, Error> {
    let parallel = &config.parallel;
    if ranks == parallel.replicas {
        return Ok(0);
    } else if let Some(fixed) = parallel.strategy(ranks) {
        return Ok(fixed.remote_keys());
    }
    let mut job = job(config, &unprofiled(config)?, [tokens, ranks]);
    job.shard = Some(parallel.shard);
    let blocks = dsv_planner::plan(&job, &parallel.cluster()?)?.blocks;
    let each = blocks.iter().map(|it| it.plan.strategy.remote_keys());
    Ok(each.max().unwrap_or(0))
}
