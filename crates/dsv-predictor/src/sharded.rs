//! Sampling, learning and selecting on a sequence that ranks share. In every method `q` and `k`
//! hold this rank's tokens, and the results are one rank's on the whole sequence, up to rounding.

use burn::tensor::Tensor;
use dsv_kernels::{Density, Error, MAX_PROXIES, Pattern, Selection, Summary, attention_mass};
use dsv_random::Key;

use crate::loss::{cosine_loss, divergence, unit_scores};
use crate::predictor::{key_run, project, scoring_type};
use crate::sample::{LEARNING_QUERIES, choose, rows_at};
use crate::shards::{own_share, rows_across};
use crate::{Lesson, Loss, Predictor, Sample, Shards};

impl Sample {
    /// [`for_learning`](Self::for_learning). The sampled queries go to every rank.
    #[doc(hidden)]
    pub fn for_learning_across(
        q: &Tensor<4>,
        k: &Tensor<4>,
        pattern: Pattern,
        key: Key,
        shards: &dyn Shards,
    ) -> Result<Self, Error> {
        Self::draw_across([q, k], pattern, key, LEARNING_QUERIES, shards)
    }

    /// [`for_profiling`](Self::for_profiling). The sampled queries go to every rank.
    #[doc(hidden)]
    pub fn for_profiling_across(
        q: &Tensor<4>,
        k: &Tensor<4>,
        pattern: Pattern,
        key: Key,
        shards: &dyn Shards,
    ) -> Result<Self, Error> {
        Self::draw_across([q, k], pattern, key, pattern.group(), shards)
    }

    fn draw_across(
        [q, k]: [&Tensor<4>; 2],
        pattern: Pattern,
        key: Key,
        wanted: usize,
        shards: &dyn Shards,
    ) -> Result<Self, Error> {
        let (groups, rows) = choose(shards.tokens(), pattern, key, wanted);
        let each = rows.len() / groups.len();
        let queries = rows_across(q.clone(), 1, rows.into_iter(), shards)?;
        let shares = own_share(&queries, k, shards)?;
        let of_group = |index: usize| {
            let [queries, shares] =
                [&queries, &shares].map(|x| x.clone().narrow(2, index * each, each));
            Ok((attention_mass(&queries, k, 1, pattern.unit())? * shares).mean_dim(2))
        };
        let mass = (0..groups.len()).map(of_group);
        let mass = Tensor::cat(mass.collect::<Result<_, Error>>()?, 2);
        let mass = shards.join(mass.swap_dims(2, 3), pattern.unit().keys())?;
        Ok(Self {
            pattern,
            groups,
            queries,
            mass: mass.swap_dims(2, 3),
        })
    }
}

impl Predictor {
    /// [`select`](Self::select) for this rank's groups, among all keys. Only low-rank keys travel.
    #[doc(hidden)]
    pub fn select_across(
        &self,
        q: &Tensor<4>,
        k: &Tensor<4>,
        pattern: Pattern,
        budgets: &[Density],
        shards: &dyn Shards,
    ) -> Result<Selection, Error> {
        let (queries, keys) = self.summarise(q, k, pattern)?;
        let (low_queries, low_keys) = project(&self.weights(), queries.rows(), keys.rows());
        let (dtype, run) = (scoring_type(q), key_run(pattern));
        let low_keys = shards.join(low_keys.cast(dtype), run)?;
        dsv_kernels::select(
            &queries.with_rows(low_queries.cast(dtype))?,
            &Summary::new(low_keys, shards.tokens(), run)?,
            pattern,
            budgets,
        )
    }

    /// [`study`](Self::study). Every rank gets the same loss, and the mean of their gradients is
    /// the gradient.
    #[doc(hidden)]
    pub fn study_across(
        &self,
        q: &Tensor<4>,
        k: &Tensor<4>,
        sample: &Sample,
        shards: &dyn Shards,
    ) -> Result<Lesson, Error> {
        let (pattern, tokens) = (sample.pattern, shards.tokens());
        let (queries, keys) = self.summarise(q, k, pattern)?;
        let (keys, run) = (keys.rows(), key_run(pattern));
        let per_group = match self.loss {
            Loss::Kl => MAX_PROXIES,
            Loss::Cosine => 1,
        };
        let query_run = pattern.group() / per_group;
        let proxies = per_group.min(tokens.div_ceil(query_run));
        let rows = sample.groups.iter();
        let rows = rows.flat_map(|group| group * proxies..(group + 1) * proxies);
        let sampled = rows_across(queries.rows(), query_run, rows, shards)?;

        // The joined keys are a leaf, and each rank carries its own rows' gradient on by hand.
        let weights = self.weights().autodiff().require_grad();
        let (low_queries, low_keys) =
            project(&weights, sampled.autodiff(), keys.clone().autodiff());
        let all_keys = shards.join(low_keys.inner(), run)?;
        let all_keys = all_keys.autodiff().require_grad();
        let predicted = unit_scores(low_queries, all_keys.clone(), tokens, sample);
        let loss = match self.loss {
            Loss::Kl => divergence(sample.mass.clone().autodiff(), predicted.clone()),
            Loss::Cosine => {
                let gram = shards.sum(keys.clone().swap_dims(2, 3).matmul(keys.clone()))?;
                let rows = tokens.div_ceil(run) as f32;
                cosine_loss(&weights, sample.queries.clone(), gram / rows)
            }
        };
        let mut found = loss.backward();
        let gradient = weights.grad_remove(&mut found);
        let mut gradient = gradient.expect("the loss depends on the weights");
        if let Some(of_all_keys) = all_keys.grad_remove(&mut found) {
            let own = rows_at(of_all_keys, shards.held(run).into_iter());
            let part = keys.swap_dims(2, 3).matmul(own).sum_dim(0) * shards.ranks() as f32;
            gradient = gradient + Tensor::cat(vec![part.zeros_like(), part], 0);
        }
        Ok(Lesson {
            loss: loss.inner(),
            gradient,
            predicted: predicted.inner(),
        })
    }
}
