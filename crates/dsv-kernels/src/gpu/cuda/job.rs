//! A job: the rows that a cube holds, and the steps that it streams past them.

use cubecl::prelude::*;

use super::plan::{Pass, Plan};
use super::softmax::bias_for;
use crate::gpu::dims::{Dims, NONE};
use crate::gpu::lists::Lists;
use crate::gpu::tail::unselected;
use crate::problem::Problem;

/// The number of jobs in a pass, when `wave` of them run at the same time.
pub fn count(plan: Plan, problem: &Problem, wave: usize) -> usize {
    let Problem {
        heads,
        queries,
        keys,
        pattern,
        selected,
        ..
    } = *problem;
    let rows = plan.rows as usize;
    let groups = pattern.groups(queries);
    let tail = if plan.pass == Pass::KeyGradient {
        heads * pattern.runs(keys).div_ceil(rows)
    } else {
        0
    };
    tail + match (plan.pass, selected) {
        (Pass::KeyGradient, Some(totals)) if plan.gathered => {
            (heads * groups).next_multiple_of(wave) * totals.widest.div_ceil(rows)
        }
        (Pass::KeyGradient, _) => heads * pattern.units(keys) * pattern.unit().keys() / rows,
        _ => heads * groups * pattern.group() / rows,
    }
}

/// What every job of a launch shares.
#[derive(CubeType, CubeLaunch)]
pub struct Work {
    pub dims: Dims,
    pub lists: Lists,
    pub bits: Box<[u32]>,
    pub jobs: u32,
    /// Jobs that run at the same time: one a multiprocessor.
    pub wave: u32,
    /// The scale of Q·K, times log2(e).
    pub rate: f32,
}

#[derive(CubeType, CubeTypeMut)]
pub struct Job {
    pub head: u32,
    /// The first held row; for gathered keys, its position in the lists.
    pub first: u32,
    /// Held rows that exist.
    pub held: u32,
    /// Not 0 when the held rows are the tail's means.
    pub tail: u32,
    /// Where the job's list starts; when it holds gathered keys, its one group.
    pub offset: u32,
    /// Entries in that list.
    pub count: u32,
    pub steps: u32,
    /// When it holds queries, the steps before the first whose keys need a bias.
    pub plain: u32,
}

/// Jobs that hold queries. They stream the selected keys, then the tail.
#[cube]
impl Job {
    pub fn of_queries(index: u32, work: &Work, #[comptime] plan: Plan) -> Job {
        let dims = &work.dims;
        let parts = dims.group / plan.rows;
        let line = work.lists.line_in_turn(index / parts);
        let first = line % dims.groups * dims.group + index % parts * plan.rows;
        let count = work.lists.count(line);
        let selected = (count * dims.unit).div_ceil(plan.columns);
        // Only the end of the list can name keys that do not exist.
        let ragged = if plan.gathered {
            u32::cast_from(count % plan.columns != 0)
        } else {
            select(dims.keys % dims.unit != 0, dims.unit / plan.columns, 0u32)
        };
        Job {
            head: line / dims.groups,
            first,
            held: min(dims.queries - min(first, dims.queries), plan.rows),
            tail: 0u32,
            offset: work.lists.offset(line),
            count,
            steps: selected + dims.runs.div_ceil(plan.columns),
            plain: selected - min(selected, ragged),
        }
    }

    /// The first step that streams the tail.
    pub fn tail_step(&self, work: &Work, #[comptime] plan: Plan) -> u32 {
        self.steps - work.dims.runs.div_ceil(plan.columns)
    }

    /// The key, or the run, that `step` streams as `column`. For tiles it may lie past the end.
    pub fn streamed_key(&self, step: u32, column: u32, work: &Work, #[comptime] plan: Plan) -> u32 {
        let position = step * plan.columns + column;
        let mut key = position - self.tail_step(work, plan) * plan.columns;
        if step < self.tail_step(work, plan) {
            if plan.gathered {
                key = NONE;
                if position < self.count {
                    key = work.lists.entry(self.offset + position);
                }
            } else {
                let shift = work.dims.unit.trailing_zeros();
                key = (work.lists.entry(self.offset + (position >> shift)) << shift)
                    + (position & (work.dims.unit - 1));
            }
        }
        key
    }

    /// What to add to the scores of that column: minus infinity masks it.
    pub fn key_bias(&self, step: u32, column: u32, work: &Work, #[comptime] plan: Plan) -> f32 {
        let dims = &work.dims;
        let key = self.streamed_key(step, column, work, plan);
        let mut weight = u32::cast_from(key < dims.keys);
        if step >= self.tail_step(work, plan) {
            weight = unselected(
                &work.bits,
                self.head * dims.groups + self.first / dims.group,
                key,
                dims,
            );
        }
        bias_for(weight, work.rate)
    }
}

