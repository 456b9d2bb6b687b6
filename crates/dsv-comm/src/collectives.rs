//! What all ranks of a group do together. Sums are taken in f32 in the order of the ranks, on one
//! rank for each value, so that every rank and every repeat gets the same bits.

use burn::tensor::Tensor;
use dsv_planner::Kind;

use crate::node::{Pullback, attach};
use crate::tensors::{Form, concatenate, cut, resized, total};
use crate::{Error, Group};

/// An axis, and each rank's size along it.
pub(crate) type Cut<'a> = (usize, &'a [usize]);

impl Group {
    /// The sum of every rank's `x`, outside autodiff.
    pub fn all_reduce<const D: usize>(&self, x: Tensor<D>) -> Result<Tensor<D>, Error> {
        self.sum(Kind::Collectives, x)
    }

    /// This rank's [`shard`](Self::shard) of the sum of every rank's `x`.
    pub fn reduce_scatter(&self, x: Tensor<1>) -> Result<Tensor<1>, Error> {
        self.scatter_sum(Kind::Collectives, x)
    }

    /// The `len` values of which every rank gives its [`shard`](Self::shard).
    pub fn all_gather(&self, shard: Tensor<1>, len: usize) -> Result<Tensor<1>, Error> {
        let [each] = shard.dims();
        if each != len.div_ceil(self.ranks()) {
            return Err(Error::Invalid(format!(
                "{each} values are not one of {} shards of {len}",
                self.ranks()
            )));
        }
        let shards = self.gather(Kind::Collectives, shard, |_| [each])?;
        Ok(Tensor::cat(shards, 0).narrow(0, 0, len))
    }

    /// This rank's part of `x`, once zeros have padded that to equal parts. It is a copy, so `x` can
    /// be freed. Nothing is sent.
    pub fn shard(&self, x: Tensor<1>) -> Tensor<1> {
        let part = self.shards(x).swap_remove(self.rank());
        part.zeros_like() + part
    }

    /// Differentiable uneven all-to-all. Each rank cuts `x` along `split.0` and sends rank r a part
    /// of size `split.1[r]`; it joins what it gets along `join.0`, where rank r's `x` has size
    /// `join.1[r]`. The axes differ, all ranks give the same sizes, and none is zero.
    pub fn all_to_all(
        &self,
        x: Tensor<4>,
        split: (usize, &[usize]),
        join: (usize, &[usize]),
    ) -> Result<Tensor<4>, Error> {
        let shape = x.dims();
        let form = Form::of(&x);
        let valid =
            |(axis, sizes): Cut| axis < 4 && sizes.len() == self.ranks() && !sizes.contains(&0);
        let fits = || {
            shape[split.0] == split.1.iter().sum::<usize>() && shape[join.0] == join.1[self.rank()]
        };
        if !(valid(split) && valid(join) && split.0 != join.0 && fits()) {
            return Err(Error::Invalid(format!(
                "rank {} of {} cannot split {shape:?} as {split:?} and join it as {join:?}",
                self.rank(),
                self.ranks()
            )));
        }
        let swap = move |group: &Group, x: Tensor<4>, split: Cut, join: Cut| {
            let swapped = group.swap(Kind::Heads, &form, Some(x), shape, split, join)?;
            Ok::<_, Error>(swapped.expect("no size is zero"))
        };
        let output = swap(self, x.clone().inner(), split, join)?;
        let [split, join] = [split, join].map(|(axis, sizes)| (axis, sizes.to_vec()));
        let group = self.clone();
        let pullback: Pullback<1> = Box::new(move |gradient| {
            Ok([swap(
                &group,
                gradient,
                (join.0, &join.1),
                (split.0, &split.1),
            )?])
        });
        Ok(attach(self, [x], output, pullback))
    }

    /// Every rank's `bytes`.
    pub fn all_gather_bytes(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        self.swap_bytes(Kind::Control, vec![bytes.to_vec(); self.ranks()])
    }

    /// Rank 0's `bytes`; those of the others are ignored.
    pub fn broadcast_bytes(&self, bytes: &[u8]) -> Result<Vec<u8>, Error> {
        let own = if self.rank() == 0 { bytes } else { &[] };
        Ok(self.all_gather_bytes(own)?.swap_remove(0))
    }

    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<(), Error> {
        self.all_gather_bytes(&[]).map(drop)
    }

