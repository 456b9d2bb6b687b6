//! One block's attention across ranks: an HP group swaps tokens for heads, each SP group attends
//! to its heads by one of three routings, and the HP group swaps back.

mod direct;
mod hp_group;
mod mask;
mod packing;
mod partial;
mod ring;
mod route;
mod sp_group;

use burn::tensor::Tensor;
use dsv_kernels::{Attended, Pattern, Selection, backward, forward};
use dsv_planner::{BlockPlan, Grain, Kind, Placement, Routing};
use hp_group::HpGroup;
pub(crate) use mask::{pack, read_unions, unpack};
pub(crate) use sp_group::SpGroup;

use crate::node::{Pullback, attach};
use crate::rows::Order;
use crate::tensors::divide;
use crate::{Error, Group};

/// A result, and the way back to the gradients of Q, K and V.
type Pass = (Attended, Pullback<3>);

/// What a rank keeps of a block's attention, so that recomputing the block need not attend again.
/// It takes about as much memory as the rank's queries do.
#[derive(Debug)]
pub struct SavedShare {
    output: Tensor<4>,
    /// The selection and the log-sum-exp of the heads that the rank was dealt, if it was dealt any.
    heads: Option<(Option<Selection>, Tensor<3>)>,
}

/// Differentiable attention over a sequence that the ranks of `group` share.
///
/// `q`, `k`, `v` and the result are `[batch, heads, tokens, head_dim]`, with the tokens that
/// `placement` gives this rank. A `selection` is for the whole sequence, and the same on all ranks.
pub fn attention(
    group: &Group,
    placement: &Placement,
    plan: &BlockPlan,
    [q, k, v]: [Tensor<4>; 3],
    selection: Option<&Selection>,
) -> Result<Tensor<4>, Error> {
    let [batch, all_heads, ..] = q.dims();
    let attended = attend(
        group,
        placement,
        plan,
        [q, k, v],
        None,
        |heads, [q, _], sp_group| {
            let Some(selection) = selection else {
                return Ok(None);
            };
            let pattern = selection.pattern();
            let lists = selection.to_lists()?;
            let groups = pattern.groups(placement.tokens());
            grain(pattern).check(placement.span())?;
            if lists.len() != batch * all_heads * groups {
                return Err(Error::Invalid(format!(
                    "the selection is not for {batch} x {all_heads} heads of {} tokens",
                    placement.tokens()
                )));
            }
            let own = sp_group
                .placement
                .held(sp_group.group.rank(), pattern.group());
            let sizes = [batch, heads.len(), q.dims()[2], placement.tokens()];
            let list = |item: usize, head: usize, group: usize| {
                lists[(item * all_heads + heads[head]) * groups + own[group]].clone()
            };
            Ok(Some(Selection::from_lists(
                pattern,
                sizes,
                &q.device(),
                list,
            )?))
        },
    );
    Ok(attended?.0)
}

pub(crate) fn grain(pattern: Pattern) -> Grain {
    Grain::new(pattern.group(), pattern.unit().keys(), pattern.tail())
}

