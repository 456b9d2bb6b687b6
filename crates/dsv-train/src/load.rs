//! Makes a config's pipeline on this rank: with a run's weights, or with those that it starts from.

use std::sync::Arc;

use burn::tensor::{Tensor, TensorData};
use dsv_attention::SparseAttention;
use dsv_comm::Context;
use dsv_dit::{BlockModel, Parameters};
use dsv_layers::{LayerPath, has_fp8};
use dsv_pipeline::{Adapter, Encoders, Pipeline, ShardedModel, Storage, WeightSharding};
use dsv_planner::Work;

use crate::base::{Origin, adapters, predictors};
use crate::checkpoint::Checkpoint;
use crate::config::{Config, Weights};
use crate::device::ComputeDevice;
use crate::{DeviceChoice, Error, Event, Ranks, Report};

/// Where a model's weights come from.
#[derive(Clone, Copy)]
pub(crate) enum Start<'a> {
    Random,
    Base(&'a Origin),
    Saved(&'a Checkpoint, Weights),
}

impl Start<'_> {
    fn read(self, name: &str) -> Result<TensorData, String> {
        match self {
            Self::Random => Err("a preset has no weights to freeze or to adapt".into()),
            Self::Base(origin) => (origin.read)(name),
            Self::Saved(checkpoint, weights) => checkpoint.weight(name, weights),
        }
    }
}

/// What a model is loaded for, and where.
pub(crate) struct Loading<'a> {
    pub config: &'a Config,
    pub compute: &'a ComputeDevice,
    pub ranks: &'a Ranks,
    pub work: Work,
    /// The first so many blocks keep their frozen matrices on the host.
    pub streamed: usize,
    /// What a step's memory leaves for the keys of other ranks, in units of this rank's own.
    pub remote_keys: Option<usize>,
}

impl Loading<'_> {
    pub fn pipeline<M: BlockModel>(
        &self,
        encoders: Arc<Encoders>,
        start: Start,
        report: &mut Report,
    ) -> Result<Pipeline<M>, Error> {
        let Self {
            config, compute, ..
        } = self;
        let dit = config.dit();
        let device = &compute.device;
        let fp8 = match (dit.fp8, has_fp8(device)) {
            (false, _) => "",
            (true, true) => ", in FP8",
            (true, false) => ", not in FP8, which needs an Ada or Hopper GPU or later",
        };
        report(Event::Note(format!(
            "device {compute}, kernel path: {}; layers: {}{fp8}",
            dsv_attention::kernel_path(device),
            LayerPath::of(device)
        )));
        let size = match self.work {
            Work::Sample => config.sample.size.unwrap_or(config.data.size),
            _ => config.data.size,
        };
        let tokens = encoders.order(size)?.positions().len();
        report(Event::Note(format!(
            "model of {} layers and {} heads of {}, {} parameters; size {size}, {tokens} tokens",
            dit.layers,
            dit.heads,
            dit.head_dim,
            M::skeleton(&dit, device)?.num_params()
        )));
        let context = self.context(report)?;
        let attention = self.attention(start, report)?;
        let model = self
            .model(start, report)
            .map_err(|error| match (error, start) {
                (Error::Model(error), Start::Saved(checkpoint, _)) => {
                    Error::file(checkpoint.path(), error)
                }
                (error, _) => error,
            })?;
        let mut pipeline = Pipeline::new(model, attention, encoders, size)?;
        pipeline.dtype = config.dtype(device);
        pipeline.context = context.map(Arc::new);
        Ok(pipeline)
    }

    /// A GPU's pool has pages of its largest tensor's size. That is the feed-forward layer's, and Wan
    /// 14B's would hold 2.7 of the others. So a LoRA or streamed run first shows it a whole number of them.
    pub fn size_pages(&self, tokens: usize) {
        let (dit, device) = (self.config.dit(), &self.compute.device);
        let is_short = self.streamed > 0 || self.config.lora.is_on();
        if !is_short || self.compute.kind != DeviceChoice::Cuda || self.ranks.count() > 1 {
            return;
        }
        let values = self.config.train.batch * tokens * dit.ffn_dim.next_multiple_of(dit.width());
        drop(Tensor::<1>::empty(
            [values],
            (device, self.config.dtype(device)),
        ));
    }

    fn attention(&self, start: Start, report: &mut Report) -> Result<SparseAttention, Error> {
        let mut attention = self.config.new_attention(&self.compute.device)?;
        match start {
            Start::Random => {}
            Start::Saved(checkpoint, _) => attention.restore(checkpoint.attention()?)?,
            Start::Base(origin) => {
                let saved = origin.predictors.clone();
                let found = match saved.map(|saved| predictors::adopt(&mut attention, saved)) {
                    _ if !self.config.attention.learns() => "",
                    Some(true) => ", with its predictors",
                    Some(false) => {
                        "; its predictors are of another size, so new ones are initialised"
                    }
                    None => "; it has no predictors, so new ones are initialised",
                };
                if self.work != Work::Sample {
                    report(Event::Note(format!(
                        "starting from {}{found}",
                        origin.source
                    )));
                }
            }
        }
        Ok(attention)
    }

    fn model<M: BlockModel>(
        &self,
        start: Start,
        report: &mut Report,
    ) -> Result<ShardedModel<M>, Error> {
        let config = self.config;
        let shards = self.ranks.group().filter(|_| config.parallel.shard);
        let mut sharding = WeightSharding::<M>::new(config.dit(), &self.compute.device, shards)?;
        sharding.dtype = config.dtype(&self.compute.device);
        let sampling = self.work == Work::Sample;
        let added: Vec<(Adapter, f32)> = match sampling {
            true => adapters::for_sampling(config, report)?,
            false => Vec::new(),
        };
        let read = |name: &str| {
            added
                .iter()
                .try_fold(start.read(name)?, |sum, (adapter, strength)| {
                    adapter
                        .add_to(name, sum, *strength)
                        .map_err(|error| error.to_string())
                })
        };
        let mut model: ShardedModel<M> = match start {
            Start::Random if added.is_empty() => sharding.hold(sharding.random(config.seed)?),
            _ if sampling || config.lora.is_on() => self.frozen(&sharding, read)?,
            _ => sharding.hold(sharding.load(read)?),
        };
        if config.lora.is_on() {
            let adapted = config.lora.apply(model.local, config.seed)?;
            model.local = match start {
                Start::Saved(..) => adapted.reload(|name| start.read(name))?,
                _ => adapters::continued(adapted, config)?,
            };
        }
        Ok(model)
    }

    /// A model whose blocks' matrices never train.
    pub fn frozen<M: BlockModel>(
        &self,
        sharding: &WeightSharding<M>,
        read: impl FnMut(&str) -> Result<TensorData, String>,
    ) -> Result<ShardedModel<M>, Error> {
        let Self {
            config, compute, ..
        } = self;
        let storage = config.storage(config.dtype(&compute.device));
        if storage != Storage::F32 && compute.kind == DeviceChoice::Wgpu {
            return Err(Error::Device(format!(
                "{compute} holds frozen weights only in f32; leave the setting frozen out"
            )));
        }
        Ok(sharding.load_frozen(read, storage, self.streamed)?)
    }

    fn context(&self, report: &mut Report) -> Result<Option<Context>, Error> {
        let Some(group) = self.ranks.group() else {
            return Ok(None);
        };
        let parallel = &self.config.parallel;
        let mut settings = parallel.context(group.ranks(), self.work)?;
        settings.remote_keys = self.remote_keys;
        let context = Context::new(group, self.config.planned_model(), settings)?;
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
}
