//! A sequence that lies on one rank or several, and true attention over it while every key stays home.

use burn::tensor::{DType, Tensor, TensorData};
use dsv_kernels::{Error, MAX_PROXIES, Summary, Unit, attention_mass, critical_keys, forward};

use crate::sample::{read, rows_at};

/// Those of a sample for learning.
const FEW_QUERIES: usize = 128;

/// The ranks that share one sequence, as one of them sees it. Each holds whole groups of queries
/// and whole units of keys, and all call the same methods in the same order.
pub trait Shards {
    /// The number of ranks.
    fn ranks(&self) -> usize;

    /// Tokens in the whole sequence, of which this rank holds `own`.
    fn tokens(&self, own: usize) -> usize;

    /// With the sequence cut into runs of `run` tokens, the runs that this rank holds, ascending.
    fn held(&self, own: usize, run: usize) -> Vec<usize>;

    /// `x` has a row on its third axis for each held run. Returns the whole sequence's rows.
    fn join(&self, x: Tensor<4>, run: usize) -> Result<Tensor<4>, Error>;

    /// Every rank's `x`, in the order of ranks.
    fn each(&self, x: Tensor<4>) -> Result<Vec<Tensor<4>>, Error>;

    /// The sum of every rank's `x`, equal to the bit on all of them.
    fn sum(&self, x: Tensor<4>) -> Result<Tensor<4>, Error>;

    /// The summary of the whole sequence, from each rank's own.
    fn join_summaries(&self, own: Summary) -> Result<Summary, Error> {
        let tokens = self.tokens(own.tokens());
        let run = own.run();
        own.map(tokens, |rows| self.join(rows, run))
    }
}

/// A rank that holds the whole sequence. Only here may queries and keys differ in number.
#[derive(Clone, Copy, Debug)]
pub struct OneRank;

impl Shards for OneRank {
    fn ranks(&self) -> usize {
        1
    }

    fn tokens(&self, own: usize) -> usize {
        own
    }

    fn held(&self, own: usize, run: usize) -> Vec<usize> {
        (0..own.div_ceil(run)).collect()
    }

    fn join(&self, x: Tensor<4>, _: usize) -> Result<Tensor<4>, Error> {
        Ok(x)
    }

    fn each(&self, x: Tensor<4>) -> Result<Vec<Tensor<4>>, Error> {
        Ok(vec![x])
    }

    fn sum(&self, x: Tensor<4>) -> Result<Tensor<4>, Error> {
        Ok(x)
    }
}

/// Some `rows` of the whole sequence in f32, from whichever rank holds each. `x` has a row for each
/// `run` of this rank's tokens.
pub(crate) fn rows_of(
    x: Tensor<4>,
    run: usize,
    rows: impl IntoIterator<Item = usize>,
    shards: &dyn Shards,
) -> Result<Tensor<4>, Error> {
    if shards.ranks() == 1 {
        return Ok(rows_at(x, rows.into_iter()).cast(DType::F32));
    }
    let held = shards.held(x.dims()[2] * run, run);
    if held.len() != x.dims()[2] {
        return Err(Error::Shape(format!(
            "{:?} is not this rank's {} rows",
            x.dims(),
            held.len()
        )));
    }
    let find = |row| held.binary_search(&row).ok();
    let found: Vec<_> = rows.into_iter().map(find).collect();
    let own: Vec<f32> = found.iter().map(|it| f32::from(it.is_some())).collect();
    let own = TensorData::new(own, [1, 1, found.len(), 1]);
    let picked = rows_at(x, found.into_iter().map(Option::unwrap_or_default)).cast(DType::F32);
    let own = Tensor::<4>::from_data(own, (&picked.device(), DType::F32));
    shards.sum(picked * own)
}

/// Sampled queries as they came. In bf16 they meet their keys on the tensor cores.
fn in_type_of(k: &Tensor<4>, queries: &Tensor<4>) -> Tensor<4> {
    queries.clone().cast(k.dtype())
}

/// The true attention on each unit of the whole sequence, averaged over each `pool` of `queries`,
/// which every rank has. `pool` is a power of two that divides them.
pub(crate) fn mean_attention(
    queries: &Tensor<4>,
    k: &Tensor<4>,
    pool: usize,
    unit: Unit,
    shards: &dyn Shards,
) -> Result<Tensor<4>, Error> {
    let [batch, heads, count, _] = queries.dims();
    let queries = &in_type_of(k, queries);
    if shards.ranks() == 1 {
        // No query needs a weight of its own, so the kernel does most of the averaging.
        // On tensor cores a cube takes eight lines, so a small sample needs more of them.
        let spread = k.dtype() == DType::BF16 && unit != Unit::Key && count <= FEW_QUERIES;
        let fused = pool.min(if spread { 2 } else { MAX_PROXIES });
        let mass = attention_mass(queries, k, fused, unit)?;
        let lines = count / pool;
        let units = mass.dims()[3];
        let mass = mass.reshape([batch * heads, lines, pool / fused, units]);
        return Ok(mass.mean_dim(2).reshape([batch, heads, lines, units]));
    }
    let shares = own_share(queries, k, shards)?;
    let of_line = |first: usize| {
        let [queries, shares] = [queries, &shares].map(|x| x.clone().narrow(2, first, pool));
        Ok((attention_mass(&queries, k, 1, unit)? * shares).mean_dim(2))
    };
    let lines = (0..count).step_by(pool).map(of_line);
    let mass = Tensor::cat(lines.collect::<Result<_, Error>>()?, 2);
    Ok(shards
        .join(mass.swap_dims(2, 3), unit.keys())?
        .swap_dims(2, 3))
}

/// The share of each query's attention that falls on this rank's keys, `[batch, heads, queries, 1]`.
/// A softmax over those keys alone, times this, is their part of the softmax over all.
pub(crate) fn own_share(
    queries: &Tensor<4>,
    k: &Tensor<4>,
    shards: &dyn Shards,
) -> Result<Tensor<4>, Error> {
    let attended = forward(in_type_of(k, queries), k.clone(), k.clone(), None)?;
    let own: Tensor<4> = attended.log_sum_exp.unsqueeze_dim(3);
    let all = Tensor::cat(shards.each(own.clone())?, 3);
    let largest = all.clone().max_dim(3);
    Ok((own - largest.clone()).exp() / (all - largest).exp().sum_dim(3))
}

/// For each query, the fewest keys of the whole sequence that hold `mass` of its attention.
///
/// Over several ranks it is a radix select on the bits of the keys' probabilities, a byte at a time, so that only
/// histograms travel. Keys that agree in the first 24 bits count as equal.
pub(crate) fn count_critical_keys(
    queries: &Tensor<4>,
    k: &Tensor<4>,
    mass: f32,
    shards: &dyn Shards,
) -> Result<Tensor<3>, Error> {
    const BINS: usize = 256;
    let queries = &in_type_of(k, queries);
    if shards.ranks() == 1 {
        return critical_keys(queries, k, mass);
    }
    let [batch, heads, count, _] = queries.dims();
    let keys = k.dims()[2];
    let lines = batch * heads * count;
    let options = (&k.device(), DType::F32);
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
