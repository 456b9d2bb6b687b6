//! Attention in f32 for any CubeCL runtime. One unit owns one row of the result and keeps it in
//! registers; the units of a group read the same key at the same time, so its load is shared.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use dsv_compute::launch::{Quad, buffer, cubes_for, empty, launch};

use super::dims::{Dims, LOWEST, dims};
use super::inputs::{Inputs, KeyGradients, Upstream};
use super::lists::{Expanded, Lists};
use super::tail::unselected;

const UNITS: u32 = 64;

pub fn forward(inputs: &Inputs, output: &CubeTensor, log_sum_exp: &CubeTensor) {
    let client = &inputs.q.client;
    let problem = &inputs.problem;
    let lists = Expanded::by_group(inputs);
    let cubes = cubes_for(client, problem.heads * problem.queries, UNITS);
    launch!(
        attend,
        client,
        cubes,
        UNITS,
        buffer(&inputs.q),
        keys(inputs),
        lists.arg(),
        buffer(output),
        buffer(log_sum_exp),
        dims(problem),
        problem.head_dim / 4
    );
}

pub fn backward(inputs: &Inputs, upstream: &Upstream, dq: &CubeTensor) -> KeyGradients {
    let (client, problem) = (&inputs.q.client, &inputs.problem);
    let rows = problem.heads * problem.queries;
    let quads = problem.head_dim / 4;
    let delta = empty(dq, [rows], DType::F32);
    let queries = || {
        QueriesLaunch::new(
            buffer(&inputs.q),
            buffer(&upstream.d_output),
            buffer(&upstream.log_sum_exp),
        )
    };
    launch!(
        query_gradient,
        client,
        cubes_for(client, rows, UNITS),
        UNITS,
        queries(),
        keys(inputs),
        Expanded::by_group(inputs).arg(),
        buffer(&upstream.output),
        buffer(&delta),
        buffer(dq),
        dims(problem),
        quads
    );

    let gradients = KeyGradients::new(inputs, |shape| empty(dq, shape, DType::F32));
    let lists = Expanded::by_unit(inputs);
    let of = |[k, v]: [&CubeTensor; 2], [dk, dv]: &[CubeTensor; 2], rows: usize, tail: bool| {
        launch!(
            key_gradient,
            client,
            cubes_for(client, problem.heads * rows, UNITS),
            UNITS,
            queries(),
            buffer(&delta),
            buffer(k),
            buffer(v),
            buffer(&inputs.bits),
            lists.arg(),
            buffer(dk),
            buffer(dv),
            dims(problem),
            quads,
            tail
        );
    };
    of([&inputs.k, &inputs.v], &gradients.keys, problem.keys, false);
    if problem.pattern.tail() {
        of(
            inputs.tail.each_ref(),
            &gradients.tail,
            problem.pattern.runs(problem.keys),
            true,
        );
    }
    gradients
}

#[derive(CubeType, CubeLaunch)]
struct Keys {
    k: Box<[Quad]>,
    v: Box<[Quad]>,
    tail_k: Box<[Quad]>,
    tail_v: Box<[Quad]>,
    bits: Box<[u32]>,
}

fn keys(inputs: &Inputs) -> KeysLaunch {
    let [tail_k, tail_v] = inputs.tail.each_ref().map(buffer);
    KeysLaunch::new(
        buffer(&inputs.k),
        buffer(&inputs.v),
        tail_k,
        tail_v,
        buffer(&inputs.bits),
    )
}

#[derive(CubeType, CubeLaunch)]
struct Queries {
    q: Box<[Quad]>,
    d_output: Box<[Quad]>,
    log_sum_exp: Box<[f32]>,
}

/// One row of `head_dim` values in registers.
#[derive(CubeType)]
struct Row {
    values: Array<Quad>,
    #[cube(comptime)]
    quads: usize,
}

#[cube]
impl Row {
    fn zeros(#[comptime] quads: usize) -> Row {
        let mut values = Array::<Quad>::new(quads);
        #[unroll]
        for i in 0..quads {
            values[i] = Quad::new(0.0f32);
        }
        Row { values, quads }
    }

    fn load(matrix: &[Quad], row: u32, #[comptime] quads: usize) -> Row {
        let mut loaded = Row::zeros(quads);
        loaded.blend(0.0f32, 1.0f32, matrix, row);
        loaded
    }

    fn dot(&self, matrix: &[Quad], row: u32) -> f32 {
        let mut sum = Quad::new(0.0f32);
        #[unroll]
        for i in 0..self.quads {
            sum += self.values[i] * matrix[row as usize * self.quads + i];
        }
        sum.vector_sum()
    }

    /// `self = keep * self + weight * matrix[row]`
    fn blend(&mut self, keep: f32, weight: f32, matrix: &[Quad], row: u32) {
        #[unroll]
        for i in 0..self.quads {
            self.values[i] = self.values[i] * Quad::new(keep)
                + matrix[row as usize * self.quads + i] * Quad::new(weight);
        }
    }

    fn store(&self, scale: f32, matrix: &mut [Quad], row: u32) {
        #[unroll]
        for i in 0..self.quads {
            matrix[row as usize * self.quads + i] = self.values[i] * Quad::new(scale);
        }
    }
}

/// The online softmax of one query: a running maximum, and sums relative to it.
#[derive(CubeType, CubeTypeMut)]
struct Softmax {
    max: f32,
    sum: f32,
}

#[cube]
impl Softmax {
    fn absorb(&mut self, score: f32, output: &mut Row, v: &[Quad], row: u32) {
        let highest = max(self.max, score);
        let shrink = (self.max - highest).exp();
        let weight = (score - highest).exp();
        output.blend(shrink, weight, v, row);
        self.sum = self.sum * shrink + weight;
        self.max = highest;
    }
}

