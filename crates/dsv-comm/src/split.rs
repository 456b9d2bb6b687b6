//! A model's attention across ranks, within one step.

use burn::tensor::Tensor;
use dsv_attention::SparseAttention;
use dsv_planner::{BlockPlan, Demand, Kind, Placement};

use crate::attention::{SavedShare, SpGroup, attend, check, grain, pack, read_unions, unpack};
use crate::context::load;
use crate::planning::Orders;
use crate::{Context, Error};

/// One sequence, placed and planned. Its methods are those of `SparseAttention`, on tensors
/// `[batch, heads, tokens, head_dim]` that hold this rank's [`tokens`](Self::tokens).
#[derive(Debug)]
pub struct Split<'a> {
    pub(crate) context: &'a Context,
    pub(crate) attention: &'a SparseAttention,
    pub(crate) orders: Orders,
    /// All ranks of the replica.
    pub(crate) sp_group: SpGroup,
}

impl Split<'_> {
    /// The indices in the sequence of the tokens that this rank holds, ascending.
    pub fn tokens(&self) -> Vec<usize> {
        self.sp_group.placement.held(self.sp_group.group.rank(), 1)
    }

    /// Who holds each token.
    pub fn placement(&self) -> &Placement {
        &self.sp_group.placement
    }

    /// Each block's plan.
    pub fn plans(&self) -> &[BlockPlan] {
        &self.orders.plans
    }

    /// The whole sequence from each rank's `[batch, tokens, values]`, outside autodiff.
    pub fn gather(&self, x: Tensor<3>) -> Result<Tensor<3>, Error> {
        let x = x.inner().unsqueeze_dim(1);
        check(&self.sp_group.group, &self.sp_group.placement, &[&x])?;
        Ok(self
            .sp_group
            .gather(Kind::Collectives, x, 1)?
            .squeeze_dim(1))
    }

    /// Differentiable attention. Every rank must also run its backward pass, or none.
    pub fn attend(
        &self,
        block: usize,
        q: Tensor<4>,
        k: Tensor<4>,
        v: Tensor<4>,
    ) -> Result<Tensor<4>, Error> {
        if self.sp_group.group.ranks() > 1 {
            return Ok(self.attend_saving(block, [q, k, v], None)?.0);
        }
        self.plan(block, &[&q, &k, &v])?;
        Ok(self.attention.attend(block, q, k, v)?)
    }

    /// [`attend`](Self::attend), with what spares a second call on the same `tensors` its selection
    /// and its forward kernels. All ranks give what they saved `earlier`, or none does.
    pub fn attend_saving(
        &self,
        block: usize,
        tensors: [Tensor<4>; 3],
        earlier: Option<SavedShare>,
    ) -> Result<(Tensor<4>, SavedShare), Error> {
        let attention = self.attention;
        let SpGroup {
            group, placement, ..
        } = &self.sp_group;
        let plan = self.plan(block, &tensors.each_ref())?;
        let (given, computed) = (tensors[0].dtype(), attention.dtype(&tensors[0]));
        let attended = attend(
            group,
            placement,
            plan,
            tensors.map(|x| x.cast(computed)),
            earlier,
            |heads, tensors, sp_group| Ok(attention.select_on(block, heads, tensors, sp_group)?),
        );
        let (output, saved) = attended.map_err(|error| group.explain(error))?;
        Ok((output.cast(given), saved))
    }

    /// Lets the predictors and the profiler learn, and now and then the planner measure.
    pub fn observe(&self, block: usize, q: &Tensor<4>, k: &Tensor<4>) -> Result<(), Error> {
        self.plan(block, &[q, k])?;
        let observed = self.attention.observe_on(block, [q, k], &self.sp_group);
        observed.map_err(|error| self.sp_group.group.explain(error))?;
        if self.orders.measure[block] {
            let measured = self.measure_union(block, [q, k]);
            measured.map_err(|error| self.sp_group.group.explain(error))?;
        }
        Ok(())
    }

    /// The block's plan, if there is such a block and the tensors fit.
    fn plan(&self, block: usize, tensors: &[&Tensor<4>]) -> Result<&BlockPlan, Error> {
        check(&self.sp_group.group, &self.sp_group.placement, tensors)?;
        let plans = self.plans();
        let refuse = || format!("there is no block {block}: the model has {}", plans.len());
        plans.get(block).ok_or_else(|| Error::Invalid(refuse()))
    }

    fn measure_union(&self, block: usize, [q, k]: [&Tensor<4>; 2]) -> Result<(), Error> {
        let attention = self.attention;
        let SpGroup {
            group, placement, ..
        } = &self.sp_group;
        let heads: Vec<usize> = (0..q.dims()[1]).collect();
        let Some(selection) = attention.select_on(block, &heads, [q, k], &self.sp_group)? else {
            return Ok(());
        };
        let unions = read_unions(&selection, group)?;
        let lines = unions.len();
        let units = unions[0].len();
        let mut masks = vec![Vec::new(); group.ranks()];
        masks[0] = pack(&unions.concat());
        let masks = group.swap_bytes(Kind::Learning, masks)?;
        if group.rank() > 0 {
            return Ok(());
        }
        let mut demand = Demand::new(placement, grain(selection.pattern()), lines)?;
        for (rank, mask) in masks.iter().enumerate() {
            let flags = unpack(mask, lines * units, rank)?;
            let mut wanted = (0..flags.len()).filter(|&at| flags[at]);
            wanted.try_for_each(|at| demand.add(rank, at / units, at % units))?;
        }
        (self.context.planning()).record(block, load(attention, block), &demand)
    }
}
