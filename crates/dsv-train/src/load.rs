//! Makes a config's pipeline on this rank: with a run's weights, or with those that it starts from.

use std::path::Path;
use std::sync::Arc;

use dsv_comm::Context;
use dsv_dit::BlockModel;
use dsv_layers::LayerPath;
use dsv_pipeline::{Encoders, Pipeline, WeightSharding};
use dsv_planner::Work;

use crate::checkpoint::Checkpoint;
use crate::config::{Config, Weights};
use crate::device::ComputeDevice;
use crate::run::Run;
use crate::{Error, Event, Ranks, Report, Settings, base, encoders};

/// Without a `checkpoint`, the weights are those of a new run.
pub(crate) fn pipeline<M: BlockModel>(
    config: &Config,
    encoders: Encoders,
    compute: &ComputeDevice,
    checkpoint: Option<(&Checkpoint, Weights)>,
    work: Work,
    ranks: &Ranks,
    report: &mut Report,
) -> Result<Pipeline<M>, Error> {
    let dit = config.dit();
    let device = &compute.device;
    report(Event::Note(format!(
        "device {compute}, kernel path: {}; layers: {}",
        dsv_attention::kernel_path(device),
        LayerPath::of(device)
    )));
    report(Event::Note(format!(
        "model of {} layers and {} heads of {}, {} parameters; size {}, {} tokens",
        dit.layers,
        dit.heads,
        dit.head_dim,
        M::skeleton(&dit, device)?.num_params(),
        config.data.size,
        encoders.order(config.data.size)?.positions().len()
    )));
    let context = context(config, work, ranks, report)?;
    let mut attention =
        config
            .attention
            .init(dit.layers, dit.heads, dit.head_dim, config.seed, device)?;
    let shards = ranks.group().filter(|_| config.parallel.shard);
    let sharding = WeightSharding::new(dit, device, shards)?;
    let local = match checkpoint {
        Some((checkpoint, weights)) => {
            attention.restore(checkpoint.attention()?)?;
            checkpoint.model(config, weights, &sharding)?
        }
        None => base::first_model(config, &mut attention, &sharding, report)?,
    };
    let mut pipeline = Pipeline::new(sharding.hold(local), attention, encoders, config.data.size)?;
    pipeline.dtype = config.dtype(device);
    pipeline.context = context.map(Arc::new);
    Ok(pipeline)
}

fn context(
    config: &Config,
    work: Work,
    ranks: &Ranks,
    report: &mut Report,
) -> Result<Option<Context>, Error> {
    let Some(group) = ranks.group() else {
        return Ok(None);
    };
    let parallel = &config.parallel;
    let settings = parallel.context(group.ranks(), work)?;
    let context = Context::new(group, config.planned_model(), settings)?;
    let weights = if parallel.shard {
        "sharded"
    } else {
        "whole on each"
    };
    report(Event::Note(format!(
        "{} ranks, {} to a sequence; weights {weights}",
        group.ranks(),
        group.ranks() / parallel.replicas,
    )));
    Ok(Some(context))
}

/// A run's newest weights.
pub(crate) struct Trained<M> {
    pub config: Config,
    pub pipeline: Pipeline<M>,
    pub step: u64,
}

impl<M: BlockModel> Trained<M> {
    /// `settings` lie on top of the run's own.
    pub fn open(
        run: &Path,
        settings: &Settings,
        ranks: &Ranks,
        report: &mut Report,
    ) -> Result<Self, Error> {
        let run = Run::open(run)?;
        let config = settings.resolve_over(&run.settings()?)?;
        config.check_architecture::<M>()?;
        let checkpoint = run.trained_checkpoint(report)?;
        let step = checkpoint.progress.step;
        let compute = ranks.open(&config)?;
        ranks.agree(&format!("the checkpoint of step {step}"))?;
        let encoders = ranks.leader_first(|| encoders::open(&config, &compute.device, report))?;
        let saved = Some((&checkpoint, config.weights));
        Ok(Self {
            pipeline: pipeline(
                &config,
                encoders,
                &compute,
                saved,
                Work::Sample,
                ranks,
                report,
            )?,
            config,
            step,
        })
    }
}
