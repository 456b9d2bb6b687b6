//! One line's scores, and what is read from them.

use super::math::{Matrix, add_and_max, add_scaled, exp_and_sum};
use crate::problem::Scoring;

/// The score of each unit for `line`, counted over all heads.
pub fn score_line(queries: &[f32], keys: &[f32], line: usize, sizes: Scoring) -> Vec<f32> {
    let Scoring {
        query_rows,
        proxies,
        key_rows,
        rank,
        ..
    } = sizes;
    let head = line / sizes.lines();
    let first = line % sizes.lines() * proxies;
    let count = proxies.min(query_rows - first);
    let queries = Matrix::new(
        &queries[(head * query_rows + first) * rank..][..count * rank],
        rank,
    );
    let keys = Matrix::new(&keys[head * key_rows * rank..][..key_rows * rank], rank);
    let (mut logits, mut bias, mut mass) = (Vec::new(), vec![0.0; key_rows], vec![0.0; key_rows]);
    queries.product(keys.t(), sizes.scale, &mut logits);
    bias[key_rows - 1] = sizes.last_weight.ln();
    for row in logits.chunks_mut(key_rows) {
        let max = add_and_max(row, &bias);
        let sum = exp_and_sum(row, max);
        add_scaled(&mut mass, row, 1.0 / (sum * count as f32));
    }
    mass.chunks(sizes.rows_per_unit)
        .map(|unit| unit.iter().sum())
        .collect()
}

/// Sets `count` bits: those of the `required` units, then of the highest scores. Ties go to the lower index.
pub fn mark_best(scores: &mut [f32], count: usize, required: &[u32], bitmap: &mut [i32]) {
    // `min` also turns NaN into the cap.
    scores
        .iter_mut()
        .for_each(|score| *score = score.min(f32::MAX));
    for &unit in required {
        scores[unit as usize] = f32::INFINITY;
    }
    let mut order: Vec<usize> = (0..scores.len()).collect();
    if count < order.len() {
        order.select_nth_unstable_by(count, |&a, &b| {
            scores[b].total_cmp(&scores[a]).then(a.cmp(&b))
        });
    }
    order[..count]
        .iter()
        .for_each(|unit| bitmap[unit / 32] |= 1 << (unit % 32));
}

/// The fewest scores that sum to `mass`.
pub fn fewest_holding(scores: &mut [f32], mass: f32) -> usize {
    scores.sort_unstable_by(|a, b| b.total_cmp(a));
    let mut held = 0.0;
    let enough = scores.iter().position(|&score| {
        held += f64::from(score);
        held >= f64::from(mass)
    });
    enough.map_or(scores.len(), |last| last + 1)
}
