//! Attention for one group at a time, with an online softmax over blocks of keys.

use std::ops::Range;

use rayon::prelude::*;

use super::math::{Matrix, add_and_max, add_scaled, exp_and_sum, softmax_gradient};
use super::visible::Keys;
use crate::problem::Problem;

/// The backward pass splits heads into at least this many tasks, each with its own dK and dV. The
/// number is fixed so that sums keep their order on any machine.
const BACKWARD_TASKS: usize = 8;

/// Returns the output and the log-sum-exp.
pub fn forward(q: &[f32], keys: &Keys, problem: Problem) -> (Vec<f32>, Vec<f32>) {
    let Problem {
        heads,
        queries,
        head_dim,
        scale,
        pattern,
        ..
    } = problem;
    let (mut output, mut log_sum_exp) = (vec![0.0; q.len()], vec![0.0; heads * queries]);
    let by_head = output
        .par_chunks_mut(queries * head_dim)
        .zip(log_sum_exp.par_chunks_mut(queries));
    by_head
        .enumerate()
        .for_each(|(head, (output, log_sum_exp))| {
            let size = pattern.group();
            let by_group = output
                .par_chunks_mut(size * head_dim)
                .zip(log_sum_exp.par_chunks_mut(size));
            by_group
                .enumerate()
                .for_each(|(group, (output, log_sum_exp))| {
                    let q = &q[(head * queries + group * size) * head_dim..][..output.len()];
                    let mut running = vec![(f32::NEG_INFINITY, 0.0f32); log_sum_exp.len()];
                    let mut scores = Vec::new();
                    keys.for_each_block(head, group, |block| {
                        let width = block.rows.len();
                        Matrix::new(q, head_dim).product(
                            Matrix::new(&block.k, head_dim).t(),
                            scale,
                            &mut scores,
                        );
                        let rows = scores.chunks_mut(width).zip(output.chunks_mut(head_dim));
                        for ((scores, output), (max, sum)) in rows.zip(&mut running) {
                            let new_max = max.max(add_and_max(scores, &block.bias));
                            let shrink = (*max - new_max).exp();
                            (*max, *sum) = (new_max, *sum * shrink + exp_and_sum(scores, new_max));
                            output.iter_mut().for_each(|x| *x *= shrink);
                        }
                        Matrix::new(&scores, width).add_product(
                            Matrix::new(&block.v, head_dim),
                            1.0,
                            output,
                        );
                    });
                    for ((output, log_sum_exp), (max, sum)) in
                        output.chunks_mut(head_dim).zip(log_sum_exp).zip(running)
                    {
                        *log_sum_exp = max + sum.ln();
                        if sum != 0.0 {
                            output.iter_mut().for_each(|x| *x /= sum);
                        }
                    }
                });
        });
    (output, log_sum_exp)
}

/// What the backward pass knows of each query, for all heads.
pub struct Queries<'a> {
    pub q: &'a [f32],
    pub output: &'a [f32],
    pub log_sum_exp: &'a [f32],
    pub d_output: &'a [f32],
}

/// Returns dQ, dK and dV.
pub fn backward(queries: &Queries, keys: &Keys, problem: Problem) -> [Vec<f32>; 3] {
    let groups = problem.pattern.groups(problem.queries);
    let per_task = groups.div_ceil(BACKWARD_TASKS.div_ceil(problem.heads));
    let of_head = |head| {
        let task = |first| {
            backward_groups(
                queries,
                keys,
                problem,
                head,
                first..groups.min(first + per_task),
            )
        };
        let parts: Vec<_> = (0..groups)
            .into_par_iter()
            .step_by(per_task)
            .map(task)
            .collect();
        let merged = parts.into_iter().reduce(|[mut dq, mut dk, mut dv], part| {
            dq.extend_from_slice(&part[0]);
            add_scaled(&mut dk, &part[1], 1.0);
            add_scaled(&mut dv, &part[2], 1.0);
            [dq, dk, dv]
        });
        let mut gradients = merged.expect("there is at least one query");
        gradients[1..]
            .iter_mut()
            .for_each(|gradient| keys.spread_tail(gradient));
        gradients
    };
    let heads: Vec<_> = (0..problem.heads).into_par_iter().map(of_head).collect();
    [0, 1, 2].map(|which| {
        heads
            .iter()
            .map(|head| &head[which][..])
            .collect::<Vec<_>>()
            .concat()
    })
}

/// dQ of `groups`, and their part of dK and dV for every row of `keys`.
fn backward_groups(
    queries: &Queries,
    keys: &Keys,
    problem: Problem,
    head: usize,
    groups: Range<usize>,
) -> [Vec<f32>; 3] {
    let Problem {
        head_dim,
        scale,
        pattern,
        ..
    } = problem;
    let [mut dk, mut dv] = [(); 2].map(|()| vec![0.0; keys.rows() * head_dim]);
    let [mut dq, mut p, mut ds, mut partial] = [(); 4].map(|()| Vec::new());
    for group in groups {
        let count = pattern
            .group()
            .min(problem.queries - group * pattern.group());
        let first = head * problem.queries + group * pattern.group();
        let [q, output, d_output] = [queries.q, queries.output, queries.d_output]
            .map(|x| &x[first * head_dim..][..count * head_dim]);
        let dot = |(a, b): (&[f32], &[f32])| {
            a.iter()
                .zip(b)
                .map(|(&a, &b)| f64::from(a) * f64::from(b))
                .sum::<f64>() as f32
        };
        let delta: Vec<f32> = output
            .chunks(head_dim)
            .zip(d_output.chunks(head_dim))
            .map(dot)
            .collect();
        let (q, d_output) = (Matrix::new(q, head_dim), Matrix::new(d_output, head_dim));
        let done = dq.len();
        dq.resize(done + count * head_dim, 0.0);
        keys.for_each_block(head, group, |block| {
            let width = block.rows.len();
            let k = Matrix::new(&block.k, head_dim);
            q.product(k.t(), scale, &mut p);
            d_output.product(Matrix::new(&block.v, head_dim).t(), 1.0, &mut ds);
            for (row, (p, ds)) in p.chunks_mut(width).zip(ds.chunks_mut(width)).enumerate() {
                softmax_gradient(
                    p,
                    ds,
                    &block.bias,
                    queries.log_sum_exp[first + row],
                    delta[row],
                );
            }
            let (p, ds) = (Matrix::new(&p, width), Matrix::new(&ds, width));
            ds.add_product(k, scale, &mut dq[done..]);
            for (weights, rhs, scale, total) in
                [(ds, q, scale, &mut dk), (p, d_output, 1.0, &mut dv)]
            {
                weights.t().product(rhs, scale, &mut partial);
                for (row, part) in block.rows.iter().zip(partial.chunks(head_dim)) {
                    add_scaled(&mut total[row * head_dim..], part, 1.0);
                }
            }
        });
    }
    [dq, dk, dv]
}
