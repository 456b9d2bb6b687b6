//! Matrix products and row operations in f32, vectorised for the processor at hand.

use dsv_compute::cpu::{LANES, exp, vectorised};
use rayon::prelude::*;

/// A row-major matrix, or its transpose.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    values: &'a [f32],
    shape: [usize; 2],
    strides: [isize; 2],
}

impl<'a> Matrix<'a> {
    pub fn new(values: &'a [f32], columns: usize) -> Self {
        Self {
            values,
            shape: [values.len() / columns, columns],
            strides: [columns as isize, 1],
        }
    }

    pub fn t(mut self) -> Self {
        self.shape.reverse();
        self.strides.reverse();
        self
    }

    /// `out = scale * self · rhs`
    pub fn product(self, rhs: Self, scale: f32, out: &mut Vec<f32>) {
        out.resize(self.shape[0] * rhs.shape[1], 0.0);
        self.multiply(rhs, scale, out, false);
    }

    /// `out += scale * self · rhs`
    pub fn add_product(self, rhs: Self, scale: f32, out: &mut [f32]) {
        self.multiply(rhs, scale, out, true);
    }

    fn multiply(self, rhs: Self, scale: f32, out: &mut [f32], add: bool) {
        let [m, k] = self.shape;
        let n = rhs.shape[1];
        assert!(rhs.shape[0] == k && out.len() == m * n);
        // SAFETY: `new` derives each shape and its strides from the slice's length, the assertion
        // covers `out`, and the borrows keep the three apart.
        unsafe {
            gemm::gemm(
                m,
                n,
                k,
                out.as_mut_ptr(),
                1,
                n as isize,
                add,
                self.values.as_ptr(),
                self.strides[1],
                self.strides[0],
                rhs.values.as_ptr(),
                rhs.strides[1],
                rhs.strides[0],
                1.0,
                scale,
                false,
                false,
                false,
                gemm::Parallelism::None,
            );
        }
    }
}

/// Folds `row` into [`LANES`] partial results.
#[inline(always)]
fn fold_lanes(row: &[f32], start: f32, step: impl Fn(f32, f32) -> f32) -> f32 {
    let (chunks, rest) = row.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for chunk in chunks {
        for (lane, &x) in lanes.iter_mut().zip(chunk) {
            *lane = step(*lane, x);
        }
    }
    lanes
        .iter()
        .chain(rest)
        .fold(start, |total, &x| step(total, x))
}

/// Adds `bias` to `row`, and returns the largest sum.
pub fn add_and_max(row: &mut [f32], bias: &[f32]) -> f32 {
    vectorised(
        #[inline(always)]
        || {
            row.iter_mut().zip(bias).for_each(|(x, bias)| *x += bias);
            fold_lanes(row, f32::NEG_INFINITY, |a, b| if b > a { b } else { a })
        },
    )
}

/// Replaces each `x` by `e^(x - shift)`, and returns their sum.
pub fn exp_and_sum(row: &mut [f32], shift: f32) -> f32 {
    vectorised(
        #[inline(always)]
        || {
            row.iter_mut().for_each(|x| *x = exp(*x - shift));
            fold_lanes(row, 0.0, |a, b| a + b)
        },
    )
}

/// For one query, turns scores into P = e^(S + bias - log-sum-exp), and dP into dS = P (dP - delta).
pub fn softmax_gradient(
    scores: &mut [f32],
    d_scores: &mut [f32],
    bias: &[f32],
    log_sum_exp: f32,
    delta: f32,
) {
    vectorised(
        #[inline(always)]
        || {
            for ((score, d_score), bias) in scores.iter_mut().zip(d_scores).zip(bias) {
                *score = exp(*score + bias - log_sum_exp);
                *d_score = *score * (*d_score - delta);
            }
        },
    );
}

/// `out += scale * x`
pub fn add_scaled(out: &mut [f32], x: &[f32], scale: f32) {
    out.iter_mut().zip(x).for_each(|(out, x)| *out += scale * x);
}

/// The mean of each `run` of rows in `x`, which is `[heads, tokens, width]`.
pub fn run_means(x: &[f32], tokens: usize, width: usize, run: usize) -> Vec<f32> {
    let per_head = tokens.div_ceil(run) * width;
    let mut means = vec![0.0; x.len() / (tokens * width) * per_head];
    means
        .par_chunks_mut(per_head)
        .zip(x.par_chunks(tokens * width))
        .for_each(|(means, head)| {
            for (mean, rows) in means.chunks_mut(width).zip(head.chunks(run * width)) {
                rows.chunks(width)
                    .for_each(|row| add_scaled(mean, row, 1.0));
                mean.iter_mut()
                    .for_each(|sum| *sum /= (rows.len() / width) as f32);
            }
        });
    means
}