/// Jobs that hold keys. They stream the queries of each group that sees those keys.
#[cube]
impl Job {
    /// The tail's jobs come first, because every group sees them and so they are the longest.
    pub fn of_keys(index: u32, work: &Work, #[comptime] plan: Plan) -> Job {
        let dims = &work.dims;
        let tail_jobs = dims.runs.div_ceil(plan.rows);
        let mut job = Job::none();
        if index < dims.heads * tail_jobs {
            job.head = index / tail_jobs;
            job.first = index % tail_jobs * plan.rows;
            job.held = min(dims.runs - job.first, plan.rows);
            job.tail = 1;
            job.count = dims.groups;
        } else if plan.gathered {
            // A wave of groups goes through its lists side by side, so the keys that they add to
            // are near each other and in cache, and each multiprocessor stays with one group.
            let rest = index - dims.heads * tail_jobs;
            let stretches = dims.widest.div_ceil(plan.rows);
            let wanted = rest / work.wave / stretches * work.wave + rest % work.wave;
            let lines = dims.heads * dims.groups;
            let line = min(wanted, lines - 1);
            let skipped = rest / work.wave % stretches * plan.rows;
            let listed = select(wanted < lines, work.lists.count(line), 0u32);
            job.head = line / dims.groups;
            job.offset = line % dims.groups;
            job.first = work.lists.offset(line) + skipped;
            job.held = min(listed - min(listed, skipped), plan.rows);
            job.count = u32::cast_from(job.held > 0);
        } else {
            let rest = index - dims.heads * tail_jobs;
            let parts = dims.unit / plan.rows;
            let line = work.lists.line_in_turn(rest / parts);
            job.head = line / dims.units;
            job.first = line % dims.units * dims.unit + rest % parts * plan.rows;
            job.held = min(dims.keys - min(job.first, dims.keys), plan.rows);
            job.offset = work.lists.offset(line);
            job.count = work.lists.count(line);
        }
        job.steps = job.count * (dims.group / plan.columns);
        job
    }

    /// The first query that `step` streams.
    pub fn streamed_query(&self, step: u32, work: &Work, #[comptime] plan: Plan) -> u32 {
        let position = step * plan.columns;
        let shift = work.dims.group.trailing_zeros();
        let mut group = position >> shift;
        if self.tail == 0 {
            group = if plan.gathered {
                self.offset
            } else {
                work.lists.entry(self.offset + group)
            };
        }
        (group << shift) + (position & (work.dims.group - 1))
    }

    /// For the tail's jobs: the weight of the held `row` for the group that `step` streams.
    pub fn tail_count(&self, step: u32, row: u32, work: &Work, #[comptime] plan: Plan) -> u32 {
        let group = (step * plan.columns) >> work.dims.group.trailing_zeros();
        unselected(
            &work.bits,
            self.head * work.dims.groups + group,
            self.first + row,
            &work.dims,
        )
    }
}

#[cube]
impl Job {
    /// Holds and streams nothing, in no head.
    pub fn none() -> Job {
        Job {
            head: NONE,
            first: 0,
            held: 0,
            tail: 0,
            offset: 0,
            count: 0,
            steps: 0,
            plain: 0,
        }
    }

    /// The held `row`'s place among all heads' rows, or `NONE`.
    pub fn held_row(&self, row: u32, work: &Work, #[comptime] plan: Plan) -> u32 {
        let dims = &work.dims;
        let mut place = NONE.runtime();
        if row < self.held {
            if comptime!(plan.pass != Pass::KeyGradient) {
                place = self.head * dims.queries + self.first + row;
            } else if self.tail != 0 {
                place = self.head * dims.runs + self.first + row;
            } else if plan.gathered {
                place = self.head * dims.keys + work.lists.entry(self.first + row);
            } else {
                place = self.head * dims.keys + self.first + row;
            }
        }
        place
    }

    /// The place among all heads' rows of what `step` streams as `column`, or `NONE`.
    pub fn streamed_row(&self, step: u32, column: u32, work: &Work, #[comptime] plan: Plan) -> u32 {
        let dims = &work.dims;
        if comptime!(plan.pass == Pass::KeyGradient) {
            let query = self.streamed_query(step, work, plan) + column;
            select(query < dims.queries, self.head * dims.queries + query, NONE)
        } else {
            let key = self.streamed_key(step, column, work, plan);
            let rows = select(step < self.tail_step(work, plan), dims.keys, dims.runs);
            select(key < rows, self.head * rows + key, NONE)
        }
    }

    /// Where the statistics of `query` lie among all heads', each padded to whole groups.
    pub fn padded_query(&self, query: u32, work: &Work) -> u32 {
        self.head * work.dims.groups * work.dims.group + query
    }
}
