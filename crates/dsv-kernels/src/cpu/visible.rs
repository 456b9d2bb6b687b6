//! Gathers the keys that one group sees, its tail among them, into blocks that stay in cache.

use dsv_common::TAIL_RUN;

use super::math::{add_scaled, run_means};
use crate::problem::Problem;
use crate::selection::set_bits;

/// Keys in a block: with 128 queries, its scores take 128 KiB.
const BLOCK: usize = 256;

/// K and V of every head. Within a head, the rows `keys..keys + runs` are the tail's means.
pub struct Keys<'a> {
    whole: [&'a [f32]; 2],
    means: [Vec<f32>; 2],
    bits: &'a [i32],
    problem: Problem,
}

/// Some of a group's keys, side by side.
#[derive(Default)]
pub struct Block {
    pub rows: Vec<usize>,
    /// Added to each key's score.
    pub bias: Vec<f32>,
    pub k: Vec<f32>,
    pub v: Vec<f32>,
}

impl<'a> Keys<'a> {
    pub fn new(k: &'a [f32], v: &'a [f32], bits: &'a [i32], problem: Problem) -> Self {
        let means = [k, v].map(|x| match problem.pattern.tail() {
            true => run_means(x, problem.keys, problem.head_dim, TAIL_RUN),
            false => Vec::new(),
        });
        Self {
            whole: [k, v],
            means,
            bits,
            problem,
        }
    }

    /// Rows of one head, with the tail's.
    pub fn rows(&self) -> usize {
        self.problem.keys + self.problem.pattern.runs(self.problem.keys)
    }

    /// Calls `visit` on each block that `group` of `head` sees.
    pub fn for_each_block(&self, head: usize, group: usize, mut visit: impl FnMut(&Block)) {
        let mut block = Block::default();
        for chunk in self.visible(head, group).chunks(BLOCK) {
            (block.rows, block.bias) = chunk.iter().copied().unzip();
            for (side, gathered) in [&mut block.k, &mut block.v].into_iter().enumerate() {
                gathered.clear();
                for &row in &block.rows {
                    gathered.extend_from_slice(self.row(side, head, row));
                }
            }
            visit(&block);
        }
    }

    /// Turns one head's gradient of all [`rows`](Self::rows) into that of its keys alone, by sharing
    /// each mean's gradient among its run.
    pub fn spread_tail(&self, gradient: &mut Vec<f32>) {
        let width = self.problem.head_dim;
        let means = gradient.split_off(self.problem.keys * width);
        for (run, mean) in gradient
            .chunks_mut(TAIL_RUN * width)
            .zip(means.chunks(width))
        {
            let share = width as f32 / run.len() as f32;
            run.chunks_mut(width)
                .for_each(|row| add_scaled(row, mean, share));
        }
    }

    fn row(&self, side: usize, head: usize, row: usize) -> &[f32] {
        let Problem {
            keys,
            head_dim,
            pattern,
            ..
        } = self.problem;
        match row.checked_sub(keys) {
            None => &self.whole[side][(head * keys + row) * head_dim..][..head_dim],
            Some(run) => {
                &self.means[side][(head * pattern.runs(keys) + run) * head_dim..][..head_dim]
            }
        }
    }

    /// Each row that the group sees, with its bias.
    fn visible(&self, head: usize, group: usize) -> Vec<(usize, f32)> {
        let Problem {
            queries,
            keys,
            pattern,
            selected,
            ..
        } = self.problem;
        if selected.is_none() {
            return (0..keys).map(|key| (key, 0.0)).collect();
        }
        let words = pattern.words(keys);
        let unit = pattern.unit().keys();
        let bitmap = &self.bits[(head * pattern.groups(queries) + group) * words..][..words];
        let mut visible: Vec<_> = set_bits(bitmap)
            .flat_map(|index| index * unit..keys.min((index + 1) * unit))
            .map(|key| (key, 0.0))
            .collect();
        if pattern.tail() {
            let run_length = |run: usize| TAIL_RUN.min(keys - run * TAIL_RUN);
            let mut unselected: Vec<usize> = (0..pattern.runs(keys)).map(run_length).collect();
            visible
                .iter()
                .for_each(|(key, _)| unselected[key / TAIL_RUN] -= 1);
            let tail = unselected
                .into_iter()
                .enumerate()
                .filter(|&(_, count)| count > 0);
            visible.extend(tail.map(|(run, count)| (keys + run, (count as f32).ln())));
        }
        visible
    }
}
