//! The low-rank projections of one attention layer.

use burn::module::{Module, Param, ParamId};
use burn::tensor::{DType, Device, Tensor, TensorData};
use dsv_kernels::{Density, Error, MAX_PROXIES, Pattern, Selection, Summary};
use dsv_random::Key;
use serde::{Deserialize, Serialize};

use crate::Loss;
use crate::sample::rows_at;

/// A tile's keys are pooled in runs of this many before they are scored.
const KEY_RUN: usize = 16;

const MAX_RANK: usize = 256;

/// The shape of a predictor, and how it learns.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct PredictorConfig {
    /// Columns that Q and K are projected to.
    pub rank: usize,
    /// The loss, which also sets how a group's queries are summarised.
    pub loss: Loss,
    /// AdamW's rate in stage 1.
    pub learning_rate: f64,
    /// AdamW's rate in stage 2.
    pub sparse_learning_rate: f64,
    /// In stage 2 the predictors learn on one step in this many.
    pub sparse_learn_every: u64,
}

impl Default for PredictorConfig {
    fn default() -> Self {
        Self {
            rank: 16,
            loss: Loss::Kl,
            learning_rate: 0.003,
            sparse_learning_rate: 0.003,
            sparse_learn_every: 4,
        }
    }
}

impl PredictorConfig {
    /// Names the first setting that is out of range.
    pub fn validate(&self) -> Result<(), Error> {
        let refuse = |message: String| Err(Error::Setting(format!("predictor.{message}")));
        if !(1..=MAX_RANK).contains(&self.rank) {
            return refuse(format!("rank is from 1 to {MAX_RANK}, not {}", self.rank));
        }
        for (name, rate) in [
            ("learning_rate", self.learning_rate),
            ("sparse_learning_rate", self.sparse_learning_rate),
        ] {
            if !(rate.is_finite() && rate >= 0.0) {
                return refuse(format!("{name} is a number from 0 up, not {rate}"));
            }
        }
        if self.sparse_learn_every == 0 {
            return refuse("sparse_learn_every is at least 1".into());
        }
        Ok(())
    }

    /// A predictor whose two projections start as the same random one, so that its first scores
    /// are already a rough Q·K.
    pub fn init(
        &self,
        heads: usize,
        head_dim: usize,
        key: Key,
        device: &Device,
    ) -> Result<Predictor, Error> {
        self.validate()?;
        if heads == 0 || head_dim == 0 {
            return Err(Error::Setting(format!(
                "a predictor needs heads and columns, not {heads} x {head_dim}"
            )));
        }
        let scale = (head_dim as f32).sqrt().recip();
        let one: Vec<f32> = (0..(heads * head_dim * self.rank) as u64)
            .map(|i| scale * key.normal(i))
            .collect();
        let data = TensorData::new(one.repeat(2), [2, heads, head_dim, self.rank]);
        let weights = Tensor::from_data(data, (&device.clone().without_autodiff(), DType::F32));
        Ok(Predictor {
            weights: Param::initialized(ParamId::new(), weights),
            loss: self.loss,
        })
    }
}

/// For each head, one matrix that projects Q and one that projects K. It works outside the model's
/// autodiff graph, so it never changes the model's gradient.
#[derive(Module, Debug)]
pub struct Predictor {
    weights: Param<Tensor<4>>,
    #[module(skip)]
    pub(crate) loss: Loss,
}

impl Predictor {
    /// Picks each group's keys, within each head's budget. `q` and `k` are
    /// `[batch, heads, tokens, head_dim]`, as attention receives them.
    pub fn select(
        &self,
        q: &Tensor<4>,
        k: &Tensor<4>,
        pattern: Pattern,
        budgets: &[Density],
    ) -> Result<Selection, Error> {
        let [queries, keys] = self.summaries(q, k, pattern)?;
        dsv_kernels::select(&queries, &keys, pattern, budgets)
    }

