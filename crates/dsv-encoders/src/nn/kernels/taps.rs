//! Convolution on a GPU, as a matrix product between two kernels.
//!
//! The matrix's rows are a window's frames, columns and channels, and its columns are the window's
//! rows and the outputs. So what is gathered is a third of what whole windows would hold, and an
//! output is a sum of three products. A *line* is a row of pixels, counted through all frames.

use burn::tensor::{DType, Device, Tensor, TensorData, bf16};
use cubecl::prelude::*;
use dsv_compute::from_primitive;
use dsv_compute::launch::{CUBE, buffer, cubes_for, empty, launch, len, with_float};
use dsv_layers::project;

use super::{contiguous, index, lanes};
use crate::nn::pixels::{flat, unflat};
use crate::nn::upload;
use crate::nn::window::Window;

/// Tensor cores take rows of a multiple of this many values.
const ALIGNMENT: usize = 8;

pub(crate) struct Taps {
    /// In the type that the convolution computes in.
    matrix: Tensor<2>,
    /// For each of the matrix's columns: zero. The sum adds the layer's own.
    zeros: Tensor<1>,
    bias: Tensor<1>,
}

#[derive(CubeType, CubeLaunch)]
struct Layout {
    /// The input's height and width, and the output's.
    height: u32,
    width: u32,
    down: u32,
    across: u32,
    span: u32,
    frame_stride: u32,
    side: u32,
    stride: u32,
    padding: u32,
    /// 1 if the input is upsampled.
    shift: u32,
    /// The first line that is gathered.
    first: u32,
}

impl Taps {
    /// `weight` is `[outputs, inputs, span, side, side]`.
    pub fn new(
        weight: &[f32],
        bias: Vec<f32>,
        Window { span, side, .. }: Window,
        (device, dtype): (&Device, DType),
    ) -> Self {
        let (outputs, cells) = (bias.len(), span * side * side);
        let inputs = weight.len() / (outputs * cells);
        let [rows, columns] = [
            span * side * inputs,
            (side * outputs).next_multiple_of(ALIGNMENT),
        ];
        let places = Vec::from_iter((0..cells).map(|cell| {
            let [frame, row, column] = [cell / (side * side), cell / side % side, cell % side];
            (frame * side + column) * inputs * columns + row * outputs
        }));
        let mut values = vec![0.0; rows * columns];
        for input in 0..inputs {
            for output in 0..outputs {
                let window = &weight[(output * inputs + input) * cells..];
                for (place, &value) in places.iter().zip(window) {
                    values[place + input * columns + output] = value;
                }
            }
        }
        let data = match dtype {
            DType::BF16 => TensorData::new(
                values.into_iter().map(bf16::from_f32).collect(),
                [rows * columns],
            ),
            _ => TensorData::new(values, [rows * columns]),
        };
        Self {
            matrix: Tensor::<1>::from_data(data, (device, dtype)).reshape([rows, columns]),
            zeros: upload(vec![0.0; columns], [columns], device),
            bias: upload(bias, [outputs], device),
        }
    }

