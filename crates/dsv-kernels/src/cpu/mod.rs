//! The CPU path: blocked products on threads. Results do not depend on the number of threads.

mod attention;
mod math;
mod scoring;
mod visible;

use burn::backend::TensorMetadata;
use burn::tensor::TensorData;
use burn_flex::{Flex, FlexTensor};
use dsv_compute::cpu::{tensor, values};
use rayon::prelude::*;

use crate::backend::Kernels;
use crate::problem::{Part, Problem, Quota, Scoring};

fn flat(values: Vec<f32>) -> FlexTensor {
    let len = values.len();
    tensor(values, [len])
}

impl Kernels for Flex {
    fn forward(
        q: FlexTensor,
        k: FlexTensor,
        v: FlexTensor,
        bits: FlexTensor,
        problem: Problem,
    ) -> (FlexTensor, FlexTensor) {
        let [batch, heads, queries, head_dim] = q.shape().dims();
        let [q, k, v, bits] = [q, k, v, bits].map(|x| x.to_contiguous());
        let keys = visible::Keys::new(values(&k), values(&v), values(&bits), problem);
        let (output, log_sum_exp) = attention::forward(values(&q), &keys, problem);
        (
            tensor(output, [batch, heads, queries, head_dim]),
            tensor(log_sum_exp, [batch, heads, queries]),
        )
    }

    fn backward(
        q: FlexTensor,
        k: FlexTensor,
        v: FlexTensor,
        bits: FlexTensor,
        output: FlexTensor,
        log_sum_exp: FlexTensor,
        d_output: FlexTensor,
        problem: Problem,
    ) -> (FlexTensor, FlexTensor, FlexTensor) {
        let (q_shape, k_shape) = (q.shape().dims::<4>(), k.shape().dims::<4>());
        let [k, v, bits] = [k, v, bits].map(|x| x.to_contiguous());
        let keys = visible::Keys::new(values(&k), values(&v), values(&bits), problem);
        let by_query = [q, output, log_sum_exp, d_output].map(|x| x.to_contiguous());
        let [q, output, log_sum_exp, d_output] = by_query.each_ref().map(values);
        let queries = attention::Queries {
            q,
            output,
            log_sum_exp,
            d_output,
        };
        let [dq, dk, dv] = attention::backward(&queries, &keys, problem);
        (
            tensor(dq, q_shape),
            tensor(dk, k_shape),
            tensor(dv, k_shape),
        )
    }

    fn run_means(x: FlexTensor, run: usize, _: burn::tensor::DType) -> FlexTensor {
        let [batch, heads, tokens, width] = x.shape().dims();
        let means = math::run_means(values(&x.to_contiguous()), tokens, width, run);
        tensor(means, [batch, heads, tokens.div_ceil(run), width])
    }

    fn select(
        queries: FlexTensor,
        keys: FlexTensor,
        quota: Quota,
        words: usize,
        scoring: Scoring,
    ) -> FlexTensor {
        let bits = each_line(queries, keys, scoring, words, |line, scores, bitmap| {
            let count = quota.counts[line / scoring.lines()] as usize;
            let required = &quota.required[line % scoring.lines() * quota.each..];
            scoring::mark_best(scores, count, &required[..count.min(quota.each)], bitmap);
        });
        bitmap(bits)
    }

    fn part_of(bits: FlexTensor, part: Part) -> FlexTensor {
        let items = values::<i32>(&bits).chunks(part.item_lines * part.words[0]);
        let lines = items.flat_map(|item| {
            let lines = item.chunks(part.words[0]);
            lines.skip(part.first_line).take(part.kept_lines)
        });
        let mut out = vec![0; part.lines * part.words[1]];
        for (line, kept) in lines.zip(out.chunks_mut(part.words[1])) {
            for (at, &unit) in part.units.iter().enumerate() {
                kept[at / 32] |= (line[unit as usize / 32] >> (unit % 32) & 1) << (at % 32);
            }
        }
        bitmap(out)
    }

    fn unions(bits: FlexTensor, heads: usize, words: usize) -> FlexTensor {
        let bits = values::<i32>(&bits);
        let mut out = vec![0; heads * words];
        for (at, word) in bits.iter().enumerate() {
            out[at / (bits.len() / heads) * words + at % words] |= word;
        }
        bitmap(out)
    }

    fn scores(queries: FlexTensor, keys: FlexTensor, scoring: Scoring) -> FlexTensor {
        flat(each_line(
            queries,
            keys,
            scoring,
            scoring.units(),
            |_, scores, out| out.copy_from_slice(scores),
        ))
    }

    fn critical(queries: FlexTensor, keys: FlexTensor, mass: f32, scoring: Scoring) -> FlexTensor {
        flat(each_line(queries, keys, scoring, 1, |_, scores, out| {
            out[0] = scoring::fewest_holding(scores, mass) as f32;
        }))
    }
}

fn bitmap(words: Vec<i32>) -> FlexTensor {
    let len = words.len();
    FlexTensor::from_data(TensorData::new(words, [len]))
}

/// Scores one line at a time, and lets `emit(line, scores, out)` fill its `width` results.
fn each_line<T: Default + Clone + Send>(
    queries: FlexTensor,
    keys: FlexTensor,
    sizes: Scoring,
    width: usize,
    emit: impl Fn(usize, &mut [f32], &mut [T]) + Sync,
) -> Vec<T> {
    let (queries, keys) = (queries.to_contiguous(), keys.to_contiguous());
    let (queries, keys) = (values(&queries), values(&keys));
    let mut out = vec![T::default(); sizes.heads * sizes.lines() * width];
    out.par_chunks_mut(width)
        .enumerate()
        .for_each(|(line, out)| {
            emit(
                line,
                &mut scoring::score_line(queries, keys, line, sizes),
                out,
            );
        });
    out
}
