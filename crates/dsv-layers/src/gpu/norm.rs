//! Layer norm with modulation, and RMS norm with rotation and the split into heads: one kernel.
//!
//! A cube holds one token at a time in registers. Each unit keeps the same columns throughout, so
//! it also sums their parameters' gradients. The backward pass takes the statistics again.

use burn::tensor::DType;
use burn_cubecl::CubeDevice;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use dsv_compute::launch::{CUBE, Quad, buffer, empty, launch, len, with_float};
use dsv_compute::ptx::prefetch;

use super::lists::team;
use super::sums::{cube_sum, sum_by_planes, totals};
use crate::layer::NORM_EPSILON;

type Single = Vector<f32, Const<1>>;
type Pair = Vector<f32, Const<2>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Form {
    /// In a token, and in a head.
    quads: usize,
    head_quads: usize,
    units: usize,
    /// Quads that a unit holds.
    held: usize,
    /// A layer norm takes the mean away, and adds its shift last. The other adds it first, as a bias.
    centred: bool,
    rotated: bool,
    /// CUDA sums by planes, and asks for the cube's next token ahead of its use.
    cuda: bool,
    quad_bytes: usize,
}

/// The tensors of one norm. Where there is no rotation, the scale stands in for its table, unread.
pub struct Norm<'a> {
    x: &'a CubeTensor,
    scale: &'a CubeTensor,
    shift: &'a CubeTensor,
    table: &'a CubeTensor,
    /// What is added to the scale.
    offset: f32,
    form: Form,
}

#[derive(CubeType, CubeLaunch)]
struct Parameters {
    scale: Box<[Quad]>,
    shift: Box<[Quad]>,
    /// The cosine and the sine of each pair's angle.
    table: Box<[Quad]>,
    /// Quads from one batch item's scale to the next one's.
    stride: u32,
    tokens: u32,
    offset: f32,
}

impl<'a> Norm<'a> {
    pub fn layer(
        x: &'a CubeTensor,
        scale: &'a CubeTensor,
        shift: &'a CubeTensor,
        offset: f32,
    ) -> Self {
        let mut norm = Self::heads(x, shift, scale, 1, None);
        norm.form.centred = true;
        norm.offset = offset;
        norm
    }

    pub fn heads(
        x: &'a CubeTensor,
        bias: &'a CubeTensor,
        scale: &'a CubeTensor,
        heads: usize,
        table: Option<&'a CubeTensor>,
    ) -> Self {
        let quads = x.meta.shape()[2] / 4;
        let units = CUBE as usize / if quads <= 512 { 2 } else { 1 };
        let form = Form {
            quads,
            head_quads: quads / heads,
            units,
            held: quads.div_ceil(units),
            centred: false,
            rotated: table.is_some(),
            cuda: matches!(x.device, CubeDevice::Cuda(_)),
            quad_bytes: 4 * x.dtype.size(),
        };
        Self {
            x,
            scale,
            shift: bias,
            table: table.unwrap_or(scale),
            offset: 0.0,
            form,
        }
    }

    fn parameters(&self) -> ParametersLaunch {
        let [scale, shift, table] = [self.scale, self.shift, self.table].map(buffer);
        let quads = self.form.quads;
        let tokens = self.x.meta.shape()[1];
        let stride = usize::from(len(self.scale) > 4 * quads) * quads;
        ParametersLaunch::new(
            scale,
            shift,
            table,
            stride as u32,
            tokens as u32,
            self.offset,
        )
    }

    /// The cubes that share one batch item, and the launch grid.
    fn grid(&self) -> (usize, CubeCount) {
        let [batch, tokens, _] = self.x.meta.shape().dims();
        let cubes = team(&self.x.client, tokens.div_ceil(4), batch);
        (cubes, CubeCount::Static(cubes as u32, batch as u32, 1))
    }

    pub fn forward(&self) -> CubeTensor {
        let (x, form) = (self.x, self.form);
        let shape @ [batch, tokens, width] = x.meta.shape().dims();
        let head_dim = 4 * form.head_quads;
        let out = match form.centred {
            true => empty(x, shape, x.dtype),
            false => empty(x, [batch, width / head_dim, tokens, head_dim], x.dtype),
        };
        with_float!(F of x, launch!(
            normalise::<F>,
            &x.client,
            self.grid().1,
            form.units as u32,
            buffer(x),
            self.parameters(),
            buffer(&out),
            form
        ));
        out
    }

    /// The gradient of `x` with any `addend`, and with `sums` those of the scale and the shift.
    pub fn backward(
        &self,
        d_output: &CubeTensor,
        addend: Option<&CubeTensor>,
        sums: bool,
    ) -> [Option<CubeTensor>; 3] {
        let x = self.x;
        let (cubes, grid) = self.grid();
        let shape @ [batch, _, width] = x.meta.shape().dims();
        let dx = empty(x, shape, x.dtype);
        let partial = empty(x, [2 * batch, cubes, width], DType::F32);
        with_float!(F of x, launch!(
            norm_gradients::<F>,
            &x.client,
            grid,
            self.form.units as u32,
            buffer(x),
            self.parameters(),
            buffer(d_output),
            buffer(addend.unwrap_or(x)),
            buffer(&dx),
            buffer(&partial),
            self.form,
            addend.is_some()
        ));
        let totals = sums.then(|| totals(&partial, &[self.scale, self.shift]));
        let mut totals = totals.into_iter().flatten();
        [Some(dx), totals.next(), totals.next()]
    }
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
fn normalise<F: Float>(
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
fn norm_gradients<F: Float>(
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
