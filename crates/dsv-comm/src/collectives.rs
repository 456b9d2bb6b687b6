//! What all ranks of a group do together. Sums are taken in f32 in a fixed order, which is NCCL's or
//! else that of the ranks, so that every rank and every repeat gets the same bits.

use burn::tensor::Tensor;
use dsv_layers::interleave;
use dsv_planner::Kind;

use crate::node::{Pullback, attach};
use crate::tensors::{Form, concatenate, cut, resized, total};
use crate::transport::{Collective, Transfer};
use crate::{Error, Group};

/// An axis, and each rank's size along it.
pub(crate) type Cut<'a> = (usize, &'a [usize]);

/// A collective under way. All ranks wait for it at the same point among their calls.
#[must_use]
pub struct Pending<T = Tensor<1>>(Box<dyn FnOnce() -> Result<T, Error>>);

impl<T> Pending<T> {
    /// Its result. With NCCL it is the device that waits, and the host goes on.
    pub fn wait(self) -> Result<T, Error> {
        self.0()
    }
}

impl Pending {
    fn native(transfer: Transfer) -> Self {
        Self(Box::new(|| Ok(transfer()?.remove(0))))
    }
}

impl Group {
    /// The sum of every rank's `x`, outside autodiff.
    pub fn all_reduce<const D: usize>(&self, x: Tensor<D>) -> Result<Tensor<D>, Error> {
        let shape = x.dims();
        let flat = x.reshape([shape.iter().product::<usize>()]);
        Ok(self.start_all_reduce(flat)?.wait()?.reshape(shape))
    }

    /// This rank's [`shard`](Self::shard) of the sum of every rank's `x`.
    pub fn reduce_scatter(&self, x: Tensor<1>) -> Result<Tensor<1>, Error> {
        self.start_reduce_scatter(x)?.wait()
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
        let pieces = self.start_all_gather(shard)?.wait()?;
        let whole = concatenate(pieces.into_iter().map(Some).collect(), 0);
        Ok(whole.expect("this rank's shard").narrow(0, 0, len))
    }

    /// Begins an [`all_reduce`](Self::all_reduce).
    pub fn start_all_reduce(&self, x: Tensor<1>) -> Result<Pending, Error> {
        let x = x.inner();
        match self.start_native(Collective::AllReduce, &x, self.shard_len(&x)?) {
            Some(transfer) => transfer.map(Pending::native),
            None => self.start_sum(Kind::Collectives, x),
        }
    }

    /// Begins a [`reduce_scatter`](Self::reduce_scatter).
    pub fn start_reduce_scatter(&self, x: Tensor<1>) -> Result<Pending, Error> {
        let x = x.inner();
        let each = self.shard_len(&x)?;
        let is_even = x.dims() == [each * self.ranks()];
        match is_even.then(|| self.start_native(Collective::ReduceScatter, &x, each)) {
            Some(Some(transfer)) => transfer.map(Pending::native),
            _ => self.start_scatter_sum(Kind::Collectives, x),
        }
    }

