//! Ring attention: every rank's keys pass all the others, and each hop travels under the last one's
//! work. In the backward pass they go round again, and their gradients follow them home.

use burn::tensor::{DType, Tensor};
use dsv_kernels::{Attended, Occupancy, Selection};
use dsv_planner::Kind;

use super::partial::{among, attend_part, merge, part_gradients};
use super::{Pass, SpGroup};
use crate::Error;
use crate::group::Incoming;
use crate::tensors::{Form, divide, resized, total};

pub(super) fn attend(
    sp_group: SpGroup,
    [q, k, v]: [Tensor<4>; 3],
    selection: Option<Selection>,
    known: Option<Attended>,
) -> Result<Pass, Error> {
    let ring = Ring(sp_group);
    let keys = Tensor::cat(vec![k, v], 3);
    let of_step = |step| {
        let part = |it| among(it, 0..q.dims()[1], &ring.0.placement, &[ring.owner(step)]);
        selection.as_ref().map(part).transpose()
    };
    let selections: Vec<_> = (0..ring.0.group.ranks())
        .map(of_step)
        .collect::<Result<_, _>>()?;

    let mut whole = known;
    if whole.is_none() {
        ring.go_round(keys.clone(), |step, held, occupancy| {
            let part = attend_part(occupancy, q.clone(), held, selections[step].as_ref())?;
            whole = whole.take().into_iter().chain([part]).reduce(merge);
            Ok(())
        })?;
    }
    let whole = whole.expect("a ring has a rank");
    let whole = Attended::new(whole.output.cast(q.dtype()), whole.log_sum_exp);
    let output = whole.clone();

    let pullback = move |gradient: Tensor<4>| {
        let mut of_queries = Tensor::zeros(q.dims(), (&q.device(), DType::F32));
        let mut of_own_keys = Vec::new();
        let mut following = None;
        ring.go_round(keys.clone(), |step, held, occupancy| {
            let selection = selections[step].as_ref();
            let gradient = gradient.clone();
            let (part, of_held) = part_gradients(
                occupancy,
                q.clone(),
                held,
                selection,
                whole.clone(),
                gradient,
            )?;
            of_queries = of_queries.clone() + part.cast(DType::F32);
            if step == 0 {
                of_own_keys.push(of_held);
                return Ok(());
            }
            let so_far = following.take().map(arrived).transpose()?;
            let sum = total(so_far.into_iter().chain([of_held]).collect());
            following = Some(ring.pass_on(Kind::KeyGradients, sum, step)?);
            Ok(())
        })?;
        of_own_keys.extend(following.map(arrived).transpose()?);
        let [k, v] = divide(total(of_own_keys), 3);
        Ok([of_queries.cast(q.dtype()), k, v])
    };
    Ok((output, Box::new(pullback)))
}

struct Ring(SpGroup);

impl Ring {
    /// Whose keys this rank holds at `step`.
    fn owner(&self, step: usize) -> usize {
        let group = &self.0.group;
        (group.rank() + group.ranks() - step) % group.ranks()
    }

    fn go_round(
        &self,
        mut held: Tensor<4>,
        mut visit: impl FnMut(usize, Tensor<4>, Occupancy) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let last = self.0.group.ranks() - 1;
        for step in 0..last {
            let next = self.pass_on(Kind::Keys, held.clone(), step)?;
            visit(step, held, Occupancy::BesideTransfers)?;
            held = arrived(next)?;
        }
        visit(last, held, Occupancy::Full)
    }

    /// Sends the next rank what belongs to this step's owner, and receives the next step's.
    fn pass_on(&self, kind: Kind, x: Tensor<4>, step: usize) -> Result<Incoming<4>, Error> {
        let SpGroup {
            group, placement, ..
        } = &self.0;
        let (form, shape, mut parts) = (Form::of(&x), x.dims(), vec![None; group.ranks()]);
        parts[(group.rank() + 1) % group.ranks()] = Some(x);
        let coming = resized(shape, 2, placement.count(self.owner(step + 1)));
        group.start(kind, &form, parts, |from| match from == self.owner(1) {
            true => coming,
            false => [0; 4],
        })
    }
}

fn arrived(incoming: Incoming<4>) -> Result<Tensor<4>, Error> {
    let mut parts = incoming.wait()?.into_iter().flatten();
    Ok(parts.next().expect("the previous rank sends"))
}