    /// Works through as many lines at a time as gather about `budget` values.
    pub fn convolve(&self, x: Tensor<4>, window: Window, budget: usize) -> Tensor<4> {
        let Window {
            span,
            frame_stride,
            side,
            stride,
            padding: (before, after),
            upsampled,
        } = window;
        let shift = usize::from(upsampled);
        let [frames, inputs, height, width] = x.dims();
        let frames = (frames - span) / frame_stride + 1;
        let [down, across] =
            [height, width].map(|size| ((size << shift) + before + after - side) / stride + 1);
        let ([depth, columns], [outputs]) = (self.matrix.dims(), self.bias.dims());
        let dtype = self.matrix.dtype();
        let (x, bias) = (
            contiguous(flat(x).cast(dtype)),
            contiguous(self.bias.clone()),
        );
        let out = empty(&x, [frames * down * across * outputs], dtype);
        let [read, written] = [inputs, outputs].map(|channels| lanes(dtype, channels));
        index((len(&x) / read).max(len(&out) / written));

        let source = |line: usize, tap: usize| {
            let row = (line % down * stride + tap).saturating_sub(before) >> shift;
            line / down * height + row.min(height - 1)
        };
        let at_once = (budget / (across * depth.max(columns) * stride)).max(1);
        let at_once = (frames * down).div_ceil((frames * down).div_ceil(at_once));
        for top in (0..frames * down).step_by(at_once) {
            let lines = at_once.min(frames * down - top);
            let first = source(top, 0);
            let cells = (source(top + lines - 1, side - 1) + 1 - first) * across;
            let layout = || {
                LayoutLaunch::new(
                    index(height),
                    index(width),
                    index(down),
                    index(across),
                    index(span),
                    index(frame_stride),
                    index(side),
                    index(stride),
                    index(before),
                    index(shift),
                    index(first),
                )
            };
            let gathered = empty(&x, [cells * depth], dtype);
            let units = cells * inputs / read;
            with_float!(F of x, launch!(
                gather::<F>,
                &x.client,
                cubes_for(&x.client, units, CUBE),
                CUBE,
                read,
                buffer(&x),
                buffer(&gathered),
                index(units),
                index(inputs / read),
                layout()
            ));
            let gathered = from_primitive(gathered).reshape([1, cells, depth]);
            let [products] = project(gathered, [(self.matrix.clone(), self.zeros.clone())]);
            let products = contiguous(products.finish());
            let units = lines * across * outputs / written;
            with_float!(F of x, launch!(
                sum_rows::<F>,
                &x.client,
                cubes_for(&x.client, units, CUBE),
                CUBE,
                written,
                buffer(&products),
                buffer(&bias),
                buffer(&out),
                index(units),
                index(outputs / written),
                index(columns / written),
                index(top),
                layout()
            ));
        }
        unflat(from_primitive(out), [frames, outputs, down, across])
    }
}

#[cube]
impl Layout {
    /// Whether a place in a padded row or column lies in the picture, which has `size` pixels there.
    fn covers(&self, place: u32, size: u32) -> bool {
        place >= self.padding && place < (size << self.shift) + self.padding
    }

    /// The pixel at such a place.
    fn pixel(&self, place: u32) -> u32 {
        (place - self.padding) >> self.shift
    }
}

/// `out` is `[lines, across, span, side, vectors]`. A unit writes one vector of each tap.
#[cube(launch_unchecked)]
fn gather<F: Float, N: Size>(
    x: &[Vector<F, N>],
    out: &mut [Vector<F, N>],
    units: u32,
    vectors: u32,
    layout: &Layout,
) {
    let at = ABSOLUTE_POS as u32;
    if at < units {
        let own = at % vectors;
        let cell = at / vectors;
        let line = layout.first + cell / layout.across;
        let left = cell % layout.across * layout.stride;
        let frame = line / layout.height * layout.frame_stride;
        let row = line % layout.height;
        for later in 0..layout.span {
            let start = ((frame + later) * layout.height + row) * layout.width;
            for tap in 0..layout.side {
                let mut value = Vector::<F, N>::cast_from(Vector::<f32, N>::new(0.0f32));
                if layout.covers(left + tap, layout.width) {
                    value = x[((start + layout.pixel(left + tap)) * vectors + own) as usize];
                }
                let place = (cell * layout.span + later) * layout.side + tap;
                out[(place * vectors + own) as usize] = value;
            }
        }
    }
}

/// `products` is `[lines, across, pitch]`, with `vectors` for each row of the window. It gives the
/// lines of `out` from `top` on.
#[cube(launch_unchecked)]
#[allow(clippy::too_many_arguments)]
fn sum_rows<F: Float, N: Size>(
    products: &[Vector<F, N>],
    bias: &[Vector<f32, N>],
    out: &mut [Vector<F, N>],
    units: u32,
    vectors: u32,
    pitch: u32,
    top: u32,
    layout: &Layout,
) {
    let at = ABSOLUTE_POS as u32;
    if at < units {
        let own = at % vectors;
        let cell = at / vectors;
        let line = top + cell / layout.across;
        let column = cell % layout.across;
        let start = line / layout.down * layout.height;
        let row = line % layout.down * layout.stride;
        let mut sum = bias[own as usize];
        for tap in 0..layout.side {
            if layout.covers(row + tap, layout.height) {
                let source = start + layout.pixel(row + tap) - layout.first;
                let place = (source * layout.across + column) * pitch + tap * vectors + own;
                sum += Vector::<f32, N>::cast_from(products[place as usize]);
            }
        }
        out[(top * layout.across * vectors + at) as usize] = Vector::cast_from(sum);
    }
}
