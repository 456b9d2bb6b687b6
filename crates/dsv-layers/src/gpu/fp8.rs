//! Matrices in FP8 (E4M3), each with a scale that its largest value sets. The scale is a power of
//! two, and is found anew on every call, so a run has no state for it.
//!
//! A large matrix takes its scale from a sample, with room for larger values. If one does not fit, the
//! matrix is written again with that value's scale, so none is ever clipped.
//!
//! cuBLASLt multiplies FP8 only along the rows of both operands. A matrix that is summed over both
//! of its axes, in one product or another, is therefore written in both layouts.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use dsv_compute::launch::{CUBE, buffer, empty, launch, len, size_bits, with_float};
use dsv_compute::ptx::pack_fp8;

use super::epilogue::{gelu_sigmoid, gelu_slope};
use super::sums::{strip_sum, totals};

/// What the length of a row must be a multiple of.
pub const ROW_MULTIPLE: usize = 16;
/// Cubes that search for the largest value, and the units of each.
const SEARCHERS: u32 = 256;
const SEARCHER_UNITS: u32 = 1024;
/// A matrix with more values than this has one in so many stretches of 256 searched. A prime number
/// meets every column.
const SEARCHED_WHOLE: usize = 1 << 21;
const SAMPLE_PERIOD: usize = 17;
/// The largest value of E4M3.
const LARGEST: f32 = 448.0;
/// A unit converts a square of this side, and a cube has this many of them in a row.
const SIDE: usize = 8;

type Eight<F> = Vector<F, Const<8>>;
type Codes = Vector<u32, Const<2>>;

/// What is done to a value before it is rounded, so that the result never passes through memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Function {
    Identity,
    /// Of the value with its bias.
    Gelu,
    /// The value times GELU's slope at `y` with its bias.
    GeluGradient,
}

impl Function {
    /// The largest input is scaled to under twice this power of two. GELU's slope is under 1.13, and
    /// its value under twice the larger of the input and the bias.
    fn top_exponent(self, sampled: bool) -> u32 {
        if sampled || self == Self::Gelu { 6 } else { 7 }
    }
}

/// A layout that was not asked for is one unwritten row.
pub struct Quantised {
    pub plain: CubeTensor,
    /// Its rows are padded with zeros.
    pub transposed: CubeTensor,
    /// What the codes are multiplied by. It is not finite if a value is not.
    pub scale: CubeTensor,
}

/// The contiguous matrix `x` in the `layouts` that are true: as it is, and transposed.
pub fn quantise(x: &CubeTensor, layouts: [bool; 2]) -> Quantised {
    apply(Function::Identity, [x; 3], layouts).0
}

/// The same for GELU of `y` with its `bias`.
pub fn quantise_gelu(y: &CubeTensor, bias: &CubeTensor, layouts: [bool; 2]) -> Quantised {
    apply(Function::Gelu, [y, y, bias], layouts).0
}

/// The same for the gradient of `y`, from the gradient `d` of that GELU. With it comes the bias's.
pub fn quantise_gelu_gradient(
    [d, y, bias]: [&CubeTensor; 3],
    layouts: [bool; 2],
) -> (Quantised, CubeTensor) {
    let (codes, partial) = apply(Function::GeluGradient, [d, y, bias], layouts);
    (codes, totals(&partial, &[bias]).remove(0))
}

