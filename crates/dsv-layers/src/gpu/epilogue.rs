//! What follows a product `y`: its bias, and then GELU, the residual or the split into heads.

use burn::tensor::DType;
use burn_cubecl::CubeDevice;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use dsv_compute::launch::{CUBE, buffer, cubes_for, empty, launch, len, view, with_float};
use dsv_compute::ptx::{exp2, reciprocal};

use super::layout::lanes;
use super::lists::team;
use super::sums::{strip_sum, totals};
use crate::layer::{GELU_CUBIC, GELU_LINEAR};

/// In the backward pass, a cube takes this many vectors of each token that it visits.
const STRIP: u32 = 32;
/// Tokens that a cube reads, at least, before another joins in.
const SHORTEST_SUM: usize = 64;
/// Fewer cubes fit a multiprocessor than a team assumes. With more of them, the last wave is shorter.
const TEAMS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Kind {
    Gelu,
    Add,
    Gated,
    Split,
}

/// Where there is no gate, the bias stands in, unread.
pub struct Epilogue<'a> {
    kind: Kind,
    y: &'a CubeTensor,
    bias: &'a CubeTensor,
    gate: &'a CubeTensor,
    heads: usize,
}

/// Sizes in vectors.
#[derive(CubeType, CubeLaunch)]
struct Sizes {
    tokens: u32,
    /// From one batch item's gate to the next one's.
    gate_stride: u32,
    #[cube(comptime)]
    width: usize,
    #[cube(comptime)]
    head: usize,
    #[cube(comptime)]
    cuda: bool,
}

impl<'a> Epilogue<'a> {
    /// Its backward pass reads only the size of `y`, as does that of [`add`](Self::add).
    pub fn split(y: &'a CubeTensor, bias: &'a CubeTensor, heads: usize) -> Self {
        Self {
            kind: Kind::Split,
            y,
            bias,
            gate: bias,
            heads,
        }
    }

    pub fn add(y: &'a CubeTensor, bias: &'a CubeTensor) -> Self {
        let kind = Kind::Add;
        Self {
            kind,
            ..Self::split(y, bias, 1)
        }
    }

    pub fn gelu(y: &'a CubeTensor, bias: &'a CubeTensor) -> Self {
        let kind = Kind::Gelu;
        Self {
            kind,
            ..Self::split(y, bias, 1)
        }
    }

    pub fn gated(y: &'a CubeTensor, bias: &'a CubeTensor, gate: &'a CubeTensor) -> Self {
        let kind = Kind::Gated;
        Self {
            kind,
            gate,
            ..Self::split(y, bias, 1)
        }
    }

    /// `[batch, tokens, width]`
    fn shape(&self) -> [usize; 3] {
        let batch = self.y.meta.shape()[0];
        let width = len(self.bias);
        [batch, len(self.y) / (batch * width), width]
    }

    fn sizes(&self, lanes: usize) -> SizesLaunch {
        let [_, tokens, width] = self.shape();
        let vectors = width / lanes;
        let per_item = len(self.gate) > width;
        let gate_stride = u32::from(per_item) * vectors as u32;
        let cuda = matches!(self.y.device, CubeDevice::Cuda(_));
        SizesLaunch::new(
            tokens as u32,
            gate_stride,
            vectors,
            vectors / self.heads,
            cuda,
        )
    }

    /// Only the residuals read `x`.
    pub fn forward(&self, x: &CubeTensor) -> CubeTensor {
        let y = self.y;
        let shape @ [batch, tokens, width] = self.shape();
        let out = match self.kind {
            Kind::Split => empty(y, [batch, self.heads, tokens, width / self.heads], y.dtype),
            _ => empty(y, shape, y.dtype),
        };
        let lanes = lanes(y, width / self.heads);
        with_float!(F of y, launch!(
            epilogue::<F>,
            &y.client,
            cubes_for(&y.client, len(y) / lanes, CUBE),
            CUBE,
            lanes,
            buffer(y),
            buffer(self.bias),
            buffer(self.gate),
            buffer(x),
            buffer(&out),
            (len(y) / lanes) as u32,
            self.sizes(lanes),
            self.kind
        ));
        out
    }

    /// The gradient of `y`, and with `sums` those of any gate and of the bias.
    pub fn backward(&self, d: &CubeTensor, sums: bool) -> Vec<Option<CubeTensor>> {
        let shape @ [batch, tokens, width] = self.shape();
        let kind = match self.kind {
            Kind::Split if self.heads == 1 => Kind::Add,
            kind => kind,
        };
        let dy = match kind {
            Kind::Add if !sums => return vec![Some(view(d, shape))],
            Kind::Add => None,
            _ => Some(empty(d, shape, d.dtype)),
        };
        let parameters = &[self.gate, self.bias][usize::from(kind != Kind::Gated)..];
        let lanes = lanes(d, width / self.heads);
        let strips = (width / lanes).div_ceil(STRIP as usize);
        let cubes = team(
            &d.client,
            tokens / SHORTEST_SUM,
            (batch * strips).div_ceil(TEAMS),
        );
        let partial = empty(d, [parameters.len() * batch, cubes, width], DType::F32);
        with_float!(F of d, launch!(
            epilogue_gradients::<F>,
            &d.client,
            CubeCount::Static(strips as u32, cubes as u32, batch as u32),
            CUBE,
            lanes,
            buffer(d),
            buffer(self.y),
            buffer(self.bias),
            buffer(self.gate),
            buffer(dy.as_ref().unwrap_or(d)),
            buffer(&partial),
            self.sizes(lanes),
            kind
        ));
        let mut all = vec![dy.unwrap_or_else(|| view(d, shape))];
        if sums {
            all.extend(totals(&partial, parameters));
        }
        all.into_iter().map(Some).collect()
    }
}

