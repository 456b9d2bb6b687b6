//! A model together with all that it needs to run on one device.

use std::collections::BTreeMap;
use std::sync::Arc;

use burn::tensor::{DType, Device, Tensor};
use dsv_attention::SparseAttention;
use dsv_data::Size;
use dsv_dit::{Dit, Rope, SelfAttention};
use dsv_kernels::layers::LayerPath;

use crate::checkpoint::Checkpoint;
use crate::config::{Config, Weights};
use crate::device::Found;
use crate::encoders::Encoders;
use crate::run::Run;
use crate::{Error, Event, Report, Settings, base};

pub(crate) struct Network {
    pub config: Config,
    pub encoders: Arc<Encoders>,
    pub device: Device,
    /// What the model computes in.
    pub dtype: DType,
    pub model: Dit,
    pub attention: SparseAttention,
    /// For each bucket.
    pub ropes: BTreeMap<Size, Rope>,
}

impl Network {
    /// Starts from `checkpoint`, or else as a new run does.
    pub fn new(
        config: Config,
        encoders: Encoders,
        found: &Found,
        checkpoint: Option<(&Checkpoint, Weights)>,
        report: &mut Report,
    ) -> Result<Self, Error> {
        let (dit, device) = (config.dit(), found.device.clone());
        report(Event::Note(format!(
            "device {found}, kernel path: {}; layers: {}",
            dsv_attention::kernel_path(&device),
            LayerPath::of(&device)
        )));
        report(Event::Note(format!(
            "model of {} layers and {} heads of {}, {} parameters; size {}, {} tokens",
            dit.layers,
            dit.heads,
            dit.head_dim,
            Dit::parameter_count(&dit)?,
            config.data.size,
            encoders.tokens(config.data.size)
        )));
        let mut attention =
            config
                .attention
                .init(dit.layers, dit.heads, dit.head_dim, config.seed, &device)?;
        let model = match checkpoint {
            Some((checkpoint, weights)) => {
                attention.restore(checkpoint.attention()?)?;
                checkpoint.model(&config, weights, &device)?
            }
            None => base::first_model(&config, &mut attention, &device, report)?,
        };
        let ropes = encoders.orders.iter();
        let ropes = ropes
            .map(|(&size, order)| (size, Rope::new(order.positions(), dit.head_dim, &device)))
            .collect();
        Ok(Self {
            dtype: found.dtype(&config.attention),
            config,
            encoders: Arc::new(encoders),
            device,
            model,
            attention,
            ropes,
        })
    }

    /// The attention, told where the tokens of a clip of this size lie.
    pub fn attention_at(&self, size: Size) -> SparseAttention {
        let mut attention = self.attention.clone();
        attention.set_positions(self.encoders.orders[&size].positions());
        attention
    }

    /// A run's newest weights and their step, with `settings` on top of the run's own.
    pub fn load(
        run: &std::path::Path,
        settings: &Settings,
        report: &mut Report,
    ) -> Result<(Self, u64), Error> {
        let run = Run::open(run)?;
        let config = settings.resolve_over(&run.settings()?)?;
        let checkpoint = run.trained_checkpoint(report)?;
        let saved = Some((&checkpoint, config.weights));
        let found = config.device.open()?;
        let encoders = Encoders::open(&config, &found.device, report)?;
        Ok((
            Self::new(config, encoders, &found, saved, report)?,
            checkpoint.progress.step,
        ))
    }
}

/// Sparse attention that first shows each block's queries and keys to a watcher.
pub(crate) struct Watched<'a, F>(pub &'a SparseAttention, pub F);

impl<F> SelfAttention for Watched<'_, F>
where
    F: Fn(usize, &Tensor<4>, &Tensor<4>) -> Result<(), dsv_attention::Error>,
{
    fn attend(
        &self,
        block: usize,
        q: Tensor<4>,
        k: Tensor<4>,
        v: Tensor<4>,
    ) -> Result<Tensor<4>, dsv_dit::Error> {
        let Self(attention, watch) = self;
        watch(block, &q, &k)?;
        Ok(attention.attend(block, q, k, v)?)
    }
}