/// For a gradient it also gives each cube's sums of the columns.
fn apply(
    function: Function,
    [x, y, bias]: [&CubeTensor; 3],
    layouts: [bool; 2],
) -> (Quantised, CubeTensor) {
    let [rows, columns] = x.meta.shape().dims();
    let padded = rows.next_multiple_of(ROW_MULTIPLE);
    let codes = |wanted, shape| empty(x, if wanted { shape } else { [1, SIDE] }, DType::U8);
    let out = Quantised {
        plain: codes(layouts[0], [rows, columns]),
        transposed: codes(layouts[1], [columns, padded]),
        scale: empty(x, [1], DType::F32),
    };
    let sizes = empty(x, [SEARCHERS as usize], DType::U32);
    let overflow = empty(x, [1], DType::U32);
    let sampled = len(x) > SEARCHED_WHOLE;
    let across = columns.div_ceil(SIDE * SIDE);
    let down = padded.div_ceil(CUBE as usize);
    let tiles = (across * down) as u32;
    let partial = match function {
        Function::GeluGradient => empty(x, [1, down, columns], DType::F32),
        _ => sizes.clone(),
    };
    with_float!(F of x, {
        launch!(
            largest_sizes::<F>,
            &x.client,
            CubeCount::new_1d(SEARCHERS),
            SEARCHER_UNITS,
            buffer(x),
            buffer(bias),
            buffer(&sizes),
            buffer(&overflow),
            if function == Function::Gelu { columns } else { 0 },
            if sampled { SAMPLE_PERIOD } else { 1 }
        );
        for again in std::iter::once(false).chain(sampled.then_some(true)) {
            launch!(
                write_codes::<F>,
                &x.client,
                CubeCount::new_1d(if again { tiles.min(SEARCHERS) } else { tiles }),
                CUBE,
                buffer(x),
                buffer(y),
                buffer(bias),
                buffer(&sizes),
                buffer(&overflow),
                buffer(&out.plain),
                buffer(&out.transposed),
                buffer(&out.scale),
                buffer(&partial),
                tiles as usize,
                rows,
                columns / SIDE,
                u32::from(layouts[0]),
                if layouts[1] { padded / SIDE } else { 0 },
                function.top_exponent(sampled && !again),
                again,
                function
            );
        }
    });
    (out, partial)
}

/// Each cube's largest size, as its bits, among the first so many `biases` and one in `period`
/// stretches of `x`. It also clears `overflow`.
#[cube(launch_unchecked)]
fn largest_sizes<F: Float>(
    x: &[Eight<F>],
    bias: &[f32],
    sizes: &mut [u32],
    overflow: &mut [u32],
    biases: usize,
    period: usize,
) {
    let stride = comptime!((SEARCHERS * SEARCHER_UNITS) as usize);
    let mut largest = 0u32;
    for at in range_stepped(ABSOLUTE_POS, biases, stride) {
        largest = max(largest, size_bits(bias[at]));
    }
    let first = ABSOLUTE_POS / 32 * 32 * period + ABSOLUTE_POS % 32;
    for at in range_stepped(first, x.len(), period * stride) {
        let values = Eight::<f32>::cast_from(x[at]);
        #[unroll]
        for i in 0..SIDE {
            largest = max(largest, size_bits(values.extract(i)));
        }
    }
    if ABSOLUTE_POS == 0 {
        overflow[0] = 0u32;
    }
    let mut of_planes = Shared::<[u32]>::new_slice(32usize);
    largest = plane_max(largest);
    if UNIT_POS % 32 == 0 {
        of_planes[UNIT_POS as usize / 32] = largest;
    }
    sync_cube();
    largest = plane_max(of_planes[UNIT_POS as usize % 32]);
    if UNIT_POS == 0 {
        sizes[CUBE_POS_X as usize] = largest;
    }
}

/// The codes of the eight `values` that lie `step` apart from `first` on.
#[cube]
fn encode(values: &Array<f32>, #[comptime] first: usize, #[comptime] step: usize) -> Codes {
    let mut codes = Codes::empty();
    #[unroll]
    for half in 0..2usize {
        let at = comptime!(first + 4 * half * step);
        let word = pack_fp8(
            values[at],
            values[comptime!(at + step)],
            values[comptime!(at + 2 * step)],
            values[comptime!(at + 3 * step)],
        );
        codes.insert(half, word);
    }
    codes
}

