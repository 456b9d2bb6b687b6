//! The plain operations that each backend implements, on contiguous tensors of a path's type.

use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, backend_extension};
use burn::tensor::{DType, Tensor};

#[cfg(feature = "fusion")]
use crate::fusion as outputs;
use crate::problem::{Part, Problem, Quota, Scoring};

#[backend_extension(Cube, Flex, Fusion: cfg(feature = "fusion"))]
#[diagnostic::on_unimplemented(
    message = "Burn's fusion is on: add `features = [\"fusion\"]` to each `dsv-*` dependency"
)]
pub(crate) trait Kernels: Backend {
    /// Returns the output and each query's log-sum-exp.
    #[fusion(meta = |q, _k, _v, _bits, _problem| outputs::forward(q))]
    fn forward(
        q: FloatTensor<Self>,
        k: FloatTensor<Self>,
        v: FloatTensor<Self>,
        bits: IntTensor<Self>,
        problem: Problem,
    ) -> (FloatTensor<Self>, FloatTensor<Self>);

    /// Returns dQ, dK and dV.
    #[allow(clippy::too_many_arguments)]
    #[fusion(meta = |q, k, v, _bits, _output, _sums, _d_output, _problem| {
        (q.clone(), k.clone(), v.clone())
    })]
    fn backward(
        q: FloatTensor<Self>,
        k: FloatTensor<Self>,
        v: FloatTensor<Self>,
        bits: IntTensor<Self>,
        output: FloatTensor<Self>,
        log_sum_exp: FloatTensor<Self>,
        d_output: FloatTensor<Self>,
        problem: Problem,
    ) -> (FloatTensor<Self>, FloatTensor<Self>, FloatTensor<Self>);

    /// The mean of each `run` of tokens, in f32 or in the type of `x`.
    #[fusion(meta = outputs::run_means)]
    fn run_means(x: FloatTensor<Self>, run: usize, dtype: DType) -> FloatTensor<Self>;

    /// The bitmap, of `words` a line, of each line's best units.
    #[fusion(meta = |_queries, _keys, _quota, words, scoring| outputs::bitmap(scoring, *words))]
    fn select(
        queries: FloatTensor<Self>,
        keys: FloatTensor<Self>,
        quota: Quota,
        words: usize,
        scoring: Scoring,
    ) -> IntTensor<Self>;

    /// A bitmap of its own for a `part` of `bits`.
    #[fusion(meta = |_bits, part| outputs::words(part.lines * part.words[1]))]
    fn part_of(bits: IntTensor<Self>, part: Part) -> IntTensor<Self>;

    /// One line of `words` for each of the `heads`: the union of its lines.
    #[fusion(meta = |_bits, heads, words| outputs::words(*heads * *words))]
    fn unions(bits: IntTensor<Self>, heads: usize, words: usize) -> IntTensor<Self>;

    /// Every line's scores, flat.
    #[fusion(meta = |_queries, _keys, scoring| outputs::floats(scoring, scoring.units()))]
    fn scores(
        queries: FloatTensor<Self>,
        keys: FloatTensor<Self>,
        scoring: Scoring,
    ) -> FloatTensor<Self>;

    /// For each line, the fewest units whose scores sum to `mass`, flat.
    #[fusion(meta = |_queries, _keys, _mass, scoring| outputs::floats(scoring, 1))]
    fn critical(
        queries: FloatTensor<Self>,
        keys: FloatTensor<Self>,
        mass: f32,
        scoring: Scoring,
    ) -> FloatTensor<Self>;
}

/// Appends zeros to the last axis, up to `width`.
pub(crate) fn widen(x: Tensor<4>, width: usize) -> Tensor<4> {
    let [batch, heads, tokens, columns] = x.dims();
    if columns == width {
        return x;
    }
    let zeros = Tensor::zeros(
        [batch, heads, tokens, width - columns],
        (&x.device(), x.dtype()),
    );
    Tensor::cat(vec![x, zeros], 3)
}

/// Undoes [`widen`].
pub(crate) fn narrow(x: Tensor<4>, width: usize) -> Tensor<4> {
    if x.dims()[3] == width {
        x
    } else {
        x.narrow(3, 0, width)
    }
}
