//! A sequence that lies on several ranks, and true attention over it while every key stays home.

use burn::tensor::{DType, Tensor, TensorData};
use dsv_kernels::{Error, Unit, attention_mass, forward};

use crate::sample::read;
use crate::sample::rows_at;

/// The ranks that share one sequence, as one of them sees it. Each holds whole groups of queries
/// and whole units of keys, and all call the same methods in the same order.
#[doc(hidden)]
pub trait Shards {
    /// The number of ranks.
    fn ranks(&self) -> usize;

    /// Tokens in the whole sequence.
    fn tokens(&self) -> usize;

    /// With the sequence cut into runs of `run` tokens, the runs that this rank holds, ascending.
    fn held(&self, run: usize) -> Vec<usize>;

    /// `x` has a row on its third axis for each held run. Returns the whole sequence's rows.
    fn join(&self, x: Tensor<4>, run: usize) -> Result<Tensor<4>, Error>;

    /// Every rank's `x`, in the order of ranks.
    fn each(&self, x: Tensor<4>) -> Result<Vec<Tensor<4>>, Error>;

    /// The sum of every rank's `x`, equal to the bit on all of them.
    fn sum(&self, x: Tensor<4>) -> Result<Tensor<4>, Error>;
}

/// Some `rows` of the whole sequence, from whichever rank holds each. `x` has this rank's.
pub(crate) fn rows_across(
    x: Tensor<4>,
    run: usize,
    rows: impl Iterator<Item = usize>,
    shards: &dyn Shards,
) -> Result<Tensor<4>, Error> {
    let held = shards.held(run);
    if held.len() != x.dims()[2] {
        return Err(Error::Shape(format!(
            "{:?} is not this rank's {} rows",
            x.dims(),
            held.len()
        )));
    }
    let found: Vec<_> = rows.map(|row| held.binary_search(&row).ok()).collect();
    let own: Vec<f32> = found.iter().map(|it| f32::from(it.is_some())).collect();
    let own = TensorData::new(own, [1, 1, found.len(), 1]);
    let picked = rows_at(x, found.into_iter().map(Option::unwrap_or_default)).cast(DType::F32);
    let own = Tensor::<4>::from_data(own, (&picked.device(), DType::F32));
    shards.sum(picked * own)
}

/// [`rows_across`], or without `shards` the `rows` of `x` itself, in f32.
pub(crate) fn rows_of(
    x: Tensor<4>,
    run: usize,
    rows: &[usize],
    shards: Option<&dyn Shards>,
) -> Result<Tensor<4>, Error> {
    let rows = rows.iter().copied();
    match shards {
        None => Ok(rows_at(x, rows).cast(DType::F32)),
        Some(shards) => rows_across(x, run, rows, shards),
    }
}

/// [`Shards::join`], if there are shards.
pub(crate) fn whole(
    x: Tensor<4>,
    run: usize,
    shards: Option<&dyn Shards>,
) -> Result<Tensor<4>, Error> {
    shards.map_or(Ok(x.clone()), |shards| shards.join(x, run))
}

/// [`Shards::sum`], if there are shards.
pub(crate) fn summed(x: Tensor<4>, shards: Option<&dyn Shards>) -> Result<Tensor<4>, Error> {
    shards.map_or(Ok(x.clone()), |shards| shards.sum(x))
}

/// The share of each query's attention that falls on this rank's keys, `[batch, heads, queries, 1]`.
/// A softmax over those keys alone, times this, is their part of the softmax over all.
pub(crate) fn own_share(
    queries: &Tensor<4>,
    k: &Tensor<4>,
    shards: &dyn Shards,
) -> Result<Tensor<4>, Error> {
    let attended = forward(queries.clone().cast(k.dtype()), k.clone(), k.clone(), None)?;
    let own: Tensor<4> = attended.log_sum_exp.unsqueeze_dim(3);
    let all = Tensor::cat(shards.each(own.clone())?, 3);
    let largest = all.clone().max_dim(3);
    Ok((own - largest.clone()).exp() / (all - largest).exp().sum_dim(3))
}

/// For each query, the fewest keys of the whole sequence that hold `mass` of its attention.
///
/// It is a radix select on the bits of the keys' probabilities, a byte at a time, so that only
/// histograms travel. Keys that agree in the first 24 bits count as equal.
pub(crate) fn critical_keys_across(
    queries: &Tensor<4>,
    k: &Tensor<4>,
    mass: f32,
    shards: &dyn Shards,
) -> Result<Tensor<3>, Error> {
    const BINS: usize = 256;
    let ([batch, heads, count, _], keys) = (queries.dims(), k.dims()[2]);
    let (lines, options) = (batch * heads * count, (&k.device(), DType::F32));
    let shares = read(attention_mass(queries, k, 1, Unit::Key)? * own_share(queries, k, shards)?)?;
    // For each query: the threshold's leading bits, the keys above it, and the mass still missing.
    let mut states = vec![(0, 0.0, mass); lines];
    for shift in [23, 15, 7] {
        let mut bins = vec![[0.0_f32; 2]; lines * BINS];
        for (line, shares) in shares.chunks(keys).enumerate() {
            for &share in shares {
                let leading = share.abs().to_bits() as usize >> shift;
                if leading / BINS == states[line].0 {
                    let [keys, held] = &mut bins[line * BINS + leading % BINS];
                    (*keys, *held) = (*keys + 1.0, *held + share);
                }
            }
        }
        let bins = TensorData::new(bins.into_flattened(), [1, lines, BINS, 2]);
        let bins = read(shards.sum(Tensor::from_data(bins, options))?)?;
        for ((leading, above, missing), bins) in states.iter_mut().zip(bins.chunks(2 * BINS)) {
            let lowest = bins.iter().position(|&it| it > 0.0).unwrap_or(0) / 2;
            let mut bin = BINS - 1;
            while bin > lowest && bins[2 * bin + 1] < *missing {
                (*above, *missing) = (*above + bins[2 * bin], *missing - bins[2 * bin + 1]);
                bin -= 1;
            }
            *leading = *leading * BINS + bin;
            if shift == 7 {
                *above += bins[2 * bin].min((bins[2 * bin] * *missing / bins[2 * bin + 1]).ceil());
            }
        }
    }
    let counts: Vec<f32> = states.into_iter().map(|(_, above, _)| above).collect();
    let counts = TensorData::new(counts, [batch, heads, count]);
    Ok(Tensor::from_data(counts, options))
}
