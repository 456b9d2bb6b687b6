//! Demand-directed routing. Ranks swap masks of what they selected, and owners send only that, in
//! chunks of heads. All chunks set out before any attention starts; local keys are attended to
//! first, then each chunk as it arrives. In the backward pass each chunk's gradients set out as soon
//! as they exist, and the local keys come last.

use std::ops::Range;

use burn::tensor::{DType, Tensor};
use dsv_kernels::Occupancy::BesideTransfers;
use dsv_kernels::{Attended, Selection};
use dsv_planner::Kind;

use super::partial::{among, attend_part, merge, of_heads, part_gradients};
use super::route::{Parcel, Route};
use super::{Pass, SpGroup, pack, read_unions, unpack};
use crate::Error;
use crate::group::{Incoming, Parts};
use crate::tensors::{Form, divide};

/// The other ranks of an SP group. Every list below has an entry for each, in this order.
struct Peers {
    sp_group: SpGroup,
    form: Form,
    /// The one with the sequence's short last span comes last, as the kernels need.
    ranks: Vec<usize>,
}

/// Some heads' traffic with the peers.
struct Chunk {
    heads: Range<usize>,
    incoming: Vec<Route>,
    outgoing: Vec<Route>,
    /// Among the peers' keys.
    selection: Option<Selection>,
    /// What came, kept so that it need not come again for the backward pass.
    received: Vec<Parcel>,
}

pub(super) fn attend(
    sp_group: SpGroup,
    [q, k, v]: [Tensor<4>; 3],
    selection: Option<Selection>,
    known: Option<Attended>,
    chunks: usize,
) -> Result<Pass, Error> {
    let peers = Peers::new(sp_group, &q);
    let keys = Tensor::cat(vec![k, v], 3);
    let mut chunks = peers.chunks(selection.as_ref(), keys.dims(), chunks)?;
    let own = [peers.sp_group.group.rank()];
    let all = 0..q.dims()[1];
    let local = selection.map(|it| among(&it, all, &peers.sp_group.placement, &own));
    let local = local.transpose()?;

    let mut arriving = Vec::new();
    for chunk in &chunks {
        let keys = chunk.of(&keys);
        let mut means = None;
        let parcels = chunk
            .outgoing
            .iter()
            .map(|it| it.pack_keys(&keys, &mut means));
        let parcels = parcels.collect::<Result<_, _>>()?;
        arriving.push(peers.send([Kind::Keys, Kind::Tail], parcels, &chunk.incoming)?);
    }
    let near = || attend_part(BesideTransfers, q.clone(), keys.clone(), local.as_ref());
    let near = known.is_none().then(|| peers.beside(near)).transpose()?;
    let (mut outputs, mut sums) = (Vec::new(), Vec::new());
    for (chunk, arriving) in chunks.iter_mut().zip(arriving) {
        chunk.received = peers.receive(arriving)?;
        let Some(near) = &near else { continue };
        let queries = chunk.of(&q);
        let keys = chunk.keys(&peers.form);
        let far = peers
            .beside(|| attend_part(BesideTransfers, queries, keys, chunk.selection.as_ref()))?;
        let merged = merge(of_heads(near, &chunk.heads), far);
        outputs.push(merged.output.cast(q.dtype()));
        sums.push(merged.log_sum_exp);
    }
    let whole =
        known.unwrap_or_else(|| Attended::new(Tensor::cat(outputs, 1), Tensor::cat(sums, 1)));
    let output = whole.clone();

    let pullback = move |gradient: Tensor<4>| {
        let (mut far_queries, mut returning) = (Vec::new(), Vec::new());
        for chunk in &chunks {
            let queries = chunk.of(&q);
            let keys = chunk.keys(&peers.form);
            let whole = of_heads(&whole, &chunk.heads);
            let gradient = chunk.of(&gradient);
            let (of_queries, of_keys) = peers.beside(|| {
                part_gradients(
                    BesideTransfers,
                    queries,
                    keys,
                    chunk.selection.as_ref(),
                    whole,
                    gradient,
                )
            })?;
            let counts = peers
                .ranks
                .iter()
                .map(|&it| peers.sp_group.placement.count(it));
            let parts = of_keys.split_with_sizes(counts.collect(), 2);
            let parts = chunk.incoming.iter().zip(&parts);
            let parcels = parts
                .map(|(route, part)| route.pack_gradient(part))
                .collect();
            let kinds = [Kind::KeyGradients, Kind::TailGradients];
            returning.push(peers.send(kinds, parcels, &chunk.outgoing)?);
            far_queries.push(of_queries);
        }
        let (of_queries, of_keys) = peers.beside(|| {
            part_gradients(
                BesideTransfers,
                q.clone(),
                keys.clone(),
                local.as_ref(),
                whole.clone(),
                gradient,
            )
        })?;
        let mut totals = Vec::new();
        for (chunk, returning) in chunks.iter().zip(returning) {
            let mut total = chunk.of(&of_keys).cast(DType::F32);
            for (route, parcel) in chunk.outgoing.iter().zip(peers.receive(returning)?) {
                total = total + route.unpack(parcel, &peers.form).cast(DType::F32);
            }
            totals.push(total.cast(q.dtype()));
        }
        let [k, v] = divide(Tensor::cat(totals, 1), 3);
        Ok([of_queries + Tensor::cat(far_queries, 1), k, v])
    };
    Ok((output, Box::new(pullback)))
}

