//! All that a model needs around it to run on one rank: encoders, a device and attention.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use burn::tensor::{DType, Device};
use dsv_attention::SparseAttention;
use dsv_comm::Context;
use dsv_data::Size;
use dsv_dit::{BlockModel, Rope};
use dsv_layers::LayerPath;
use dsv_planner::Work;

use crate::checkpoint::Checkpoint;
use crate::config::{Config, Weights};
use crate::device::ComputeDevice;
use crate::encoders::Encoders;
use crate::ranks::{ShardedModel, WeightSharding};
use crate::run::Run;
use crate::{Error, Event, Ranks, Report, Settings, base};

pub(crate) struct Network {
    pub config: Config,
    pub encoders: Arc<Encoders>,
    pub device: Device,
    /// What the model computes in.
    pub dtype: DType,
    pub attention: SparseAttention,
    /// Present when there are several ranks.
    pub context: Option<Context>,
    /// For this rank's tokens at each size and group size that has been used.
    pub ropes: RefCell<BTreeMap<(Size, usize), Rope>>,
}

impl Network {
    /// Also gives the model, from `checkpoint` or else as a new run starts.
    pub fn new<M: BlockModel>(
        config: Config,
        encoders: Encoders,
        (compute, ranks, work): (&ComputeDevice, &Ranks, Work),
        checkpoint: Option<(&Checkpoint, Weights)>,
        report: &mut Report,
    ) -> Result<(Self, ShardedModel<M>), Error> {
        let (dit, device) = (config.dit(), compute.device.clone());
        report(Event::Note(format!(
            "device {compute}, kernel path: {}; layers: {}",
            dsv_attention::kernel_path(&device),
            LayerPath::of(&device)
        )));
        report(Event::Note(format!(
            "model of {} layers and {} heads of {}, {} parameters; size {}, {} tokens",
            dit.layers,
            dit.heads,
            dit.head_dim,
            M::skeleton(&dit, &device)?.num_params(),
            config.data.size,
            encoders.tokens(config.data.size)
        )));
        let (parallel, mut context) = (&config.parallel, None);
        if let Some(group) = ranks.group() {
            let (model, settings) = (
                config.planned_model(),
                parallel.context(group.ranks(), work)?,
            );
            context = Some(Context::new(group, model, settings)?);
            report(Event::Note(format!(
                "{} ranks, {} to a sequence; weights {}",
                group.ranks(),
                group.ranks() / parallel.replicas,
                if parallel.shard {
                    "sharded"
                } else {
                    "whole on each"
                }
            )));
        }
        let sharding = WeightSharding::new(
            dit.clone(),
            &device,
            ranks.group().filter(|_| parallel.shard),
        )?;
        let mut attention =
            config
                .attention
                .init(dit.layers, dit.heads, dit.head_dim, config.seed, &device)?;
        let local = match checkpoint {
            Some((checkpoint, weights)) => {
                attention.restore(checkpoint.attention()?)?;
                checkpoint.model(&config, weights, &sharding)?
            }
            None => base::first_model(&config, &mut attention, &sharding, report)?,
        };
        let network = Self {
            dtype: compute.dtype(&config.attention),
            config,
            encoders: Arc::new(encoders),
            device,
            attention,
            context,
            ropes: RefCell::default(),
        };
        Ok((network, ShardedModel { local, sharding }))
    }

    /// Whether any block selects its keys.
    pub fn is_sparse(&self) -> bool {
        self.attention.status().iter().any(|block| block.sparse)
    }

    /// A copy of `attention`, told where the tokens of a clip of this size lie.
    pub fn attention_at(&self, attention: &SparseAttention, size: Size) -> SparseAttention {
        let mut attention = attention.clone();
        attention.set_positions(self.encoders.orders[&size].positions());
        attention
    }

    /// A run's newest weights and their step, with `settings` on top of the run's own.
    pub fn load<M: BlockModel>(
        run: &std::path::Path,
        settings: &Settings,
        ranks: &Ranks,
        report: &mut Report,
    ) -> Result<(Self, ShardedModel<M>, u64), Error> {
        let run = Run::open(run)?;
        let config = settings.resolve_over(&run.settings()?)?;
        config.check_architecture::<M>()?;
        let checkpoint = run.trained_checkpoint(report)?;
        let (step, compute) = (checkpoint.progress.step, ranks.open(&config)?);
        ranks.agree(&format!("the checkpoint of step {step}"))?;
        let encoders = ranks.leader_first(|| Encoders::open(&config, &compute.device, report))?;
        let (saved, place) = (
            Some((&checkpoint, config.weights)),
            (&compute, ranks, Work::Sample),
        );
        let (network, model) = Self::new(config, encoders, place, saved, report)?;
        Ok((network, model, step))
    }
}
