//! Which parameters Muon updates, and their orthogonalised directions.

use std::collections::BTreeMap;

use burn::tensor::Tensor;
use dsv_comm::Group;
use dsv_dit::Weight;
use dsv_kernels::layers::Bands;

use crate::Error;

/// Values that are orthogonalised together: enough to fill a GPU, in a few hundred MiB.
const BATCH_VALUES: usize = 1 << 26;

/// `Some` for a matrix in a block. Q, K and V have a matrix each.
pub(crate) fn bands(weight: &Weight) -> Option<Bands> {
    match weight.shape()[..] {
        [outputs, inputs] if weight.name().starts_with("blocks.") => {
            Some(Bands::new([inputs, outputs]))
        }
        _ => None,
    }
}

/// The update of each parameter that has `bands`, by its index. `direction` is called once for each,
/// a batch at a time. With `shards`, it gives this rank's part, and that part is returned.
pub(super) fn updates(
    bands: &[Option<Bands>],
    shards: Option<&Group>,
    mut direction: impl FnMut(usize) -> Tensor<1>,
) -> Result<BTreeMap<usize, Tensor<1>>, Error> {
    let mut alike = BTreeMap::<Bands, Vec<usize>>::new();
    for (index, bands) in bands.iter().enumerate() {
        bands.inspect(|&bands| alike.entry(bands).or_default().push(index));
    }
    let mut updates = BTreeMap::new();
    for (bands, indices) in alike {
        for batch in indices.chunks((BATCH_VALUES / bands.values()).max(1)) {
            let whole = |&index: &usize| match shards {
                Some(group) => group.all_gather(direction(index), bands.values()),
                None => Ok(direction(index)),
            };
            let directions = batch.iter().map(whole).collect::<Result<_, _>>()?;
            let own = |update| match shards {
                Some(group) => group.shard(update),
                None => update,
            };
            let found = bands.orthogonalise(directions).into_iter().map(own);
            updates.extend(batch.iter().copied().zip(found));
        }
    }
    Ok(updates)
}