    /// Begins to gather every rank's `shard`. All have one length. They come in the ranks' order, as
    /// one tensor each or, from NCCL, end to end in a single one.
    pub fn start_all_gather(&self, shard: Tensor<1>) -> Result<Pending<Vec<Tensor<1>>>, Error> {
        let shard = shard.inner();
        let shape = shard.dims();
        if let Some(transfer) = self.start_native(Collective::AllGather, &shard, shape[0]) {
            return transfer.map(Pending);
        }
        self.start_gather(Kind::Collectives, shard, |_| shape)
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

    /// Every rank holds a part of each of the `rows`, as long as all others. `work` gets some whole
    /// rows on each rank. The result has this rank's part of what it makes of them all, in runs of rows.
    pub fn map_rows(
        &self,
        rows: Tensor<2>,
        work: impl FnOnce(Tensor<2>) -> Tensor<2>,
    ) -> Result<Vec<Tensor<2>>, Error> {
        let [count, each] = rows.dims();
        let (form, ranks, kind) = (Form::of(&rows), self.ranks(), Kind::Collectives);
        let counts = Vec::from_iter((0..ranks).map(|rank| (count + rank) / ranks));
        let (by_row, by_part) = ((0, &counts[..]), (1, &vec![each; ranks][..]));
        let own = counts[self.rank()];
        let by_rank = |whole| {
            let rows = work(whole).reshape([-1]).chunk(own, 0);
            interleave(rows, ranks, form.dtype).reshape([ranks * own, each])
        };
        let whole = self.swap(kind, &form, Some(rows), [0, 0], by_row, by_part)?;
        let parts = cut(whole.map(by_rank).as_ref(), 0, &vec![own; ranks]);
        let runs = self.start(kind, &form, parts, |from| [counts[from], each])?;
        Ok(runs.wait()?.into_iter().flatten().collect())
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
        self.transport().drain()?;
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

    /// The all-to-all outside autodiff, where sizes may be zero. `shape` gives any other axes.
    pub(crate) fn swap<const D: usize>(
        &self,
        kind: Kind,
        form: &Form,
        x: Option<Tensor<D>>,
        shape: [usize; D],
        split: Cut,
        join: Cut,
    ) -> Result<Option<Tensor<D>>, Error> {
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
        self.start_gather(kind, x, shape)?.wait()
    }

    /// Begins a [`gather`](Self::gather).
    fn start_gather<const D: usize>(
        &self,
        kind: Kind,
        x: Tensor<D>,
        shape: impl Fn(usize) -> [usize; D],
    ) -> Result<Pending<Vec<Tensor<D>>>, Error> {
        let (form, parts) = (Form::of(&x), vec![Some(x.inner()); self.ranks()]);
        let incoming = self.start(kind, &form, parts, shape)?;
        let all = || Ok(incoming.wait()?.into_iter().flatten().collect());
        Ok(Pending(Box::new(all)))
    }

    /// Sends each rank its entry of `parts`, and adds up what this one gets.
    pub(crate) fn reduce<const D: usize>(
        &self,
        kind: Kind,
        parts: Vec<Tensor<D>>,
    ) -> Result<Tensor<D>, Error> {
        self.start_reduce(kind, parts)?()
    }

    /// Begins a [`reduce`](Self::reduce). Calling the result waits for it.
    fn start_reduce<const D: usize>(
        &self,
        kind: Kind,
        parts: Vec<Tensor<D>>,
    ) -> Result<impl FnOnce() -> Result<Tensor<D>, Error> + use<D>, Error> {
        let form = Form::of(&parts[0]);
        let shape = parts[self.rank()].dims();
        let parts = parts.into_iter().map(Some).collect();
        let incoming = self.start(kind, &form, parts, |_| shape)?;
        Ok(|| Ok(total(incoming.wait()?.into_iter().flatten().collect())))
    }

    pub(crate) fn sum<const D: usize>(&self, kind: Kind, x: Tensor<D>) -> Result<Tensor<D>, Error> {
        let shape = x.dims();
        let len = x.shape().num_elements();
        let sum = self.start_sum(kind, x.inner().reshape([len]))?.wait()?;
        Ok(sum.reshape(shape))
    }

    fn start_sum(&self, kind: Kind, x: Tensor<1>) -> Result<Pending, Error> {
        let [len] = x.dims();
        let each = self.shard_len(&x)?;
        let shard = self.start_scatter_sum(kind, x)?;
        let group = self.clone();
        Ok(Pending(Box::new(move || {
            let shards = group.gather(kind, shard.wait()?, |_| [each])?;
            Ok(Tensor::cat(shards, 0).narrow(0, 0, len))
        })))
    }

    fn start_scatter_sum(&self, kind: Kind, x: Tensor<1>) -> Result<Pending, Error> {
        Ok(Pending(Box::new(self.start_reduce(kind, self.shards(x))?)))
    }

    fn shard_len(&self, x: &Tensor<1>) -> Result<usize, Error> {
        match x.dims() {
            [0] => Err(Error::Invalid("an empty tensor cannot be summed".into())),
            [len] => Ok(len.div_ceil(self.ranks())),
        }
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
