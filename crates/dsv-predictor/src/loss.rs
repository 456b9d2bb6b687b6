//! What a predictor learns from one sample.

use burn::tensor::activation::softmax;
use burn::tensor::{DType, Tensor, TensorData};
use dsv_kernels::Error;
use serde::{Deserialize, Serialize};

use crate::predictor::{key_run, project};
use crate::sample::rows_at;
use crate::{Predictor, Sample};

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
pub struct Lesson {
    /// One value.
    pub loss: Tensor<1>,
    /// With the shape of the predictor's weights.
    pub gradient: Tensor<4>,
    /// The scores that selection would use, as the sample's mass is laid out.
    pub(crate) predicted: Tensor<4>,
}

impl Predictor {
    /// Takes the loss on `sample`, which was drawn from this `q` and `k`.
    pub fn study(&self, q: &Tensor<4>, k: &Tensor<4>, sample: &Sample) -> Result<Lesson, Error> {
        let (queries, keys) = self.summarise(q, k, sample.pattern)?;
        let (queries, keys) = (queries.rows(), keys.rows());
        let proxies = match self.loss {
            Loss::Kl => dsv_kernels::MAX_PROXIES.min(queries.dims()[2]),
            Loss::Cosine => 1,
        };
        let sampled = rows_at(
            queries,
            sample
                .groups
                .iter()
                .flat_map(|group| group * proxies..(group + 1) * proxies),
        );
        let weights = self.weights().autodiff().require_grad();
        let (low_queries, low_keys) =
            project(&weights, sampled.autodiff(), keys.clone().autodiff());
        let predicted = unit_scores(low_queries, low_keys, k.dims()[2], sample);
        let loss = match self.loss {
            Loss::Kl => divergence(sample.mass.clone().autodiff(), predicted.clone()),
            Loss::Cosine => {
                let rows = keys.dims()[2] as f32;
                let gram = keys.clone().swap_dims(2, 3).matmul(keys) / rows;
                cosine_loss(&weights, sample.queries.clone(), gram)
            }
        };
        let gradient = weights
            .grad_remove(&mut loss.backward())
            .expect("the loss depends on the weights");
        Ok(Lesson {
            loss: loss.inner(),
            gradient,
            predicted: predicted.inner(),
        })
    }
}

/// The selection kernel's scores, for the sampled groups alone and differentiable.
pub(crate) fn unit_scores(
    low_queries: Tensor<4>,
    low_keys: Tensor<4>,
    keys: usize,
    sample: &Sample,
) -> Tensor<4> {
    let ([batch, heads, groups, units], [.., rows, rank]) = (sample.mass.dims(), low_keys.dims());
    let (run, options) = (key_run(sample.pattern), (&low_keys.device(), DType::F32));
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

pub(crate) fn divergence(truth: Tensor<4>, predicted: Tensor<4>) -> Tensor<1> {
    (truth.clone() * ((truth + TINY).log() - (predicted + TINY).log()))
        .sum_dim(3)
        .mean()
}

/// A query's true scores are K·t and its predicted ones K·p, for two short vectors t and p. So
/// their products come from `gram`, the mean of kᵀk, and no row of scores is formed.
pub(crate) fn cosine_loss(weights: &Tensor<4>, queries: Tensor<4>, gram: Tensor<4>) -> Tensor<1> {
    let ([.., head_dim, rank], gram) = (weights.dims(), gram.autodiff());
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