/// `width` and `height` count squares. The height is 0 where the transposed layout is not wanted.
/// `overflow` gets the largest size that does not fit. Run `again`, it does nothing unless there is one,
/// and so has fewer cubes than `tiles`.
#[cube(launch_unchecked)]
fn write_codes<F: Float>(
    x: &[Eight<F>],
    y: &[Eight<F>],
    bias: &[Eight<f32>],
    sizes: &[u32],
    overflow: &mut [Atomic<u32>],
    plain: &mut [Codes],
    transposed: &mut [Codes],
    scale: &mut [f32],
    partial: &mut [Eight<f32>],
    tiles: usize,
    rows: usize,
    width: usize,
    writes_plain: u32,
    height: usize,
    top_exponent: u32,
    #[comptime] again: bool,
    #[comptime] function: Function,
) {
    let mut largest = 0u32;
    let mut turns = 1usize;
    if comptime!(!again) {
        #[unroll]
        for turn in 0..SEARCHERS / 32 {
            largest = max(largest, sizes[(32 * turn + UNIT_POS % 32) as usize]);
        }
        largest = plane_max(largest);
    } else {
        largest = overflow[0].load();
        if largest == 0 {
            terminate!();
        }
        turns = (tiles - CUBE_POS).div_ceil(CUBE_COUNT_X as usize);
    }
    // Both exponents are biased by 127. The cap keeps a product of two scales above 0.
    let power = min(254u32 + top_exponent - (largest >> 23), 187u32);
    if ABSOLUTE_POS == 0 {
        scale[0] = f32::reinterpret((254u32 - power) << 23) + f32::reinterpret(largest) * 0.0;
    }
    let across = width.div_ceil(SIDE);
    for turn in 0..turns {
        let tile = CUBE_POS + turn * CUBE_COUNT_X as usize;
        let column = tile % across * SIDE + UNIT_POS as usize % SIDE;
        let band = (tile / across * CUBE as usize + UNIT_POS as usize) / SIDE;
        let mut sum = Eight::<f32>::new(0.0f32);
        if column < width {
            let mut values = Array::<f32>::new(comptime!(SIDE * SIDE));
            let mut own = 0u32;
            #[unroll]
            for line in 0..SIDE {
                let row = band * SIDE + line;
                let present = select(row < rows, 1.0f32, 0.0f32);
                let factor = present * f32::reinterpret(power << 23);
                let at = min(row, rows - 1) * width + column;
                let mut loaded = Eight::<f32>::cast_from(x[at]);
                if comptime!(function == Function::Gelu) {
                    loaded += bias[column];
                    loaded *= gelu_sigmoid(loaded, true);
                }
                if comptime!(function == Function::GeluGradient) {
                    loaded *= gelu_slope(Eight::<f32>::cast_from(y[at]) + bias[column], true);
                    sum += loaded * Eight::<f32>::new(present);
                }
                #[unroll]
                for i in 0..SIDE {
                    values[comptime!(line * SIDE + i)] = loaded.extract(i) * factor;
                    own = max(own, size_bits(loaded.extract(i)));
                }
            }
            if own > size_bits(LARGEST * f32::reinterpret((254u32 - power) << 23)) {
                overflow[0].fetch_max(own);
            }
            #[unroll]
            for line in 0..SIDE {
                if writes_plain != 0 && band * SIDE + line < rows {
                    plain[(band * SIDE + line) * width + column] =
                        encode(&values, comptime!(line * SIDE), 1usize);
                }
            }
            if band < height {
                #[unroll]
                for line in 0..SIDE {
                    transposed[(column * SIDE + line) * height + band] =
                        encode(&values, line, SIDE);
                }
            }
        }
        if comptime!(function == Function::GeluGradient) {
            let total = strip_sum(sum, comptime!(SIDE as u32));
            if (UNIT_POS as usize) < SIDE && column < width {
                partial[tile / across * width + column] = total;
            }
            sync_cube();
        }
    }
}
