//! A step's loss and gradients, summed over its batches and over the ranks. Each part's gradients
//! travel as one buffer, under the next part's backward pass.

use std::collections::BTreeMap;

use burn::tensor::{DType, Tensor};
use dsv_comm::{Group, Pending};
use dsv_layers::interleave;

use crate::Error;

/// What becomes of a batch's gradients.
#[derive(Clone, Copy, Default)]
pub(crate) enum Reduction<'a> {
    /// They are added to those of the earlier batches.
    #[default]
    Local,
    /// As `Local`, and then all ranks get the sum of their totals.
    All(&'a Group),
    /// Each rank adds its shard of their sum over the ranks.
    Scatter(&'a Group),
}

#[derive(Default)]
pub(crate) struct Sums<'a> {
    pub reduction: Reduction<'a>,
    loss: Option<Tensor<1>>,
    /// By the part's place in the model.
    parts: BTreeMap<usize, Vec<Tensor<1>>>,
    /// A part that is on its way, with the lengths of its gradients.
    pending: Option<(usize, Vec<usize>, Pending)>,
}

fn lens(gradients: &[Tensor<1>], ranks: usize) -> Vec<usize> {
    gradients
        .iter()
        .map(|it| it.dims()[0].div_ceil(ranks))
        .collect()
}

/// Rank 0's shard of every gradient, then rank 1's, and so on.
fn by_rank(gradients: Vec<Tensor<1>>, ranks: usize) -> Tensor<1> {
    let pad = |gradient: Tensor<1>| {
        let [len] = gradient.dims();
        match len.next_multiple_of(ranks) - len {
            0 => gradient,
            lacking => {
                let zeros = Tensor::zeros([lacking], &gradient.device());
                Tensor::cat(vec![gradient, zeros], 0)
            }
        }
    };
    interleave(gradients.into_iter().map(pad).collect(), ranks, DType::F32)
}

impl Sums<'_> {
    pub(super) fn add_loss(&mut self, loss: Tensor<1>) {
        self.loss = self
            .loss
            .take()
            .into_iter()
            .chain([loss])
            .reduce(Tensor::add);
    }

    pub(super) fn add(&mut self, part: usize, gradients: Vec<Tensor<1>>) -> Result<(), Error> {
        self.settle()?;
        match self.reduction {
            _ if gradients.is_empty() => {}
            Reduction::Local => self.keep(part, gradients),
            Reduction::All(group) => {
                let totals = self.with_earlier(part, gradients);
                let lens = lens(&totals, 1);
                self.pending = Some((part, lens, group.start_all_reduce(by_rank(totals, 1))?));
            }
            Reduction::Scatter(group) => {
                let lens = lens(&gradients, group.ranks());
                let pending = group.start_reduce_scatter(by_rank(gradients, group.ranks()))?;
                self.pending = Some((part, lens, pending));
            }
        }
        Ok(())
    }

    /// Waits for the part that is on its way.
    pub(super) fn settle(&mut self) -> Result<(), Error> {
        if let Some((part, lens, pending)) = self.pending.take() {
            self.keep(part, pending.wait()?.split_with_sizes(lens, 0));
        }
        Ok(())
    }

    fn keep(&mut self, part: usize, gradients: Vec<Tensor<1>>) {
        let totals = self.with_earlier(part, gradients);
        self.parts.insert(part, totals);
    }

    fn with_earlier(&mut self, part: usize, gradients: Vec<Tensor<1>>) -> Vec<Tensor<1>> {
        match self.parts.remove(&part) {
            Some(earlier) => earlier
                .into_iter()
                .zip(gradients)
                .map(|(a, b)| a + b)
                .collect(),
            None => gradients,
        }
    }

    /// This rank's share of the loss, and the gradients in the order of the parameters.
    pub fn finish(self) -> (Tensor<1>, Vec<Tensor<1>>) {
        let loss = self.loss.expect("a step has a batch");
        (loss, self.parts.into_values().flatten().collect())
    }
}