impl Chunk {
    fn of(&self, x: &Tensor<4>) -> Tensor<4> {
        x.clone().narrow(1, self.heads.start, self.heads.len())
    }

    /// The peers' keys, end to end, with stand-ins or zeros for those that stayed home.
    fn keys(&self, form: &Form) -> Tensor<4> {
        let parts = self.incoming.iter().zip(&self.received);
        let parts = parts.map(|(route, parcel)| route.unpack(parcel.clone(), form));
        Tensor::cat(parts.collect(), 2)
    }
}

impl Peers {
    fn new(sp_group: SpGroup, like: &Tensor<4>) -> Self {
        let last = sp_group.placement.owner(sp_group.placement.tokens() - 1);
        let others = (0..sp_group.group.ranks()).filter(|&rank| rank != sp_group.group.rank());
        let mut ranks: Vec<usize> = others.collect();
        ranks.sort_by_key(|&rank| rank == last);
        let form = Form::of(like);
        Self {
            sp_group,
            form,
            ranks,
        }
    }

    /// Runs attention while parcels are on their way.
    fn beside<T>(&self, attend: impl FnOnce() -> T) -> T {
        let timeline = self.sp_group.group.timeline();
        timeline.attention(&self.form.device, attend)
    }

    /// For each peer, what this rank wants of it and what it wants of this rank: a flag for each
    /// of the owner's units, in each line.
    fn swap_demands(&self, selection: &Selection) -> Result<Vec<[Vec<bool>; 2]>, Error> {
        let SpGroup {
            group, placement, ..
        } = &self.sp_group;
        let unions = read_unions(selection, group)?;
        let unit = selection.pattern().unit().keys();
        let of_owner = |owner: usize| -> Vec<bool> {
            let held = placement.held(owner, unit);
            let lines = unions.iter();
            lines
                .flat_map(|union| held.iter().map(|&at| union[at]))
                .collect()
        };
        let mut wanted: Vec<_> = (0..group.ranks()).map(of_owner).collect();
        let masks = group.swap_bytes(Kind::Demands, wanted.iter().map(|it| pack(it)).collect())?;
        let len = wanted[group.rank()].len();
        let both = |&peer: &usize| {
            Ok([
                std::mem::take(&mut wanted[peer]),
                unpack(&masks[peer], len, peer)?,
            ])
        };
        self.ranks.iter().map(both).collect()
    }

    /// Cuts the heads of this rank's keys into at most `count` chunks, and routes each.
    fn chunks(
        &self,
        selection: Option<&Selection>,
        [batch, all_heads, own, width]: [usize; 4],
        count: usize,
    ) -> Result<Vec<Chunk>, Error> {
        let demands = selection.map(|it| self.swap_demands(it)).transpose()?;
        let placement = &self.sp_group.placement;
        let count = count.min(all_heads);
        let chunk = |index: usize| {
            let start = |index: usize| (all_heads * index).div_ceil(count);
            let heads = start(index)..start(index + 1);
            let route = |at: usize, side: usize| {
                let tokens = [placement.count(self.ranks[at]), own][side];
                let shape = [batch, heads.len(), tokens, width];
                let Some((pattern, demands)) =
                    selection.map(Selection::pattern).zip(demands.as_ref())
                else {
                    return Route::whole(shape);
                };
                let lines = demands[at][side].chunks(pattern.units(tokens)).enumerate();
                let lines = lines.filter(|(line, _)| heads.contains(&(line % all_heads)));
                let wanted: Vec<_> = lines.map(|(_, flags)| flags).collect();
                Route::new(shape, &wanted, pattern, &self.form.device)
            };
            let routes = |side| (0..self.ranks.len()).map(|at| route(at, side)).collect();
            let selection = selection.map(|it| among(it, heads.clone(), placement, &self.ranks));
            Ok(Chunk {
                incoming: routes(0),
                outgoing: routes(1),
                selection: selection.transpose()?,
                received: Vec::new(),
                heads,
            })
        };
        (0..count).map(chunk).collect()
    }

    /// Begins to send `parcels`, and to receive those of the `expected` routes.
    fn send(
        &self,
        kinds: [Kind; 2],
        mut parcels: Vec<Parcel>,
        expected: &[Route],
    ) -> Result<Incoming<2>, Error> {
        let group = &self.sp_group.group;
        let list = |side: usize| {
            let mut sends = vec![None; group.ranks()];
            let mut shapes = vec![[0; 2]; group.ranks()];
            for (at, &peer) in self.ranks.iter().enumerate() {
                sends[peer] = parcels[at][side].take();
                shapes[peer] = expected[at].shapes()[side];
            }
            Parts {
                kind: kinds[side],
                sends,
                shapes,
            }
        };
        group.start_together(&self.form, [0, 1].map(list))
    }

    fn receive(&self, incoming: Incoming<2>) -> Result<Vec<Parcel>, Error> {
        let mut rows = incoming.wait()?;
        let mut stand_ins = rows.split_off(self.sp_group.group.ranks());
        let parcel = |&peer: &usize| [rows[peer].take(), stand_ins[peer].take()];
        Ok(self.ranks.iter().map(parcel).collect())
    }
}
