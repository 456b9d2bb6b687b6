//! The tokens of a sequence that this rank computes, and their attention to all the others.

use burn::tensor::{Int, Tensor, TensorData};
use dsv_attention::{AttendedKeys, Error as AttentionError, HeadMeasurement, SparseAttention};
use dsv_comm::Split;
use dsv_data::Size;
use dsv_dit::{BlockModel, Rope, SelfAttention};

use crate::Error;
use crate::network::Network;
use crate::ranks::ShardedModel;

/// A rank that runs alone has every token.
pub(crate) struct View<'a> {
    network: &'a Network,
    attention: &'a SparseAttention,
    /// With the indices of this rank's tokens.
    split: Option<(Split<'a>, Vec<usize>)>,
    pub rope: Rope,
    /// This rank's tokens, as a share of all.
    pub share: f32,
}

impl Network {
    /// For a `batch` of clips of one `size`. `attention` has been told their positions.
    pub fn view<'a>(
        &'a self,
        attention: &'a SparseAttention,
        size: Size,
        batch: usize,
    ) -> Result<View<'a>, Error> {
        let all = self.encoders.orders[&size].positions();
        let split = self
            .context
            .as_ref()
            .map(|it| it.split(attention, all, batch));
        let split = split.transpose()?.map(|split| (split.tokens(), split));
        let own = split.as_ref().map(|(tokens, _)| tokens);
        let mut ropes = self.ropes.borrow_mut();
        // The group size decides which tokens a rank owns.
        let rope = ropes
            .entry((size, attention.pattern().group()))
            .or_insert_with(|| {
                let own = own.map(|own| Vec::from_iter(own.iter().map(|&at| all[at])));
                Rope::new(
                    own.as_deref().unwrap_or(all),
                    self.config.model.head_dim,
                    &self.device,
                )
            });
        Ok(View {
            network: self,
            attention,
            rope: rope.clone(),
            share: own.map_or(1.0, |own| own.len() as f32 / all.len() as f32),
            split: split.map(|(tokens, split)| (split, tokens)),
        })
    }
}

impl View<'_> {
    /// This rank's tokens of `[batch, tokens, values]`.
    pub fn own(&self, x: Tensor<3>) -> Tensor<3> {
        let Some((_, tokens)) = &self.split else {
            return x;
        };
        let indices = tokens.iter().map(|&at| at as i32).collect();
        let indices = TensorData::new::<i32, _>(indices, [tokens.len()]);
        x.select(
            1,
            Tensor::<1, Int>::from_data(indices, &self.network.device),
        )
    }

    /// Undoes [`own`](Self::own), with the other ranks' help.
    pub fn all(&self, x: Tensor<3>) -> Result<Tensor<3>, AttentionError> {
        match &self.split {
            Some((split, _)) => Ok(split.gather(x)?),
            None => Ok(x),
        }
    }

    /// The velocity of this rank's tokens. `watch` is shown each block's queries, keys and values.
    pub fn velocity(
        &self,
        model: &ShardedModel<impl BlockModel>,
        (tokens, times, text): (Tensor<3>, &[f32], Tensor<3>),
        watch: impl Fn(usize, [&Tensor<4>; 3]) -> Result<(), AttentionError>,
    ) -> Result<Tensor<3>, dsv_dit::Error> {
        let inputs = (tokens.cast(self.network.dtype), times, text);
        model.forward(inputs, &self.rope, &self.watched(watch))
    }

    /// This attention, showing each block's queries, keys and values to `watch` first.
    pub fn watched<F>(&self, watch: F) -> impl SelfAttention
    where
        F: Fn(usize, [&Tensor<4>; 3]) -> Result<(), AttentionError>,
    {
        Watched(self, watch)
    }

    pub fn observe(&self, block: usize, [q, k]: [&Tensor<4>; 2]) -> Result<(), AttentionError> {
        match &self.split {
            Some((split, _)) => Ok(split.observe(block, q, k)?),
            None => self.attention.observe(block, q, k),
        }
    }

    pub fn measure_heads(
        &self,
        block: usize,
        [q, k, v]: [&Tensor<4>; 3],
    ) -> Result<Vec<HeadMeasurement>, AttentionError> {
        match &self.split {
            Some((split, _)) => Ok(split.measure_heads(block, q, k, v)?),
            None => self.attention.measure_heads(block, q, k, v),
        }
    }

    pub fn attended_keys(
        &self,
        block: usize,
        token: usize,
        [q, k]: [&Tensor<4>; 2],
    ) -> Result<AttendedKeys, AttentionError> {
        match &self.split {
            Some((split, _)) => Ok(split.attended_keys(block, token, q, k)?),
            None => self.attention.attended_keys(block, token, q, k),
        }
    }
}

impl SelfAttention for View<'_> {
    fn attend(
        &self,
        block: usize,
        q: Tensor<4>,
        k: Tensor<4>,
        v: Tensor<4>,
    ) -> Result<Tensor<4>, dsv_dit::Error> {
        Ok(match &self.split {
            Some((split, _)) => split.attend(block, q, k, v).map_err(AttentionError::from)?,
            None => self.attention.attend(block, q, k, v)?,
        })
    }
}

struct Watched<'a, F>(&'a View<'a>, F);

impl<F> SelfAttention for Watched<'_, F>
where
    F: Fn(usize, [&Tensor<4>; 3]) -> Result<(), AttentionError>,
{
    fn attend(
        &self,
        block: usize,
        q: Tensor<4>,
        k: Tensor<4>,
        v: Tensor<4>,
    ) -> Result<Tensor<4>, dsv_dit::Error> {
        let Self(view, watch) = self;
        watch(block, [&q, &k, &v])?;
        view.attend(block, q, k, v)
    }
}
