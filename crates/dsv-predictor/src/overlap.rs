//! How many of their critical keys the queries of a group share.

use burn::tensor::Tensor;
use dsv_kernels::{Error, Unit};
use dsv_random::Key;

use crate::Shards;
use crate::profile::CRITICAL_MASS;
use crate::sample::read;
use crate::shards::{mean_attention, rows_of};

/// The queries that stand for a group, one from each quarter.
const PROBES: usize = 4;

/// The share of one query's critical keys that are critical for another query of the same random
/// group of `size`, averaged over pairs, heads and the batch. `q` and `k` hold this
/// rank's tokens, and every rank gets the same result.
pub fn critical_overlap(
    [q, k]: [&Tensor<4>; 2],
    size: usize,
    key: Key,
    shards: &dyn Shards,
) -> Result<f32, Error> {
    let tokens = shards.tokens(q.dims()[2]);
    let stretch = size.min(tokens) / PROBES;
    if stretch == 0 {
        return Ok(1.0);
    }
    let first = key.below(PROBES as u64, (tokens / size).max(1)) * size;
    let rows = (0..PROBES).map(|probe| first + probe * stretch + key.below(probe as u64, stretch));
    let queries = rows_of(q.clone(), 1, rows, shards)?;
    let shares = mean_attention(&queries, k, 1, Unit::Key, shards)?;
    let keys = shares.dims()[3];
    let shares = read(shares)?;
    if shares.iter().any(|share| !share.is_finite()) {
        return Ok(f32::NAN);
    }
    let critical: Vec<_> = shares.chunks(keys).map(critical_set).collect();
    let mut total = 0.0;
    for probes in critical.chunks(PROBES) {
        let mut wanted_by = vec![0; keys];
        probes.iter().flatten().for_each(|&key| wanted_by[key] += 1);
        for own in probes {
            let shared: usize = own.iter().map(|&key| wanted_by[key] - 1).sum();
            total += shared as f32 / (own.len() * (PROBES - 1)) as f32;
        }
    }
    Ok(total / critical.len() as f32)
}

fn critical_set(shares: &[f32]) -> Vec<usize> {
    let mut keys: Vec<usize> = (0..shares.len()).collect();
    keys.sort_by(|&a, &b| shares[b].total_cmp(&shares[a]));
    let mut held = 0.0;
    let enough = keys.iter().position(|&key| {
        held += f64::from(shares[key]);
        held >= f64::from(CRITICAL_MASS)
    });
    keys.truncate(enough.map_or(shares.len(), |last| last + 1));
    keys
}