#[cube]
impl Sizes {
    /// Where a token's vector lies in `[batch, heads, tokens, head_dim]`.
    fn by_head(&self, item: usize, token: usize, column: usize) -> usize {
        let head = item * comptime!(self.width / self.head) + column / self.head;
        (head * self.tokens as usize + token) * self.head + column % self.head
    }
}

/// The factor of `x` in GELU. On `cuda`, an exact exponential and quotient would take longer than
/// the memory does.
#[cube]
pub fn gelu_sigmoid<N: Size>(x: Vector<f32, N>, #[comptime] cuda: bool) -> Vector<f32, N> {
    let one = Vector::new(1.0f32);
    let mut y = -x * (Vector::new(GELU_LINEAR) + x * x * Vector::new(GELU_CUBIC));
    if cuda {
        #[unroll]
        for i in 0..x.vector_size() {
            let power = y.extract(i) * f32::new(std::f32::consts::LOG2_E);
            y.insert(i, reciprocal(1.0 + exp2(power)));
        }
    } else {
        // The cap keeps the exponential finite, which WGSL requires.
        y = one / (one + min(y, Vector::new(80.0f32)).exp());
    }
    y
}

/// GELU's derivative.
#[cube]
pub fn gelu_slope<N: Size>(x: Vector<f32, N>, #[comptime] cuda: bool) -> Vector<f32, N> {
    let sigmoid = gelu_sigmoid(x, cuda);
    let rate =
        Vector::<f32, N>::new(GELU_LINEAR) + x * x * Vector::<f32, N>::new(3.0f32 * GELU_CUBIC);
    sigmoid + x * sigmoid * (Vector::<f32, N>::new(1.0f32) - sigmoid) * rate
}

#[cube(launch_unchecked)]
fn epilogue<F: Float, N: Size>(
    y: &[Vector<F, N>],
    bias: &[Vector<f32, N>],
    gate: &[Vector<f32, N>],
    x: &[Vector<F, N>],
    out: &mut [Vector<F, N>],
    vectors: u32,
    sizes: &Sizes,
    #[comptime] kind: Kind,
) {
    let at = ABSOLUTE_POS;
    if at < vectors as usize {
        let row = at / sizes.width;
        let column = at % sizes.width;
        let item = row / sizes.tokens as usize;
        let mut value = Vector::<f32, N>::cast_from(y[at]) + bias[column];
        if comptime!(kind == Kind::Gelu) {
            value *= gelu_sigmoid(value, sizes.cuda);
        }
        if comptime!(kind == Kind::Gated) {
            value *= gate[item * sizes.gate_stride as usize + column];
        }
        if comptime!(kind == Kind::Gated || kind == Kind::Add) {
            value += Vector::<f32, N>::cast_from(x[at]);
        }
        if comptime!(kind == Kind::Split) {
            let place = sizes.by_head(item, row % sizes.tokens as usize, column);
            out[place] = Vector::cast_from(value);
        } else {
            out[at] = Vector::cast_from(value);
        }
    }
}

/// `partial` is `[sums, batch, cubes, width]`: for any gate, and then for the bias.
#[cube(launch_unchecked)]
fn epilogue_gradients<F: Float, N: Size>(
    d: &[Vector<F, N>],
    y: &[Vector<F, N>],
    bias: &[Vector<f32, N>],
    gate: &[Vector<f32, N>],
    dy: &mut [Vector<F, N>],
    partial: &mut [Vector<f32, N>],
    sizes: &Sizes,
    #[comptime] kind: Kind,
) {
    let item = CUBE_POS_Z as usize;
    let at_once = comptime!(CUBE / STRIP);
    let column = (CUBE_POS_X * STRIP + UNIT_POS % STRIP) as usize;
    let mut bias_sum = Vector::<f32, N>::new(0.0f32);
    let mut gate_sum = Vector::<f32, N>::new(0.0f32);
    if column < sizes.width {
        let own_bias = bias[column];
        let own_gate = gate[item * sizes.gate_stride as usize + column];
        let first = CUBE_POS_Y * at_once + UNIT_POS / STRIP;
        for token in range_stepped(first, sizes.tokens, CUBE_COUNT_Y * at_once) {
            let at = (item * sizes.tokens as usize + token as usize) * sizes.width + column;
            let mut gradient =
                Vector::<f32, N>::cast_from(d[sizes.by_head(item, token as usize, column)]);
            if comptime!(kind == Kind::Gated) {
                gate_sum += gradient * (Vector::<f32, N>::cast_from(y[at]) + own_bias);
                gradient *= own_gate;
            }
            if comptime!(kind == Kind::Gelu) {
                gradient *= gelu_slope(Vector::<f32, N>::cast_from(y[at]) + own_bias, sizes.cuda);
            }
            if comptime!(kind != Kind::Add) {
                dy[at] = Vector::cast_from(gradient);
            }
            bias_sum += gradient;
        }
    }
    let mut place = (CUBE_POS_Z * CUBE_COUNT_Y + CUBE_POS_Y) as usize * sizes.width + column;
    let writes = UNIT_POS < STRIP && column < sizes.width;
    if comptime!(kind == Kind::Gated) {
        let total = strip_sum(gate_sum, STRIP);
        if writes {
            partial[place] = total;
        }
        place += (CUBE_COUNT_Z * CUBE_COUNT_Y) as usize * sizes.width;
    }
    let total = strip_sum(bias_sum, STRIP);
    if writes {
        partial[place] = total;
    }
}
