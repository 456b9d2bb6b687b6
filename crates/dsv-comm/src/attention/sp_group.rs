//! Ranks that hold the same heads of different tokens.

use burn::tensor::Tensor;
use dsv_attention::Shards;
use dsv_planner::{Kind, Placement};

use crate::tensors::{cut, inverse, permute, resized};
use crate::{Error, Group};

#[derive(Clone, Debug)]
pub(crate) struct SpGroup {
    pub group: Group,
    /// Among the group's ranks.
    pub placement: Placement,
    /// What the predictors' exchanges count as.
    pub kind: Kind,
}

impl SpGroup {
    /// `x` has a row on its third axis for each `run` of this rank's tokens. Returns all rows, in
    /// the sequence's order.
    pub fn gather(&self, kind: Kind, x: Tensor<4>, run: usize) -> Result<Tensor<4>, Error> {
        let shape = x.dims();
        let placement = &self.placement;
        let of_rank = |rank| resized(shape, 2, placement.count(rank).div_ceil(run));
        let parts = self.group.gather(kind, x, of_rank)?;
        Ok(permute(Tensor::cat(parts, 2), 2, &self.order(run)))
    }

    /// `x` has a row for each token of the sequence. Returns this rank's rows of the sum over ranks.
    pub fn reduce(&self, kind: Kind, x: Tensor<4>) -> Result<Tensor<4>, Error> {
        let ranks = 0..self.group.ranks();
        let counts: Vec<_> = ranks.map(|rank| self.placement.count(rank)).collect();
        let parts = cut(Some(&permute(x, 2, &inverse(&self.order(1)))), 2, &counts);
        self.group
            .reduce(kind, parts.into_iter().flatten().collect())
    }

    fn order(&self, run: usize) -> Vec<usize> {
        let ranks: Vec<_> = (0..self.group.ranks()).collect();
        sequence_order(&self.placement, &ranks, run)
    }
}

/// With the rows of `ranks` laid end to end, one for each `run` of tokens, the permutation that puts
/// them in the sequence's order.
pub(super) fn sequence_order(placement: &Placement, ranks: &[usize], run: usize) -> Vec<usize> {
    let (mut next, mut rows) = (vec![None; placement.ranks()], 0);
    for &rank in ranks {
        next[rank] = Some(rows);
        rows += placement.count(rank).div_ceil(run);
    }
    let tokens = placement.tokens();
    let span = placement.span();
    let mut order = Vec::new();
    for first in (0..tokens).step_by(span) {
        if let Some(row) = &mut next[placement.owner(first)] {
            let len = span.min(tokens - first).div_ceil(run);
            order.extend(*row..*row + len);
            *row += len;
        }
    }
    order
}

impl Shards for SpGroup {
    fn ranks(&self) -> usize {
        self.group.ranks()
    }

    fn tokens(&self, _: usize) -> usize {
        self.placement.tokens()
    }

    fn held(&self, _: usize, run: usize) -> Vec<usize> {
        self.placement.held(self.group.rank(), run)
    }

    fn join(&self, x: Tensor<4>, run: usize) -> Result<Tensor<4>, dsv_kernels::Error> {
        Ok(self.gather(self.kind, x, run)?)
    }

    fn each(&self, x: Tensor<4>) -> Result<Vec<Tensor<4>>, dsv_kernels::Error> {
        let shape = x.dims();
        Ok(self.group.gather(self.kind, x, |_| shape)?)
    }

    fn sum(&self, x: Tensor<4>) -> Result<Tensor<4>, dsv_kernels::Error> {
        Ok(self.group.sum(self.kind, x)?)
    }
}