#[cube(launch_unchecked)]
fn attend(
    q: &[Quad],
    keys: &Keys,
    lists: &Lists,
    output: &mut [Quad],
    log_sum_exp: &mut [f32],
    dims: &Dims,
    #[comptime] quads: usize,
) {
    let row = ABSOLUTE_POS as u32;
    if row < dims.heads * dims.queries {
        let head = row / dims.queries;
        let line = head * dims.groups + row % dims.queries / dims.group;
        let query = Row::load(q, row, quads);
        let mut sum = Row::zeros(quads);
        let mut softmax = Softmax {
            max: f32::new(LOWEST),
            sum: f32::new(0.0),
        };
        for index in 0..lists.count(line) {
            let first = lists.entry(lists.offset(line) + index) * dims.unit;
            for key in
                head * dims.keys + first..head * dims.keys + min(first + dims.unit, dims.keys)
            {
                softmax.absorb(query.dot(&keys.k, key) * dims.scale, &mut sum, &keys.v, key);
            }
        }
        for run in 0..dims.runs {
            let weight = unselected(&keys.bits, line, run, dims);
            let mean = head * dims.runs + run;
            if weight > 0 {
                let score =
                    query.dot(&keys.tail_k, mean) * dims.scale + f32::cast_from(weight).ln();
                softmax.absorb(score, &mut sum, &keys.tail_v, mean);
            }
        }
        let empty = softmax.sum == 0.0;
        sum.store(select(empty, 0.0f32, 1.0 / softmax.sum), output, row);
        log_sum_exp[row as usize] =
            select(empty, dims.minus_infinity, softmax.max + softmax.sum.ln());
    }
}

/// dQ = scale Σ P (dP - delta) K, where dP = dO·V and delta = dO·O. Saves delta for dK.
#[cube(launch_unchecked)]
fn query_gradient(
    queries: &Queries,
    keys: &Keys,
    lists: &Lists,
    output: &[Quad],
    deltas: &mut [f32],
    dq: &mut [Quad],
    dims: &Dims,
    #[comptime] quads: usize,
) {
    let row = ABSOLUTE_POS as u32;
    if row < dims.heads * dims.queries {
        let head = row / dims.queries;
        let line = head * dims.groups + row % dims.queries / dims.group;
        let query = Row::load(&queries.q, row, quads);
        let d_output = Row::load(&queries.d_output, row, quads);
        let delta = d_output.dot(output, row);
        let log_sum_exp = queries.log_sum_exp[row as usize];
        let mut sum = Row::zeros(quads);
        for index in 0..lists.count(line) {
            let first = lists.entry(lists.offset(line) + index) * dims.unit;
            for key in
                head * dims.keys + first..head * dims.keys + min(first + dims.unit, dims.keys)
            {
                let p = (query.dot(&keys.k, key) * dims.scale - log_sum_exp).exp();
                sum.blend(
                    1.0f32,
                    p * (d_output.dot(&keys.v, key) - delta),
                    &keys.k,
                    key,
                );
            }
        }
        for run in 0..dims.runs {
            let weight = unselected(&keys.bits, line, run, dims);
            let mean = head * dims.runs + run;
            if weight > 0 {
                let p = (query.dot(&keys.tail_k, mean) * dims.scale + f32::cast_from(weight).ln()
                    - log_sum_exp)
                    .exp();
                sum.blend(
                    1.0f32,
                    p * (d_output.dot(&keys.tail_v, mean) - delta),
                    &keys.tail_k,
                    mean,
                );
            }
        }
        sum.store(dims.scale, dq, row);
        deltas[row as usize] = delta;
    }
}

/// dV = Σ P dO and dK = scale Σ P (dP - delta) Q, for the keys or, with `tail`, for their means.
#[cube(launch_unchecked)]
fn key_gradient(
    queries: &Queries,
    deltas: &[f32],
    k: &[Quad],
    v: &[Quad],
    bits: &[u32],
    lists: &Lists,
    dk: &mut [Quad],
    dv: &mut [Quad],
    dims: &Dims,
    #[comptime] quads: usize,
    #[comptime] tail: bool,
) {
    let row = ABSOLUTE_POS as u32;
    let per_head = if tail { dims.runs } else { dims.keys };
    if row < dims.heads * per_head {
        let head = row / per_head;
        let line = head * dims.units + row % per_head / dims.unit;
        let (key, value) = (Row::load(k, row, quads), Row::load(v, row, quads));
        let mut key_sum = Row::zeros(quads);
        let mut value_sum = Row::zeros(quads);
        let count = if tail { dims.groups } else { lists.count(line) };
        for index in 0..count {
            let group = if tail {
                index
            } else {
                lists.entry(lists.offset(line) + index)
            };
            let weight = if tail {
                unselected(bits, head * dims.groups + group, row % per_head, dims)
            } else {
                1u32.runtime()
            };
            if weight > 0 {
                let first = group * dims.group;
                let bias = f32::cast_from(weight).ln();
                for query in head * dims.queries + first
                    ..head * dims.queries + min(first + dims.group, dims.queries)
                {
                    let p = (key.dot(&queries.q, query) * dims.scale + bias
                        - queries.log_sum_exp[query as usize])
                        .exp();
                    let d_score =
                        p * (value.dot(&queries.d_output, query) - deltas[query as usize]);
                    value_sum.blend(1.0f32, p, &queries.d_output, query);
                    key_sum.blend(1.0f32, d_score, &queries.q, query);
                }
            }
        }
        key_sum.store(dims.scale, dk, row);
        value_sum.store(1.0f32, dv, row);
    }
}
