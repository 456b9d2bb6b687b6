//! Sets one batch's sparse attention beside dense attention, head by head, on a sample of queries.

use burn::tensor::{DType, Tensor, TensorData};
use dsv_kernels::{Density, Error, Pattern, Selection, Summary, forward};
use dsv_random::Key;

use crate::sample::{choose, read};
use crate::shards::{own_share, rows_of};
use crate::{Observation, Sample, Shards};

/// The true attention of a few groups. Every tensor given to it holds this rank's
/// tokens, and every rank gets the same results.
#[doc(hidden)]
pub struct Audit<'a> {
    q: &'a Tensor<4>,
    k: &'a Tensor<4>,
    shards: &'a dyn Shards,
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
        shards: &'a dyn Shards,
    ) -> Result<Self, Error> {
        let sample = Sample::draw(q, k, pattern, key, true, shards)?;
        let tokens = shards.tokens(q.dims()[2]);
        Ok(Self {
            q,
            k,
            shards,
            sample,
            rows: choose(tokens, pattern, key, pattern.group()).1,
        })
    }

    /// The groups that are measured.
    pub fn sample(&self) -> &Sample {
        &self.sample
    }

    /// Each head's recall without the tail, and its density with it.
    pub fn coverage(&self, selection: &Selection) -> Result<Vec<[f32; 2]>, Error> {
        let Sample { pattern, mass, .. } = &self.sample;
        let held = self.shards.held(self.q.dims()[2], pattern.group());
        let place = |group| held.binary_search(&group).ok();
        let sums = self.sample.coverage(selection, place)?;
        let sums = TensorData::new(sums.into_flattened(), [1, mass.dims()[1], 1, 2]);
        let sums = Tensor::from_data(sums, (&mass.device(), DType::F32));
        let means = read(self.shards.sum(sums)?)?;
        let with_tail = |it: &[f32]| [it[0], (it[1] + pattern.tail_density()).min(1.0)];
        Ok(means.chunks(2).map(with_tail).collect())
    }

    /// For each head, the norm of `output` less dense attention's, over the norm of the latter.
    pub fn errors(&self, v: &Tensor<4>, output: &Tensor<4>) -> Result<Vec<f32>, Error> {
        let (queries, k) = (&self.sample.queries, self.k);
        let dense = forward(queries.clone().cast(k.dtype()), k.clone(), v.clone(), None)?;
        let own = dense.output.cast(DType::F32) * own_share(queries, k, self.shards)?;
        let dense = self.shards.sum(own)?;
        let sparse = rows_of(output.clone(), 1, self.rows.clone(), self.shards)?;
        let norm = |x: Tensor<4>| x.square().sum_dim(3).sum_dim(2).sum_dim(0).sqrt();
        read(norm(sparse - dense.clone()) / norm(dense).clamp_min(f32::MIN_POSITIVE))
    }

    /// For each head, the recall at `density` of the selection that `own` observed on the
    /// [`sample`](Self::sample), of a group's mean query times a unit's mean key, and of the best
    /// possible selection.
    pub fn rivals(&self, own: &Observation, density: Density) -> Result<Vec<[f32; 3]>, Error> {
        let (sample, shards) = (&self.sample, self.shards);
        let group = sample.pattern.group();
        let unit = sample.pattern.unit().keys();
        let queries = sample.rows(&Summary::means(self.q, group)?, shards)?;
        let keys = Summary::means(self.k, unit)?.rows();
        let scores = shards.join(keys.matmul(queries.swap_dims(2, 3)), unit)?;
        let pooled = own.ranked_by(scores.swap_dims(2, 3)).read();
        let heads = own.read().into_iter().zip(pooled);
        Ok(heads
            .map(|(own, pooled)| {
                let best = own.best_recall(density);
                [own.recall(density), pooled.recall(density), best]
            })
            .collect())
    }
}
