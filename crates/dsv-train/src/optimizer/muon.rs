//! Which parameters Muon updates, and their orthogonalised directions.

use std::collections::BTreeMap;

use burn::tensor::{Device, Tensor};
use dsv_comm::Group;
use dsv_dit::Weight;
use dsv_kernels::layers::{LayerPath, orthogonalise};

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

/// The update of each parameter that has a shape in `matrices`, by its index. `direction` is called once for each,
/// a batch at a time. With `shards`, it gives this rank's part, and that part is returned.
pub(super) fn updates(
    matrices: &[Option<[usize; 2]>],
    device: &Device,
    shards: Option<&Group>,
    mut direction: impl FnMut(usize) -> Tensor<1>,
) -> Result<BTreeMap<usize, Tensor<1>>, Error> {
    let mut alike = BTreeMap::<_, Vec<usize>>::new();
    for (index, shape) in matrices.iter().enumerate() {
        shape.inspect(|&shape| alike.entry(shape).or_default().push(index));
    }
    let mut updates = BTreeMap::new();
    for (shape, indices) in alike {
        let len = shape[0] * shape[1];
        for batch in indices.chunks((batch_values(device) / len).max(1)) {
            let whole = |&index: &usize| match shards {
                Some(group) => group.all_gather(direction(index), len),
                None => Ok(direction(index)),
            };
            let directions = batch.iter().map(whole).collect::<Result<_, _>>()?;
            let own = |update| match shards {
                Some(group) => group.shard(update),
                None => update,
            };
            let found = orthogonalise(directions, shape).into_iter().map(own);
            updates.extend(batch.iter().copied().zip(found));
        }
    }
    Ok(updates)
}
