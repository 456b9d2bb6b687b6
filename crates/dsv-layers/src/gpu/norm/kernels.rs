//! A cube holds one token at a time in registers. Each unit keeps the same columns throughout, so
//! it also sums their parameters' gradients. The backward pass takes the statistics again.

use cubecl::prelude::*;
use dsv_compute::launch::Quad;
use dsv_compute::ptx::prefetch;

use crate::gpu::sums::{cube_sum, sum_by_planes};
use crate::layer::NORM_EPSILON;

type Single = Vector<f32, Const<1>>;
type Pair = Vector<f32, Const<2>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Form {
    /// In a token, and in a head.
    pub quads: usize,
    pub head_quads: usize,
    pub units: usize,
    /// Quads that a unit holds.
    pub held: usize,
    /// A layer norm takes the mean away, and adds its shift last. The other adds it first, as a bias.
    pub centred: bool,
    pub rotated: bool,
    /// CUDA sums by planes, and asks for the cube's next token ahead of its use.
    pub cuda: bool,
    pub quad_bytes: usize,
}

#[derive(CubeType, CubeLaunch)]
pub struct Parameters {
    scale: Box<[Quad]>,
    shift: Box<[Quad]>,
    /// The cosine and the sine of each pair's angle.
    table: Box<[Quad]>,
    /// Quads from one batch item's scale to the next one's.
    stride: u32,
    tokens: u32,
    offset: f32,
}

/// The column of this unit's quad number `i`.
#[cube]
fn column(i: usize, #[comptime] form: Form) -> usize {
    i * form.units + UNIT_POS as usize
}

#[cube]
fn holds(i: usize, #[comptime] form: Form) -> bool {
    comptime!(form.quads % form.units == 0) || column(i, form) < form.quads
}

/// This unit's quads of one row of `values`, with zeros past the row's end.
#[cube]
fn load<F: Float>(
    values: &[Vector<F, Const<4>>],
    start: usize,
    #[comptime] form: Form,
) -> Array<Quad> {
    let mut held = Array::<Quad>::new(form.held);
    #[unroll]
    for i in 0..form.held {
        held[i] = Quad::new(0.0f32);
        if holds(i, form) {
            held[i] = Quad::cast_from(values[start + column(i, form)]);
        }
    }
    held
}

#[cube]
fn lane_sum(quad: Quad) -> f32 {
    quad.extract(0usize) + quad.extract(1usize) + quad.extract(2usize) + quad.extract(3usize)
}

/// The mean over the token, from each unit's sum.
#[cube]
fn means<N: Size>(sums: Vector<f32, N>, #[comptime] form: Form) -> Vector<f32, N> {
    let total = if form.cuda {
        sum_by_planes(sums, form.units)
    } else {
        cube_sum(sums, form.units)
    };
    total * Vector::new(comptime!(0.25 / form.quads as f32))
}

#[cube]
fn mean(sum: Quad, #[comptime] form: Form) -> f32 {
    means(Single::new(lane_sum(sum)), form).extract(0usize)
}

/// Normalises the token in place, and returns the factor that it was scaled by.
#[cube]
fn standardise(token: &mut Array<Quad>, bias: &Array<Quad>, #[comptime] form: Form) -> Quad {
    if comptime!(!form.centred) {
        #[unroll]
        for i in 0..form.held {
            token[i] += bias[i];
        }
    } else {
        let mut sum = Quad::new(0.0f32);
        #[unroll]
        for i in 0..form.held {
            sum += token[i];
        }
        let centre = Quad::new(mean(sum, form));
        #[unroll]
        for i in 0..form.held {
            if holds(i, form) {
                token[i] -= centre;
            }
        }
    }
    let mut squares = Quad::new(0.0f32);
    #[unroll]
    for i in 0..form.held {
        squares += token[i] * token[i];
    }
    let factor = Quad::new((mean(squares, form) + NORM_EPSILON).inverse_sqrt());
    #[unroll]
    for i in 0..form.held {
        token[i] *= factor;
    }
    factor
}

#[cube]
impl Parameters {
    /// This unit's quads of the batch item's scale and shift.
    fn load(&self, #[comptime] form: Form) -> (Array<Quad>, Array<Quad>) {
        let own = (CUBE_POS_Y * self.stride) as usize;
        let mut scale = load::<f32>(&self.scale, own, form);
        #[unroll]
        for i in 0..form.held {
            scale[i] += Quad::new(self.offset);
        }
        (scale, load::<f32>(&self.shift, own, form))
    }

    /// Where a token's quad lies in `[batch, heads, tokens, head_dim]`.
    fn by_head(&self, token: u32, column: usize, #[comptime] form: Form) -> usize {
        let head = CUBE_POS_Y as usize * comptime!(form.quads / form.head_quads)
            + column / form.head_quads;
        (head * self.tokens as usize + token as usize) * form.head_quads + column % form.head_quads
    }

    /// Asks for the token that the cube takes after this one, which lies `by_head` or in a row.
    fn prefetch<F: Float>(
        &self,
        values: &[Vector<F, Const<4>>],
        token: u32,
        #[comptime] by_head: bool,
        #[comptime] form: Form,
    ) {
        if form.cuda {
            let next = min(token + CUBE_COUNT_X, self.tokens - 1);
            #[unroll]
            for i in 0..form.held {
                let column = min(column(i, form), comptime!(form.quads - 1));
                let at = if by_head {
                    self.by_head(next, column, form)
                } else {
                    (CUBE_POS_Y * self.tokens + next) as usize * form.quads + column
                };
                prefetch(values, at, form.quad_bytes);
            }
        }
    }

