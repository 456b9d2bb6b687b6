//! The tokens of a sequence that this rank computes, and their attention to all the others.

use std::cell::RefCell;
use std::collections::BTreeMap;

use burn::tensor::{Int, Tensor, TensorData};
use dsv_attention::{
    AttendedKeys, Error as AttentionError, HeadMeasurement, SavedAttention, SparseAttention,
};
use dsv_comm::{SavedShare, Split};
use dsv_dit::{Rope, SelfAttention};

/// One rank's part in a batch. A rank that runs alone has every token.
pub struct View<'a> {
    pub(crate) attention: &'a SparseAttention,
    /// With the indices of this rank's tokens.
    pub(crate) split: Option<(Split<'a>, Vec<usize>)>,
    /// For this rank's tokens.
    pub rope: Rope,
    /// This rank's tokens, as a share of all.
    pub share: f32,
    /// The first so many blocks will be recomputed, and save their attention until then. All
    /// ranks give the same number.
    pub saving: usize,
    /// What they saved: on a rank that runs alone, and under a split.
    pub(crate) saved: RefCell<BTreeMap<usize, SavedAttention>>,
    pub(crate) shares: RefCell<BTreeMap<usize, SavedShare>>,
}

impl View<'_> {
    /// This rank's tokens of `[batch, tokens, values]`.
    pub fn own(&self, x: Tensor<3>) -> Tensor<3> {
        let Some((_, tokens)) = &self.split else {
            return x;
        };
        let indices = tokens.iter().map(|&at| at as i32).collect();
        let indices = TensorData::new::<i32, _>(indices, [tokens.len()]);
        let indices = Tensor::<1, Int>::from_data(indices, &x.device());
        x.select(1, indices)
    }

    /// Undoes [`own`](Self::own), with the other ranks' help.
    pub fn all(&self, x: Tensor<3>) -> Result<Tensor<3>, AttentionError> {
        match &self.split {
            Some((split, _)) => Ok(split.gather(x)?),
            None => Ok(x),
        }
    }

    /// This attention, showing each block's queries, keys and values to `watch` first.
    pub fn watched<F>(&self, watch: F) -> impl SelfAttention
    where
        F: Fn(usize, [&Tensor<4>; 3]) -> Result<(), AttentionError>,
    {
        Watched(self, watch)
    }

    /// As [`SparseAttention::observe`], from this rank's tokens.
    pub fn observe(&self, block: usize, [q, k]: [&Tensor<4>; 2]) -> Result<(), AttentionError> {
        match &self.split {
            Some((split, _)) => Ok(split.observe(block, q, k)?),
            None => self.attention.observe(block, q, k),
        }
    }

    /// As [`SparseAttention::measure_heads`], from this rank's tokens.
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

    /// As [`SparseAttention::attended_keys`], from this rank's tokens.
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

    fn attend_alone(
        &self,
        block: usize,
        [q, k, v]: [Tensor<4>; 3],
    ) -> Result<Tensor<4>, AttentionError> {
        let earlier = self.saved.borrow_mut().remove(&block);
        match earlier {
            Some(saved) => saved.attend([q, k, v]),
            None if block < self.saving => {
                let (output, saved) = self.attention.attend_saving(block, [q, k, v])?;
                self.saved.borrow_mut().insert(block, saved);
                Ok(output)
            }
            None => self.attention.attend(block, q, k, v),
        }
    }

    fn attend_split(
        &self,
        split: &Split,
        block: usize,
        [q, k, v]: [Tensor<4>; 3],
    ) -> Result<Tensor<4>, AttentionError> {
        let earlier = self.shares.borrow_mut().remove(&block);
        Ok(match earlier {
            Some(_) => split.attend_saving(block, [q, k, v], earlier)?.0,
            None if block < self.saving => {
                let (output, saved) = split.attend_saving(block, [q, k, v], None)?;
                self.shares.borrow_mut().insert(block, saved);
                output
            }
            None => split.attend(block, q, k, v)?,
        })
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
            Some((split, _)) => self.attend_split(split, block, [q, k, v])?,
            None => self.attend_alone(block, [q, k, v])?,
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
