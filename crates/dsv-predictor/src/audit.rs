//! Sets one batch's sparse attention beside dense attention, head by head, on a sample of queries.

use burn::tensor::{DType, Tensor, TensorData};
use dsv_kernels::{Density, Error, Pattern, Selection, Summary, forward};
use dsv_random::Key;

use crate::sample::{choose, read};
use crate::shards::{own_share, rows_of, summed, whole};
use crate::{Observation, Predictor, Sample, Shards};

/// The true attention of a few groups. With `shards`, every tensor given to it holds this rank's
/// tokens, and every rank gets the same results.
#[doc(hidden)]
pub struct Audit<'a> {
    q: &'a Tensor<4>,
    k: &'a Tensor<4>,
    shards: Option<&'a dyn Shards>,
    sample: Sample,
    /// The sampled queries' places in the whole sequence.
    rows: Vec<usize>,
}

impl<'a> Audit<'a> {
    /// Takes the groups that [`Sample::for_profiling`] takes for `key`.
    pub fn new(
        [q, k]: [&'a Tensor<4>; 2],
        pattern: Pattern,
        key: Key,
        shards: Option<&'a dyn Shards>,
    ) -> Result<Self, Error> {
        let sample = match shards {
            None => Sample::for_profiling(q, k, pattern, key),
            Some(shards) => Sample::for_profiling_across(q, k, pattern, key, shards),
        }?;
        let tokens = shards.map_or(q.dims()[2], Shards::tokens);
        Ok(Self {
            q,
            k,
            shards,
            sample,
            rows: choose(tokens, pattern, key, pattern.group()).1,
        })
    }

    /// Each head's recall without the tail, and its density with it.
    pub fn coverage(&self, selection: &Selection) -> Result<Vec<[f32; 2]>, Error> {
        let Sample { pattern, mass, .. } = &self.sample;
        let held = self.shards.map(|it| it.held(pattern.group()));
        let sums = self.sample.coverage(selection, |group| match &held {
            Some(held) => held.binary_search(&group).ok(),
            None => Some(group),
        })?;
        let sums = TensorData::new(sums.into_flattened(), [1, mass.dims()[1], 1, 2]);
        let sums = Tensor::from_data(sums, (&mass.device(), DType::F32));
        let means = read(summed(sums, self.shards)?)?;
        let with_tail = |it: &[f32]| [it[0], (it[1] + pattern.tail_density()).min(1.0)];
        Ok(means.chunks(2).map(with_tail).collect())
    }

    /// For each head, the norm of `output` less dense attention's, over the norm of the latter.
    pub fn errors(&self, v: &Tensor<4>, output: &Tensor<4>) -> Result<Vec<f32>, Error> {
        let (queries, k) = (&self.sample.queries, self.k);
        let dense = forward(queries.clone().cast(k.dtype()), k.clone(), v.clone(), None)?;
        let mut dense = dense.output.cast(DType::F32);
        if let Some(shards) = self.shards {
            dense = shards.sum(dense * own_share(queries, k, shards)?)?;
        }
        let sparse = rows_of(output.clone(), 1, &self.rows, self.shards)?;
        let norm = |x: Tensor<4>| x.square().sum_dim(3).sum_dim(2).sum_dim(0).sqrt();
        read(norm(sparse - dense.clone()) / norm(dense).clamp_min(f32::MIN_POSITIVE))
    }

    /// For each head, the recall at `density` of `predictor`, of a group's mean query times a
    /// unit's mean key, and of the best possible selection.
    pub fn rivals(&self, predictor: &Predictor, density: Density) -> Result<Vec<[f32; 3]>, Error> {
        let (q, k, sample, shards) = (self.q, self.k, &self.sample, self.shards);
        let lesson = match shards {
            None => predictor.study(q, k, sample),
            Some(shards) => predictor.study_across(q, k, sample, shards),
        }?;
        let learned = match shards {
            None => Observation::new(sample, &lesson, k),
            Some(shards) => Observation::across(sample, &lesson, k, shards),
        }?;
        let (group, unit) = (sample.pattern.group(), sample.pattern.unit().keys());
        let queries = Summary::means(q, group)?.rows();
        let queries = rows_of(queries, group, &sample.groups, shards)?;
        let keys = Summary::means(k, unit)?.rows();
        let scores = whole(keys.matmul(queries.swap_dims(2, 3)), unit, shards)?;
        let pooled = learned.ranked_by(scores.swap_dims(2, 3)).read();
        let heads = learned.read().into_iter().zip(pooled);
        Ok(heads
            .map(|(learned, pooled)| {
                let best = learned.best_recall(density);
                [learned.recall(density), pooled.recall(density), best]
            })
            .collect())
    }
}
