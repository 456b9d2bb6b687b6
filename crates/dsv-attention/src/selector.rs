//! The seam where a way of choosing keys plugs in, and the three that are built in.

use std::fmt::Debug;

use burn::tensor::Tensor;
use dsv_kernels::{Error, Pattern, Summary};
use dsv_predictor::{Predictor, pooled};

/// Says in which order each group of queries takes its keys. The module does the rest: the budgets,
/// the [near](crate::AttentionConfig::near) tiles, the top-k, and the exchanges between ranks.
///
/// A block may be recomputed, so the same input must give the same ranking until the step ends.
pub trait Selector: Debug + Send + Sync {
    /// The ranking for one block's queries and keys.
    fn rank(&self, input: &SelectorInput) -> Result<Ranking, Error>;
}

/// What a [`Selector`] is shown. The tensors are outside autodiff. They may hold only some of the
/// sequence's groups and tiles, as they do on one of several ranks, but each of those is whole.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SelectorInput<'a> {
    /// The block's index.
    pub block: usize,
    /// Which of the model's heads the tensors hold, in their order.
    pub heads: &'a [usize],
    /// `[batch, heads, queries, head_dim]`
    pub q: &'a Tensor<4>,
    /// `[batch, heads, keys, head_dim]`
    pub k: &'a Tensor<4>,
    /// The sizes of a group and of a unit of keys.
    pub pattern: Pattern,
}

/// The order in which each group takes units of keys.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(
    clippy::large_enum_variant,
    reason = "one is made for a block, and used at once"
)]
pub enum Ranking {
    /// The nearest first.
    Nearest,
    /// By the softmax of the products of query rows and key rows, summed over a unit's rows and
    /// averaged over a group's. A group has 1 to 8 rows, and a row at most 256 columns.
    Products {
        /// Rows for runs of the input's queries.
        queries: Summary,
        /// Rows for runs of the input's keys.
        keys: Summary,
    },
}

/// The learned selector: products of low-rank projections.
impl Selector for Predictor {
    fn rank(&self, input: &SelectorInput) -> Result<Ranking, Error> {
        let predictor = self.of_heads(input.heads)?;
        let [queries, keys] = predictor.summaries(input.q, input.k, input.pattern)?;
        Ok(Ranking::Products { queries, keys })
    }
}

/// Products of the means of runs of queries and of keys.
#[derive(Debug)]
pub(crate) struct Pooled;

impl Selector for Pooled {
    fn rank(&self, input: &SelectorInput) -> Result<Ranking, Error> {
        let [queries, keys] = pooled(input.q, input.k, input.pattern)?;
        Ok(Ranking::Products { queries, keys })
    }
}

/// The nearest keys, whatever they hold.
#[derive(Debug)]
pub(crate) struct Window;

impl Selector for Window {
    fn rank(&self, _: &SelectorInput) -> Result<Ranking, Error> {
        Ok(Ranking::Nearest)
    }
}