    /// The low-rank rows of the queries and of the keys, whose products rank the keys.
    pub fn summaries(
        &self,
        q: &Tensor<4>,
        k: &Tensor<4>,
        pattern: Pattern,
    ) -> Result<[Summary; 2], Error> {
        let (queries, keys) = self.summarise(q, k, pattern)?;
        let (low_queries, low_keys) = project(&self.weights(), queries.rows(), keys.rows());
        let dtype = scoring_type(q);
        Ok([
            queries.with_rows(low_queries.cast(dtype))?,
            keys.with_rows(low_keys.cast(dtype))?,
        ])
    }

    /// `[2, heads, head_dim, rank]`: Q's projection, then K's.
    pub fn weights(&self) -> Tensor<4> {
        self.weights.val().inner()
    }

    /// Replaces the [`weights`](Self::weights) by others of the same shape.
    pub fn set_weights(&mut self, weights: Tensor<4>) -> Result<(), Error> {
        if weights.dims() != self.weights.dims() {
            return Err(Error::Shape(format!(
                "the predictor's weights are {:?}, not {:?}",
                self.weights.dims(),
                weights.dims()
            )));
        }
        self.weights = Param::initialized(self.weights.id, weights.inner());
        Ok(())
    }

    /// The predictor of some of the heads, in the order given.
    pub fn of_heads(&self, heads: &[usize]) -> Result<Self, Error> {
        let all = self.weights.dims()[1];
        if heads.is_empty() || heads.iter().any(|&head| head >= all) {
            return Err(Error::Shape(format!(
                "{heads:?} are not among the predictor's {all} heads"
            )));
        }
        if heads.iter().copied().eq(0..all) {
            return Ok(self.clone());
        }
        let weights = rows_at(self.weights().swap_dims(1, 2), heads.iter().copied());
        Ok(Self {
            weights: Param::initialized(self.weights.id, weights.swap_dims(1, 2)),
            loss: self.loss,
        })
    }

    /// The rows that stand for the groups and for the keys, before they are projected.
    pub(crate) fn summarise(
        &self,
        q: &Tensor<4>,
        k: &Tensor<4>,
        pattern: Pattern,
    ) -> Result<(Summary, Summary), Error> {
        let [_, heads, head_dim, _] = self.weights.dims();
        let [batch, _, tokens, _] = q.dims();
        if q.dims() != [batch, heads, tokens, head_dim]
            || k.dims() != [batch, heads, k.dims()[2], head_dim]
        {
            return Err(Error::Shape(format!(
                "the predictor is for {heads} heads of {head_dim}, but q is {:?} and k is {:?}",
                q.dims(),
                k.dims()
            )));
        }
        let group = pattern.group();
        let queries = match self.loss {
            Loss::Kl => Summary::means(q, group / MAX_PROXIES)?,
            Loss::Cosine => {
                let centres = (0..tokens)
                    .step_by(group)
                    .map(|first| first + group.min(tokens - first) / 2);
                Summary::new(rows_at(q.clone(), centres), tokens, group)?
            }
        };
        Ok((queries, Summary::means(k, key_run(pattern))?))
    }
}

/// The rows that a predictor would project, as they are: the means of eight runs in each group of
/// queries, and of each run of 16 keys in a tile. Their products rank the keys with no parameters.
pub fn pooled(q: &Tensor<4>, k: &Tensor<4>, pattern: Pattern) -> Result<[Summary; 2], Error> {
    let means = |x: &Tensor<4>, run| {
        Summary::rounded_means(x, run)?.map(x.dims()[2], |rows| Ok(rows.cast(scoring_type(q))))
    };
    Ok([
        means(q, pattern.group() / MAX_PROXIES)?,
        means(k, key_run(pattern))?,
    ])
}

/// A model in bf16 is scored in bf16 too, which takes the selection to the tensor cores.
pub(crate) fn scoring_type(q: &Tensor<4>) -> DType {
    if q.dtype() == DType::BF16 {
        DType::BF16
    } else {
        DType::F32
    }
}

pub(crate) fn key_run(pattern: Pattern) -> usize {
    pattern.unit().keys().min(KEY_RUN)
}

pub(crate) fn project(
    weights: &Tensor<4>,
    queries: Tensor<4>,
    keys: Tensor<4>,
) -> (Tensor<4>, Tensor<4>) {
    let side = |index| weights.clone().narrow(0, index, 1);
    (queries.matmul(side(0)), keys.matmul(side(1)))
}
