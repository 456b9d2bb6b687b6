//! Head-wise parallelism: from all heads of a rank's tokens to some heads of an HP group's, and back.

use burn::tensor::Tensor;
use dsv_planner::{BlockPlan, Kind, Placement};

use super::sp_group::sequence_order;
use crate::tensors::{Form, divide, inverse, permute, resized};
use crate::{Error, Group};

pub(super) struct HpGroup {
    group: Group,
    form: Form,
    shape: [usize; 4],
    /// For each member, its number of heads and of tokens.
    heads: Vec<usize>,
    tokens: Vec<usize>,
    /// The heads, member by member.
    head_order: Vec<usize>,
    token_order: Vec<usize>,
}

impl HpGroup {
    pub fn new(
        all: &Group,
        placement: &Placement,
        plan: &BlockPlan,
        like: &Tensor<4>,
    ) -> Result<Self, Error> {
        let members = plan.strategy.hp_group(plan.strategy.place(all.rank()).0);
        Ok(Self {
            group: all.subgroup(&members)?,
            form: Form::of(like),
            shape: like.dims(),
            heads: plan.heads.iter().map(Vec::len).collect(),
            tokens: members.iter().map(|&rank| placement.count(rank)).collect(),
            head_order: plan.heads.concat(),
            token_order: sequence_order(placement, &members, 1),
        })
    }

    /// `None` on a rank that was dealt no head. The tensors travel together, along the batch.
    pub fn to_heads<const N: usize>(
        &self,
        tensors: [Tensor<4>; N],
    ) -> Result<Option<[Tensor<4>; N]>, Error> {
        let x = permute(Tensor::cat(tensors.into(), 0), 1, &self.head_order);
        let (split, join) = ((1, &self.heads[..]), (2, &self.tokens[..]));
        let shape = x.dims();
        let x = (self.group).swap(Kind::Heads, &self.form, Some(x), shape, split, join)?;
        Ok(x.map(|x| divide(permute(x, 2, &self.token_order), 0)))
    }

    pub fn to_tokens<const N: usize>(
        &self,
        tensors: Option<[Tensor<4>; N]>,
    ) -> Result<[Tensor<4>; N], Error> {
        let x =
            tensors.map(|all| permute(Tensor::cat(all.into(), 0), 2, &inverse(&self.token_order)));
        let (split, join) = ((2, &self.tokens[..]), (1, &self.heads[..]));
        let shape = resized(self.shape, 0, N * self.shape[0]);
        let x = (self.group).swap(Kind::Heads, &self.form, x, shape, split, join)?;
        let x = x.expect("every rank has tokens, and some rank has heads");
        Ok(divide(permute(x, 1, &inverse(&self.head_order)), 0))
    }
}
