//! The shapes and types of the kernels' results, for Burn's fusion, which queues operations and
//! runs them later. Burn trusts them unchecked.

use burn::backend::fusion::custom::TensorSpec;
use burn::tensor::DType;

use crate::problem::Scoring;

pub fn forward(q: &TensorSpec) -> (TensorSpec, TensorSpec) {
    let [batch, heads, queries, _] = q.shape.dims();
    let log_sum_exp = TensorSpec::new([batch, heads, queries].into(), DType::F32);
    (q.clone(), log_sum_exp)
}

pub fn run_means(x: &TensorSpec, run: &usize, dtype: &DType) -> TensorSpec {
    let [batch, heads, tokens, width] = x.shape.dims();
    let shape = [batch, heads, tokens.div_ceil(*run), width];
    TensorSpec::new(shape.into(), *dtype)
}

pub fn bitmap(scoring: &Scoring, words: usize) -> TensorSpec {
    self::words(scoring.heads * scoring.lines() * words)
}

pub fn words(len: usize) -> TensorSpec {
    TensorSpec::new([len].into(), DType::I32)
}

pub fn floats(scoring: &Scoring, per_line: usize) -> TensorSpec {
    let len = scoring.heads * scoring.lines() * per_line;
    TensorSpec::new([len].into(), DType::F32)
}
