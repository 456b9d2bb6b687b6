//! Attention to a part of the keys, and how the parts merge. K and V lie side by side in one
//! tensor here, `[batch, heads, keys, 2 * head_dim]`, as they travel.

use std::ops::Range;

use burn::tensor::{DType, Tensor};
use dsv_kernels::{Attended, Occupancy, Selection};
use dsv_planner::Placement;

use crate::Error;
use crate::tensors::divide;

/// What some `heads` selected among the keys of `owners`, laid end to end. An owner whose last span
/// is short must come last.
pub(super) fn among(
    selection: &Selection,
    heads: Range<usize>,
    placement: &Placement,
    owners: &[usize],
) -> Result<Selection, Error> {
    let held = |&owner: &usize| placement.held(owner, selection.pattern().unit().keys());
    let units = Vec::from_iter(owners.iter().flat_map(held));
    let keys = owners.iter().map(|&owner| placement.count(owner)).sum();
    Ok(selection.part(heads, &units, keys)?)
}

pub(super) fn attend_part(
    occupancy: Occupancy,
    q: Tensor<4>,
    keys: Tensor<4>,
    selection: Option<&Selection>,
) -> Result<Attended, Error> {
    let [k, v] = divide(keys, 3);
    Ok(occupancy.forward(q, k, v, selection)?)
}

/// These keys' part of dQ, and their dK and dV. `whole` is the result over all keys.
pub(super) fn part_gradients(
    occupancy: Occupancy,
    q: Tensor<4>,
    keys: Tensor<4>,
    selection: Option<&Selection>,
    whole: Attended,
    gradient: Tensor<4>,
) -> Result<(Tensor<4>, Tensor<4>), Error> {
    let [k, v] = divide(keys, 3);
    let found = occupancy.backward(q, k, v, selection, whole, gradient)?;
    Ok((found.q, Tensor::cat(vec![found.k, found.v], 3)))
}

pub(super) fn of_heads(attended: &Attended, heads: &Range<usize>) -> Attended {
    let first = heads.start;
    let count = heads.len();
    Attended::new(
        attended.output.clone().narrow(1, first, count),
        attended.log_sum_exp.clone().narrow(1, first, count),
    )
}

/// The result over the keys of both, in f32: each output weighs as much as its sum of exponentials.
pub(super) fn merge(a: Attended, b: Attended) -> Attended {
    // The clamps give a query with no key an output of zero instead of NaN.
    let largest = a.log_sum_exp.clone().max_pair(b.log_sum_exp.clone());
    let largest = largest.clamp_min(-1e30);
    let weights = [a.log_sum_exp, b.log_sum_exp].map(|it| (it - largest.clone()).exp());
    let sum = weights[0].clone() + weights[1].clone();
    let [of_a, of_b] = weights.map(|it| (it / sum.clone().clamp_min(1e-30)).unsqueeze_dim::<4>(3));
    let output = a.output.cast(DType::F32) * of_a + b.output.cast(DType::F32) * of_b;
    Attended::new(output, largest + sum.log())
}
