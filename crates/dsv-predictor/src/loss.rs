//! What a predictor learns from one sample.

use burn::tensor::activation::softmax;
use burn::tensor::{DType, Tensor, TensorData};
use dsv_kernels::Error;
use serde::{Deserialize, Serialize};

use crate::predictor::{key_run, project};
use crate::sample::rows_at;
use crate::{OneRank, Predictor, Sample, Shards};

/// Keeps logarithms and quotients finite.
const TINY: f32 = 1e-12;

/// How a predictor is trained.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Loss {
    /// A group is scored by the means of eight runs of its queries, and the loss is the KL divergence
    /// of that prediction from the group's true mean attention.
    #[default]
    Kl,
    /// The DSV paper's: a group is scored by its central query, and the loss is 0.95 x (1 - the
    /// cosine between a query's predicted and true scores) + 0.05 x the relative error of their norm.
    Cosine,
}

/// A predictor's loss on one sample, and its gradient.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PredictorLoss {
    /// One value.
    pub loss: Tensor<1>,
    /// With the shape of the predictor's weights.
    pub gradient: Tensor<4>,
    /// The scores that selection would use, as the sample's mass is laid out.
    pub(crate) predicted: Tensor<4>,
}

/// Another name for [`PredictorLoss`].
pub type Lesson = PredictorLoss;

impl Predictor {
    /// Takes the loss on `sample`, which was drawn from this `q` and `k`.
    pub fn study(
        &self,
        q: &Tensor<4>,
        k: &Tensor<4>,
        sample: &Sample,
    ) -> Result<PredictorLoss, Error> {
        self.study_on(q, k, sample, &OneRank)
    }

    /// [`study`](Self::study) on this rank's tokens. Every rank gets the same loss, and the mean of
    /// their gradients is the gradient.
    pub fn study_on(
        &self,
        q: &Tensor<4>,
        k: &Tensor<4>,
        sample: &Sample,
        shards: &dyn Shards,
    ) -> Result<PredictorLoss, Error> {
        let own = k.dims()[2];
        let run = key_run(sample.pattern);
        let (queries, keys) = self.summarise(q, k, sample.pattern)?;
        let sampled = sample.rows(&queries, shards)?;
        let keys = keys.rows();

        // The joined keys are an autodiff leaf. Each rank passes the gradient of its own rows on to
        // its weights.
        let weights = self.weights().autodiff().require_grad();
        let (low_queries, low_keys) =
            project(&weights, sampled.autodiff(), keys.clone().autodiff());
        let all_keys = shards.join(low_keys.inner(), run)?;
        let all_keys = all_keys.autodiff().require_grad();
        let predicted = unit_scores(low_queries, all_keys.clone(), shards.tokens(own), sample);
        let loss = match self.loss {
            Loss::Kl => divergence(sample.mass.clone().autodiff(), predicted.clone()),
            Loss::Cosine => {
                let gram = shards.sum(keys.clone().swap_dims(2, 3).matmul(keys.clone()))?;
                let rows = all_keys.dims()[2] as f32;
                cosine_loss(&weights, sample.queries.clone(), gram / rows)
            }
        };
        let mut found = loss.backward();
        let gradient = weights.grad_remove(&mut found);
        let mut gradient = gradient.expect("the loss depends on the weights");
        if let Some(of_all_keys) = all_keys.grad_remove(&mut found) {
            let held = rows_at(of_all_keys, shards.held(own, run).into_iter());
            let part = keys.swap_dims(2, 3).matmul(held).sum_dim(0) * shards.ranks() as f32;
            gradient = gradient + Tensor::cat(vec![part.zeros_like(), part], 0);
        }
        Ok(PredictorLoss {
            loss: loss.inner(),
            gradient,
            predicted: predicted.inner(),
        })
    }
}

/// The selection kernel's scores, for the sampled groups alone and differentiable.
fn unit_scores(
    low_queries: Tensor<4>,
    low_keys: Tensor<4>,
    keys: usize,
    sample: &Sample,
) -> Tensor<4> {
    let [batch, heads, groups, units] = sample.mass.dims();
    let [.., rows, rank] = low_keys.dims();
    let run = key_run(sample.pattern);
    let options = (&low_keys.device(), DType::F32);
    let mut logits = low_queries.matmul(low_keys.swap_dims(2, 3)) / (rank as f32).sqrt();
    if !keys.is_multiple_of(run) {
        let mut bias = vec![0.0; rows];
        bias[rows - 1] = ((keys % run) as f32 / run as f32).ln();
        logits = logits + Tensor::from_data(TensorData::new(bias, [1, 1, 1, rows]), options);
    }
    let lines = batch * heads * groups;
    let mut mass = softmax(logits, 3)
        .reshape([lines as i64, -1, rows as i64])
        .mean_dim(1);
    let padded = units * sample.pattern.unit().keys() / run;
    if padded > rows {
        mass = Tensor::cat(
            vec![mass, Tensor::zeros([lines, 1, padded - rows], options)],
            2,
        );
    }
    mass.reshape([lines, units, padded / units])
        .sum_dim(2)
        .reshape([batch, heads, groups, units])
}

fn divergence(truth: Tensor<4>, predicted: Tensor<4>) -> Tensor<1> {
    (truth.clone() * ((truth + TINY).log() - (predicted + TINY).log()))
        .sum_dim(3)
        .mean()
}

/// A query's true scores are K·t and its predicted ones K·p, for two short vectors t and p. So
/// their products come from `gram`, the mean of kᵀk, and no row of scores is formed.
fn cosine_loss(weights: &Tensor<4>, queries: Tensor<4>, gram: Tensor<4>) -> Tensor<1> {
    let [.., head_dim, rank] = weights.dims();
    let gram = gram.autodiff();
    let [of_queries, of_keys] = [0, 1].map(|side| weights.clone().narrow(0, side, 1));
    let queries = queries.autodiff();
    let truth = queries.clone() / (head_dim as f32).sqrt();
    let predicted =
        queries.matmul(of_queries).matmul(of_keys.swap_dims(2, 3)) / (rank as f32).sqrt();
    let product =
        |a: &Tensor<4>, b: &Tensor<4>| (a.clone().matmul(gram.clone()) * b.clone()).sum_dim(3);
    let [true_norm, predicted_norm] =
        [&truth, &predicted].map(|x| product(x, x).clamp_min(TINY).sqrt());
    let cosine = product(&truth, &predicted) / (true_norm.clone() * predicted_norm.clone());
    ((cosine.neg() + 1.0) * 0.95 + (predicted_norm / true_norm - 1.0).abs() * 0.05).mean()
}