/// `select` gets this rank's heads with their Q and K, once the HP group has swapped. With what an
/// `earlier` call on the same inputs saved, only the backward pass is prepared.
pub(crate) fn attend(
    group: &Group,
    placement: &Placement,
    plan: &BlockPlan,
    inputs: [Tensor<4>; 3],
    earlier: Option<SavedShare>,
    select: impl FnOnce(&[usize], [&Tensor<4>; 2], &SpGroup) -> Result<Option<Selection>, Error>,
) -> Result<(Tensor<4>, SavedShare), Error> {
    check(group, placement, &inputs.each_ref())?;
    plan.check(group.ranks(), inputs[0].dims()[1])?;
    let strategy = plan.strategy;
    let (_, sp_group) = plan.strategy.place(group.rank());
    let hp_group = HpGroup::new(group, placement, plan, &inputs[0])?;
    let heads = &plan.heads[sp_group];
    let sp_group = SpGroup {
        group: group.subgroup(&strategy.sp_group(sp_group))?,
        placement: placement.among_hp_groups(strategy),
        kind: Kind::Summaries,
    };
    let chunks = strategy.chunks(inputs[0].dims()[1]);
    let within_sp_group = |tensors, selection, known| {
        let sp_group = sp_group.clone();
        match strategy.routing {
            _ if strategy.sequence_ranks == 1 => alone(tensors, selection, known),
            Routing::Direct => direct::attend(sp_group, tensors, selection, known, chunks),
            Routing::Ring => ring::attend(sp_group, tensors, selection, known),
            Routing::AllGather => gathered(sp_group, tensors, selection, known),
            other => Err(Error::Invalid(format!(
                "the routing {other:?} needs a newer dsv-comm"
            ))),
        }
    };
    let [q, k, v] = inputs.clone().map(Tensor::inner);
    let mut pullback = None;
    let saved = match earlier {
        Some(saved) => {
            check(group, placement, &[&q, &saved.output])?;
            let swapped = hp_group.to_heads([q, k, v, saved.output.clone()])?;
            if let Some(([q, k, v, output], (selection, sums))) = swapped.zip(saved.heads.clone()) {
                let known = Some(Attended::new(output, sums));
                pullback = Some(within_sp_group([q, k, v], selection, known)?.1);
            }
            saved
        }
        None => {
            let (mut output, mut own) = (None, None);
            if let Some([q, k, v]) = hp_group.to_heads([q, k, v])? {
                let selection = select(heads, [&q, &k], &sp_group)?;
                let (attended, back) = within_sp_group([q, k, v], selection.clone(), None)?;
                (output, pullback) = (Some([attended.output]), Some(back));
                own = Some((selection, attended.log_sum_exp));
            }
            let [output] = hp_group.to_tokens(output, Order::ByToken)?;
            SavedShare { output, heads: own }
        }
    };
    let pullback: Pullback<3> = Box::new(move |gradient| {
        let swapped = hp_group.to_heads([gradient])?.zip(pullback.as_ref());
        let gradients = swapped.map(|([gradient], pullback)| pullback(gradient));
        hp_group.to_tokens(gradients.transpose()?, Order::ByHead)
    });
    Ok((attach(group, inputs, saved.output.clone(), pullback), saved))
}

/// Refuses tensors that are not all this rank's tokens, in one shape and type.
pub(crate) fn check(
    group: &Group,
    placement: &Placement,
    tensors: &[&Tensor<4>],
) -> Result<(), Error> {
    let rank = group.rank();
    let first = tensors[0];
    let shape = first.dims();
    let held = placement.count(rank);
    let alike = |x: &&Tensor<4>| x.dims() == shape && x.dtype() == first.dtype();
    if placement.ranks() != group.ranks() {
        return Err(Error::Invalid(format!(
            "the tokens are placed on {} ranks, but the group has {}",
            placement.ranks(),
            group.ranks()
        )));
    }
    if shape[2] != held || shape.contains(&0) || !tensors.iter().all(alike) {
        let found: Vec<_> = tensors.iter().map(|x| (x.dims(), x.dtype())).collect();
        return Err(Error::Invalid(format!(
            "rank {rank} needs tensors of one type and shape [batch, heads, {held}, head_dim], \
             not {found:?}"
        )));
    }
    Ok(())
}

/// Attention when every key is here. As in the routings, a result that is `known` is not computed.
fn alone(
    [q, k, v]: [Tensor<4>; 3],
    selection: Option<Selection>,
    known: Option<Attended>,
) -> Result<Pass, Error> {
    let attended = known.map_or_else(
        || forward(q.clone(), k.clone(), v.clone(), selection.as_ref()),
        Ok,
    )?;
    let output = attended.clone();
    let pullback = move |gradient| {
        let (q, k, v) = (q.clone(), k.clone(), v.clone());
        let found = backward(q, k, v, selection.as_ref(), attended.clone(), gradient)?;
        Ok([found.q, found.k, found.v])
    };
    Ok((output, Box::new(pullback)))
}

fn gathered(
    sp_group: SpGroup,
    [q, k, v]: [Tensor<4>; 3],
    selection: Option<Selection>,
    known: Option<Attended>,
) -> Result<Pass, Error> {
    let [k, v] = divide(
        sp_group.gather(Kind::Keys, Tensor::cat(vec![k, v], 3), 1)?,
        3,
    );
    let (output, pullback) = alone([q, k, v], selection, known)?;
    let pullback = move |gradient| {
        let [q, k, v] = pullback(gradient)?;
        let [k, v] = divide(
            sp_group.reduce(Kind::KeyGradients, Tensor::cat(vec![k, v], 3))?,
            3,
        );
        Ok([q, k, v])
    };
    Ok((output, Box::new(pullback)))
}
