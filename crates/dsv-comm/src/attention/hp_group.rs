//! Head-wise parallelism: from all heads of a rank's tokens to some heads of an HP group's, and back.

use std::array::from_fn;
use std::sync::Arc;

use burn::tensor::Tensor;
use dsv_planner::{BlockPlan, Kind, Placement};

use super::sp_group::sequence_order;
use crate::rows::{Block, Order, Place, Table};
use crate::tensors::{Form, inverse};
use crate::{Error, Group};

pub(super) struct HpGroup {
    group: Group,
    form: Form,
    /// That of this rank's tokens with all heads.
    shape: [usize; 4],
    members: Vec<Member>,
    /// `None` where nothing moves. It starts with the numbers from 0, for a list that keeps its order.
    table: Option<Arc<Table>>,
}

struct Member {
    heads: usize,
    tokens: usize,
    /// Where its heads lie among all, and where its tokens lie among the group's.
    places: [Place; 2],
}

/// How a rank holds a tensor.
#[derive(Clone, Copy)]
enum Held {
    Tokens,
    Heads,
}

fn in_order(item: usize) -> Place {
    Place {
        item,
        heads: 0,
        spans: 0,
    }
}

impl HpGroup {
    pub fn new(
        all: &Group,
        placement: &Placement,
        plan: &BlockPlan,
        like: &Tensor<4>,
    ) -> Result<Self, Error> {
        let ranks = plan.strategy.hp_group(plan.strategy.place(all.rank()).0);
        let (span, form) = (placement.span(), Form::of(like));
        let heads = plan.heads.concat();
        let spans = inverse(&sequence_order(placement, &ranks, span));
        let counting = heads.len().max(spans.len());
        let mut starts = [counting, counting + heads.len()];
        let member = |(&rank, heads): (&usize, &Vec<usize>)| {
            let (heads, tokens) = (heads.len(), placement.count(rank));
            let mut places = [in_order(0); 2];
            [places[0].heads, places[1].spans] = starts;
            starts = [starts[0] + heads, starts[1] + tokens.div_ceil(span)];
            Member {
                heads,
                tokens,
                places,
            }
        };
        let moves = ranks.len() > 1 || !heads.is_sorted();
        let entries = (0..counting).chain(heads).chain(spans);
        Ok(Self {
            group: all.subgroup(&ranks)?,
            shape: like.dims(),
            members: ranks.iter().zip(&plan.heads).map(member).collect(),
            table: moves.then(|| all.tables().get(entries, span, &form.device)),
            form,
        })
    }

    /// `None` on a rank that was dealt no head.
    pub fn to_heads<const N: usize>(
        &self,
        tensors: [Tensor<4>; N],
    ) -> Result<Option<[Tensor<4>; N]>, Error> {
        self.swap(Some(tensors), [Held::Tokens, Held::Heads], Order::ByHead)
    }

    pub fn to_tokens<const N: usize>(
        &self,
        tensors: Option<[Tensor<4>; N]>,
        order: Order,
    ) -> Result<[Tensor<4>; N], Error> {
        let swapped = self.swap(tensors, [Held::Heads, Held::Tokens], order)?;
        Ok(swapped.expect("every rank has tokens"))
    }

    /// The tensors travel together, along the batch.
    fn swap<const N: usize>(
        &self,
        tensors: Option<[Tensor<4>; N]>,
        [before, after]: [Held; 2],
        order: Order,
    ) -> Result<Option<[Tensor<4>; N]>, Error> {
        let Some(table) = &self.table else {
            return Ok(tensors);
        };
        let [batch, all_heads, _, width] = self.shape;
        let rank = self.group.rank();
        let own = &self.members[rank];
        // What belongs to a member, of a tensor that this rank holds in one way.
        let part = |held, member: &Member| match held {
            Held::Tokens => [batch, member.heads, own.tokens],
            Held::Heads => [batch, own.heads, member.tokens],
        };
        let packed = |[batch, heads, tokens]: [usize; 3]| [N * batch, heads, tokens, width];
        let leaving = |source: &Tensor<4>, member: &Member, to| Block {
            source: source.clone(),
            from: member.places[before as usize],
            to,
            sizes: part(before, member),
        };
        let pack = |(at, member): (usize, &Member)| {
            let shape = packed(part(before, member));
            let tensors = tensors
                .as_ref()
                .filter(|_| at != rank && !shape.contains(&0))?;
            let blocks = (0..N).map(|n| leaving(&tensors[n], member, in_order(n * batch)));
            Some(table.assemble(shape, Order::ByHead, blocks.collect()))
        };
        let sends = self.members.iter().enumerate().map(pack).collect();
        let expected = |from: usize| packed(part(after, &self.members[from]));
        let received = self
            .group
            .start(Kind::Heads, &self.form, sends, expected)?
            .wait()?;

        let shape = match after {
            Held::Tokens => [batch, all_heads, own.tokens, width],
            Held::Heads => [
                batch,
                own.heads,
                self.members.iter().map(|it| it.tokens).sum(),
                width,
            ],
        };
        let join = |n: usize| {
            let arrived = received
                .iter()
                .zip(&self.members)
                .filter_map(|(source, member)| {
                    Some(Block {
                        source: source.clone()?,
                        from: in_order(n * batch),
                        to: member.places[after as usize],
                        sizes: part(after, member),
                    })
                });
            let stays = tensors.iter().filter(|_| own.heads > 0);
            let stays = stays.map(|all| leaving(&all[n], own, own.places[after as usize]));
            table.assemble(shape, order, arrived.chain(stays).collect())
        };
        Ok((!shape.contains(&0)).then(|| from_fn(join)))
    }
}