    /// Fails on every rank unless all give the same `config`, as text or as its hash. The message
    /// quotes the first line that differs.
    pub fn agree(&self, config: &str) -> Result<(), Error> {
        let all = self.all_gather_bytes(config.as_bytes())?;
        let Some(rank) = all.iter().position(|theirs| *theirs != all[0]) else {
            return Ok(());
        };
        let texts = [0, rank].map(|rank| String::from_utf8_lossy(&all[rank]));
        let pairs = texts[0].split('\n').zip(texts[1].split('\n'));
        let same = pairs.take_while(|(a, b)| a == b).count();
        let [ours, theirs] = [0, 1].map(|side| texts[side].split('\n').nth(same).unwrap_or(""));
        Err(Error::Start(format!(
            "rank {rank} has {theirs:?} where rank 0 has {ours:?}; give all ranks the same config"
        )))
    }

    /// The all-to-all outside autodiff, where sizes may be zero. `shape` gives the other two axes.
    pub(crate) fn swap(
        &self,
        kind: Kind,
        form: &Form,
        x: Option<Tensor<4>>,
        shape: [usize; 4],
        split: Cut,
        join: Cut,
    ) -> Result<Option<Tensor<4>>, Error> {
        let shape = resized(shape, split.0, split.1[self.rank()]);
        let parts = cut(x.as_ref(), split.0, split.1);
        let incoming = self.start(kind, form, parts, |from| {
            resized(shape, join.0, join.1[from])
        })?;
        Ok(concatenate(incoming.wait()?, join.0))
    }

    /// Every rank's `x`, of which `shape` gives the sizes.
    pub(crate) fn gather<const D: usize>(
        &self,
        kind: Kind,
        x: Tensor<D>,
        shape: impl Fn(usize) -> [usize; D],
    ) -> Result<Vec<Tensor<D>>, Error> {
        let (form, parts) = (Form::of(&x), vec![Some(x.inner()); self.ranks()]);
        let parts = self.start(kind, &form, parts, shape)?.wait()?;
        Ok(parts.into_iter().flatten().collect())
    }

    /// Sends each rank its entry of `parts`, and adds up what this one gets.
    pub(crate) fn reduce<const D: usize>(
        &self,
        kind: Kind,
        parts: Vec<Tensor<D>>,
    ) -> Result<Tensor<D>, Error> {
        let form = Form::of(&parts[0]);
        let shape = parts[self.rank()].dims();
        let parts = parts.into_iter().map(Some).collect();
        let parts = self.start(kind, &form, parts, |_| shape)?.wait()?;
        Ok(total(parts.into_iter().flatten().collect()))
    }

    pub(crate) fn sum<const D: usize>(&self, kind: Kind, x: Tensor<D>) -> Result<Tensor<D>, Error> {
        let shape = x.dims();
        let len = x.shape().num_elements();
        let shard = self.scatter_sum(kind, x.inner().reshape([len]))?;
        let shards = self.gather(kind, shard, |_| [len.div_ceil(self.ranks())])?;
        Ok(Tensor::cat(shards, 0).narrow(0, 0, len).reshape(shape))
    }

    fn scatter_sum(&self, kind: Kind, x: Tensor<1>) -> Result<Tensor<1>, Error> {
        if x.dims() == [0] {
            return Err(Error::Invalid("an empty tensor cannot be summed".into()));
        }
        self.reduce(kind, self.shards(x))
    }

    fn shards(&self, x: Tensor<1>) -> Vec<Tensor<1>> {
        let form = Form::of(&x);
        let [len] = x.dims();
        let x = x.inner();
        let each = len.div_ceil(self.ranks());
        let shard = |rank: usize| {
            let held = len.saturating_sub(rank * each).min(each);
            let values = (held > 0).then(|| x.clone().narrow(0, rank * each, held));
            let zeros = (held < each).then(|| Tensor::zeros([each - held], form.options()));
            concatenate(vec![values, zeros], 0).unwrap_or_else(|| x.clone())
        };
        (0..self.ranks()).map(shard).collect()
    }
}
