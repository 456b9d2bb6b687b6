//! A simulated training step on a cluster, without a model or a device.

use std::path::Path;

use burn::tensor::{DType, Device};
use dsv_dit::Dit;
use dsv_planner::{Job, Plan};

use crate::run::Run;
use crate::{Error, Event, Report, Settings, memory};

/// Plans a step of `tokens` on `gpus`. With `profile`, heads have the budgets that this run has
/// reached, and `settings` lie on top of its own. Without, all have the configured density.
pub fn plan(
    settings: &Settings,
    [tokens, gpus]: [usize; 2],
    profile: Option<&Path>,
    report: &mut Report,
) -> Result<Plan, Error> {
    let run = profile.map(Run::open).transpose()?;
    let config = match &run {
        Some(run) => settings.resolve_over(&run.settings()?)?,
        None => settings.resolve_for_clips(report)?,
    };
    let model = &config.model;
    let mut attention = config.attention.clone();
    if run.is_none() {
        attention.dense_steps = Some(0);
        attention.density.get_or_insert(attention.mean_density);
    }
    let mut attention = attention.init(
        model.layers,
        model.heads,
        model.head_dim,
        0,
        &Device::flex(),
    )?;
    if let Some(run) = &run {
        attention.restore(run.trained_checkpoint(report)?.attention()?)?;
        if (0..model.layers).all(|block| attention.budgets(block).is_none()) {
            report(Event::Note("every block of that run is still dense".into()));
        }
    }
    let mut job = Job::new(config.planned_model(), tokens, gpus);
    (job.replicas, job.batch) = (config.parallel.replicas, config.train.batch);
    job.shard = settings.get("parallel.shard")?;
    job.storage = Some(memory::storage::<Dit>(&config, DType::BF16)?);
    dsv_comm::describe(&attention, &mut job);
    Ok(dsv_planner::plan(&job, &config.parallel.cluster()?)?)
}
