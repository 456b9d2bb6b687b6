//! A loaded model, and generating from it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use burn::tensor::{DType, Device, Tensor, TensorData};
use dsv_attention::{SparseAttention, StepReport};
use dsv_comm::Context;
use dsv_data::Size;
use dsv_dit::{BlockModel, Dit, Rope, Sampler, TokenOrder};

use crate::{Encoders, Error, ShardedModel, View};

/// A model with all that it needs to run on this rank, at one size of video. A clone shares the
/// tensors. With several ranks, all make the same calls.
#[derive(Clone)]
pub struct Pipeline<M = Dit> {
    /// The weights.
    pub model: ShardedModel<M>,
    /// The self-attention of every block.
    pub attention: SparseAttention,
    /// Between the model and pixels or text.
    pub encoders: Arc<Encoders>,
    /// The type of the activations. At first that of the device's fastest kernels.
    pub dtype: DType,
    /// Present when several ranks share the work.
    pub context: Option<Arc<Context>>,
    /// The first so many steps of sampling attend densely.
    pub dense_steps: usize,
    size: Size,
    order: Arc<TokenOrder>,
    /// For this rank's tokens, at each size and group size that has been used.
    ropes: Arc<Mutex<BTreeMap<(Size, usize), Rope>>>,
}

impl<M: BlockModel> Pipeline<M> {
    /// On one rank, for videos of `size`.
    pub fn new(
        model: ShardedModel<M>,
        mut attention: SparseAttention,
        encoders: Arc<Encoders>,
        size: Size,
    ) -> Result<Self, Error> {
        let order = encoders.order(size)?;
        attention.set_positions(order.positions());
        Ok(Self {
            dtype: dsv_attention::kernel_path(&model.sharding.device).dtype(),
            model,
            attention,
            encoders,
            context: None,
            dense_steps: 0,
            size,
            order,
            ropes: Arc::default(),
        })
    }

    /// Where the model is.
    pub fn device(&self) -> &Device {
        &self.model.sharding.device
    }

    /// The size of the videos that it works on.
    pub fn size(&self) -> Size {
        self.size
    }

    /// Works on videos of `size` from now on.
    pub fn set_size(&mut self, size: Size) -> Result<(), Error> {
        self.order = self.encoders.order(size)?;
        self.size = size;
        self.attention.set_positions(self.order.positions());
        Ok(())
    }

    /// The tokens of a video of that size.
    pub fn order(&self) -> &TokenOrder {
        &self.order
    }

    /// Whether any block selects its keys.
    pub fn is_sparse(&self) -> bool {
        self.attention.status().iter().any(|block| block.sparse)
    }

    /// As [`SparseAttention::end_step`], on one rank or several.
    pub fn end_step(&mut self) -> Result<StepReport, Error> {
        Ok(match &self.context {
            Some(context) => context.end_step(&mut self.attention)?,
            None => self.attention.end_step()?,
        })
    }

    /// The same with dense attention.
    pub fn dense(&self) -> Self {
        let attention = self.attention.dense();
        Self {
            attention,
            ..self.clone()
        }
    }

    /// This rank's part in a `batch` of videos.
    pub fn view(&self, batch: usize) -> Result<View<'_>, Error> {
        let attention = &self.attention;
        let all = self.order.positions();
        let split = self
            .context
            .as_ref()
            .map(|it| it.split(attention, all, batch));
        let split = split.transpose()?.map(|split| (split.tokens(), split));
        let own = split.as_ref().map(|(tokens, _)| tokens);
        let rope = || {
            let own = own.map(|own| Vec::from_iter(own.iter().map(|&at| all[at])));
            let head_dim = self.model.sharding.dit.head_dim;
            Rope::new(own.as_deref().unwrap_or(all), head_dim, self.device())
        };
        // The group size decides which tokens a rank owns.
        let key = (self.size, attention.pattern().group());
        let mut ropes = self.ropes.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(View {
            attention,
            rope: ropes.entry(key).or_insert_with(rope).clone(),
            share: own.map_or(1.0, |own| own.len() as f32 / all.len() as f32),
            saving: 0,
            saved: Default::default(),
            shares: Default::default(),
            split: split.map(|(tokens, split)| (split, tokens)),
        })
    }

    /// The velocity of the tokens of `view`, at each item's time and for its text. `watch` is shown
    /// each block's queries, keys and values.
    pub fn velocity(
        &self,
        view: &View,
        (tokens, times, text): (Tensor<3>, &[f32], Tensor<3>),
        watch: impl Fn(usize, [&Tensor<4>; 3]) -> Result<(), dsv_attention::Error>,
    ) -> Result<Tensor<3>, dsv_dit::Error> {
        let inputs = (tokens.cast(self.dtype), times, text);
        self.model.forward(inputs, &view.rope, &view.watched(watch))
    }

    /// The latent of one video, for a pair from [`Encoders::embed_all`] and a latent of `noise`.
    /// `on_step` is told how many of the sampler's steps are done.
    pub fn generate(
        &self,
        sampler: Sampler,
        text: [Vec<f32>; 2],
        noise: &[f32],
        on_step: impl FnMut(usize),
    ) -> Result<Vec<f32>, Error> {
        let [tokens, dim] = self.encoders.text.shape();
        let upload =
            |values| Tensor::from_data(TensorData::new(values, [1, tokens, dim]), self.device());
        let dense = self.dense();
        let first = (self.dense_steps > 0).then(|| dense.view(1)).transpose()?;
        let later = self.view(1)?;
        let velocity = |step, tokens, time, text| {
            let view = first
                .as_ref()
                .filter(|_| step < self.dense_steps)
                .unwrap_or(&later);
            let inputs = (view.own(tokens), &[time][..], text);
            Ok(view.all(self.velocity(view, inputs, |_, _| Ok(()))?)?)
        };
        Ok(sampler.sample_from(&self.order, text.map(upload), noise, velocity, on_step)?)
    }

    /// The pixels of a latent, as `[frames, height, width, 3]`. The autoencoder is unloaded afterwards.
    pub fn decode(&self, latent: &[f32]) -> Result<Vec<u8>, Error> {
        decode(&self.encoders, latent, self.size, self.device())
    }

    /// As [`decode`](Self::decode), with the model's memory freed first.
    pub fn decode_last(self, latent: &[f32]) -> Result<Vec<u8>, Error> {
        let (encoders, device) = (self.encoders.clone(), self.device().clone());
        let size = self.size;
        drop(self);
        decode(&encoders, latent, size, &device)
    }
}

fn decode(
    encoders: &Encoders,
    latent: &[f32],
    size: Size,
    device: &Device,
) -> Result<Vec<u8>, Error> {
    // The autoencoder has a pool of its own, and cannot use what this thread's holds idle.
    device.memory_cleanup();
    let rgb = encoders.video.decode(latent, size.dims());
    encoders.unload();
    Ok(rgb?)
}
