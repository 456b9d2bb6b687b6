//! Which parameters Muon updates, and their orthogonalised directions.

use std::collections::BTreeMap;

use burn::tensor::{Device, Tensor};
use dsv_comm::Group;
use dsv_dit::Weight;
use dsv_layers::{LayerPath, orthogonalise};

use crate::Error;

/// Values that are orthogonalised together. A GPU needs many to be full, in a few hundred MiB.
fn batch_values(device: &Device) -> usize {
    match LayerPath::of(device) {
        LayerPath::Cpu => 1 << 20,
        _ => 1 << 26,
    }
}

/// The shape of a matrix in a block, as the model holds it. Q, K and V have a matrix each.
pub(super) fn matrix(weight: &Weight) -> Option<[usize; 2]> {
    match weight.shape()[..] {
        [outputs, inputs] if weight.in_block() => Some([inputs, outputs]),
        _ => None,
    }
}

/// The indices of the parameters that have a shape in `matrices`, in batches of one shape for so many `ranks`.
pub(super) fn batches(
    matrices: &[Option<[usize; 2]>],
    device: &Device,
    ranks: usize,
) -> Vec<([usize; 2], Vec<usize>)> {
    let mut alike = BTreeMap::<_, Vec<usize>>::new();
    for (index, shape) in matrices.iter().enumerate() {
        shape.inspect(|&shape| alike.entry(shape).or_default().push(index));
    }
    let values = batch_values(device);
    let batches = alike.iter().flat_map(|(&shape, indices)| {
        let batches = indices.chunks((values / (shape[0] * shape[1])).max(1) * ranks);
        batches.map(move |batch| (shape, batch.to_vec()))
    });
    batches.collect()
}

/// The updates of `count` matrices from their `directions`, which lie end to end, in runs with a row for
/// each. With `shards`, both are this rank's part of each matrix, and the ranks share the matrices out.
pub(super) fn updates(
    directions: Tensor<1>,
    count: usize,
    shape: [usize; 2],
    shards: Option<&Group>,
) -> Result<Vec<Tensor<2>>, Error> {
    let len = shape[0] * shape[1];
    let Some(group) = shards else {
        return Ok(vec![orthogonalise(directions, shape).reshape([count, len])]);
    };
    let update = |whole: Tensor<2>| {
        let [count, padded] = whole.dims();
        let matrices = whole.clone().narrow(1, 0, len).reshape([count * len]);
        let updates = orthogonalise(matrices, shape).reshape([count, len]);
        match padded == len {
            true => updates,
            false => whole.slice_assign([0..count, 0..len], updates),
        }
    };
    let parts = directions.reshape([count, len.div_ceil(group.ranks())]);
    Ok(group.map_rows(parts, update)?)
}