    /// Turns both pairs of `value`, forwards for a `sense` of 1 and back for -1.
    fn rotate(
        &self,
        value: Quad,
        token: u32,
        column: usize,
        sense: f32,
        #[comptime] form: Form,
    ) -> Quad {
        let mut result = value;
        if form.rotated {
            let angles = self.table[token as usize * form.head_quads + column % form.head_quads];
            #[unroll]
            for pair in 0..2usize {
                let (first, second) = comptime!((2 * pair, 2 * pair + 1));
                let (a, b) = (value.extract(first), value.extract(second));
                let (cos, sin) = (angles.extract(first), angles.extract(second) * sense);
                result.insert(first, a * cos - b * sin);
                result.insert(second, b * cos + a * sin);
            }
        }
        result
    }
}

#[cube(launch_unchecked)]
pub fn normalise<F: Float>(
    x: &[Vector<F, Const<4>>],
    parameters: &Parameters,
    out: &mut [Vector<F, Const<4>>],
    #[comptime] form: Form,
) {
    let (scale, shift) = parameters.load(form);
    for token in range_stepped(CUBE_POS_X, parameters.tokens, CUBE_COUNT_X) {
        let start = (CUBE_POS_Y * parameters.tokens + token) as usize * form.quads;
        let mut normal = load::<F>(x, start, form);
        parameters.prefetch::<F>(x, token, false, form);
        standardise(&mut normal, &shift, form);
        #[unroll]
        for i in 0..form.held {
            if holds(i, form) {
                let mut value = normal[i] * scale[i];
                if form.centred {
                    value += shift[i];
                }
                let value = parameters.rotate(value, token, column(i, form), 1.0f32, form);
                out[parameters.by_head(token, column(i, form), form)] = Vector::cast_from(value);
            }
        }
        // With two sums for a token, each is the barrier that the other needs.
        if comptime!(form.cuda && !form.centred) {
            sync_cube();
        }
    }
}

/// With `n` the normalised token and `g` its gradient, `dx = factor · (g - mean(g) - n · mean(g n))`;
/// RMS norm has no `mean(g)`. `partial` takes the sums for the scale, and then those for the shift.
#[cube(launch_unchecked)]
pub fn norm_gradients<F: Float>(
    x: &[Vector<F, Const<4>>],
    parameters: &Parameters,
    d_output: &[Vector<F, Const<4>>],
    addend: &[Vector<F, Const<4>>],
    dx: &mut [Vector<F, Const<4>>],
    partial: &mut [Quad],
    #[comptime] form: Form,
    #[comptime] adds: bool,
) {
    let (scale, shift) = parameters.load(form);
    let mut scale_sums = Array::<Quad>::new(form.held);
    let mut shift_sums = Array::<Quad>::new(form.held);
    #[unroll]
    for i in 0..form.held {
        scale_sums[i] = Quad::new(0.0f32);
        shift_sums[i] = Quad::new(0.0f32);
    }
    for token in range_stepped(CUBE_POS_X, parameters.tokens, CUBE_COUNT_X) {
        let start = (CUBE_POS_Y * parameters.tokens + token) as usize * form.quads;
        let mut normal = load::<F>(x, start, form);
        let mut g = Array::<Quad>::new(form.held);
        #[unroll]
        for i in 0..form.held {
            g[i] = Quad::new(0.0f32);
            if holds(i, form) {
                let at = parameters.by_head(token, column(i, form), form);
                let upstream = Quad::cast_from(d_output[at]);
                g[i] = parameters.rotate(upstream, token, column(i, form), -1.0f32, form);
            }
        }
        let residual = load::<F>(addend, start, form);
        parameters.prefetch::<F>(x, token, false, form);
        parameters.prefetch::<F>(d_output, token, true, form);
        if adds {
            parameters.prefetch::<F>(addend, token, false, form);
        }
        let factor = standardise(&mut normal, &shift, form);
        let mut sums = Pair::new(0.0f32);
        #[unroll]
        for i in 0..form.held {
            if form.centred {
                shift_sums[i] += g[i];
            }
            scale_sums[i] += g[i] * normal[i];
            g[i] *= scale[i];
            sums.insert(0usize, sums.extract(0usize) + lane_sum(g[i]));
            sums.insert(1usize, sums.extract(1usize) + lane_sum(g[i] * normal[i]));
        }
        let means = means(sums, form);
        #[unroll]
        for i in 0..form.held {
            if holds(i, form) {
                let mut value = g[i] - normal[i] * Quad::new(means.extract(1usize));
                if form.centred {
                    value -= Quad::new(means.extract(0usize));
                }
                value *= factor;
                if comptime!(!form.centred) {
                    shift_sums[i] += value;
                }
                if adds {
                    value += residual[i];
                }
                dx[start + column(i, form)] = Vector::cast_from(value);
            }
        }
    }
    let start = (CUBE_POS_Y * CUBE_COUNT_X + CUBE_POS_X) as usize * form.quads;
    let second = (CUBE_COUNT_Y * CUBE_COUNT_X) as usize * form.quads;
    #[unroll]
    for i in 0..form.held {
        if holds(i, form) {
            partial[start + column(i, form)] = scale_sums[i];
            partial[second + start + column(i, form)] = shift_sums[i];
        }
    }
}
