//! The norms, the gated residual and GELU on the CPU, each in one pass over its tokens.

use burn::backend::TensorMetadata;
use burn::tensor::TensorData;
use burn_flex::{Flex, FlexTensor};
use dsv_compute::cpu::{exp, sum_of, tensor, values, vectorised};
use rayon::prelude::*;

use crate::layer::{Forward, GELU_CUBIC, GELU_LINEAR, Layer, Layers, NORM_EPSILON};

/// Values that a thread takes at once, at least. Fewer are not worth waking one for.
const TASK: usize = 1 << 17;

impl Layers for Flex {
    fn forward(layer: Layer, inputs: Vec<FlexTensor>) -> Forward<FlexTensor> {
        let mut kept: Vec<_> = inputs.iter().map(FlexTensor::to_contiguous).collect();
        let inputs: Vec<_> = kept.iter().map(View::of).collect();
        let outputs = vec![match (layer, &inputs[..]) {
            (Layer::Residual, &[x, y, gate]) => gated_add(x, y, gate),
            (Layer::Gelu, &[x]) => gelu(x, None),
            _ => Norm::of(layer, &inputs).forward(),
        }];
        if let Layer::Residual = layer {
            kept.remove(0);
        }
        Forward { outputs, kept }
    }

    fn backward(
        layer: Layer,
        kept: Vec<FlexTensor>,
        d_outputs: Vec<FlexTensor>,
        _: &[bool],
    ) -> Vec<Option<FlexTensor>> {
        let d_output = d_outputs[0].to_contiguous();
        let kept: Vec<_> = kept.iter().map(View::of).collect();
        let all = match (layer, &kept[..]) {
            (Layer::Residual, &[y, gate]) => gate_gradients(d_output, y, gate),
            (Layer::Gelu, &[x]) => vec![gelu(x, Some(View::of(&d_output)))],
            _ => Norm::of(layer, &kept).backward(View::of(&d_output)),
        };
        all.into_iter().map(Some).collect()
    }
}

/// A contiguous tensor with its values, which take a while to look up.
#[derive(Clone, Copy)]
struct View<'a> {
    tensor: &'a FlexTensor,
    values: &'a [f32],
}

impl<'a> View<'a> {
    fn of(tensor: &'a FlexTensor) -> Self {
        let values = values(tensor);
        Self { tensor, values }
    }
}

fn shaped_as(like: View, values: Vec<f32>) -> FlexTensor {
    FlexTensor::from_data(TensorData::new(values, like.tensor.shape()))
}

/// A token of `[batch, tokens, width]`.
#[derive(Clone, Copy)]
struct Token {
    item: usize,
    index: usize,
    tokens: usize,
    width: usize,
}

impl Token {
    fn of(self, x: View<'_>) -> &[f32] {
        &x.values[(self.item * self.tokens + self.index) * self.width..][..self.width]
    }

    /// Its row of a parameter that has one for each batch item, or one for all.
    fn row(self, parameter: View<'_>) -> &[f32] {
        let all = parameter.values;
        &all[self.item * self.width % all.len()..][..self.width]
    }
}

/// Calls `work(token, out, sums)` for each token of `x`, and returns all the `out`s. Each of the `N`
/// `sums` is a row that is added up into the shape of `parameter`, in an order that threads do not change.
#[inline(always)]
fn by_token<const N: usize>(
    x: View,
    parameter: View,
    work: impl Fn(Token, &mut [f32], &mut [Vec<f32>; N]) + Sync,
) -> (Vec<f32>, [Vec<f32>; N]) {
    let [batch, tokens, width] = x.tensor.shape().dims();
    let (mut out, each) = (vec![0.0; batch * tokens * width], TASK.div_ceil(width));
    let items = out.chunks_mut(tokens * width).enumerate();
    let tasks: Vec<_> = items
        .flat_map(|(item, rows)| {
            let parts = rows.chunks_mut(each * width).enumerate();
            parts.map(move |(part, rows)| (item, part * each, rows))
        })
        .collect();
    let run = |(item, first, rows): (usize, usize, &mut [f32])| {
        let mut sums = [(); N].map(|()| vec![0.0; width]);
        vectorised(
            #[inline(always)]
            || {
                for (index, row) in (first..).zip(rows.chunks_mut(width)) {
                    work(
                        Token {
                            item,
                            index,
                            tokens,
                            width,
                        },
                        row,
                        &mut sums,
                    );
                }
            },
        );
        (item, sums)
    };
    let tasks = tasks.into_par_iter().with_min_len(each.div_ceil(tokens));
    let parts: Vec<_> = tasks.map(run).collect();
    let len = parameter.values.len();
    let mut totals = [(); N].map(|()| vec![0.0; len]);
    for (item, sums) in parts {
        for (total, sum) in totals.iter_mut().zip(sums) {
            let total = total[item * width % len..].iter_mut();
            total.zip(sum).for_each(|(total, sum)| *total += sum);
        }
    }
    (out, totals)
}

/// GELU of `x`, or with `d_output` the gradient of `x`.
fn gelu(x: View, d_output: Option<View>) -> FlexTensor {
    let (out, []) = by_token(
        x,
        x,
        #[inline(always)]
        |token, out, _| {
            let sigmoid =
                |x: f32| 1.0 / (1.0 + exp((-x * (GELU_LINEAR + GELU_CUBIC * x * x)).min(80.0)));
            let pairs = out.iter_mut().zip(token.of(x));
            let Some(d_output) = d_output else {
                return pairs.for_each(|(out, &x)| *out = x * sigmoid(x));
            };
            for ((out, &x), upstream) in pairs.zip(token.of(d_output)) {
                let sigmoid = sigmoid(x);
                let rate = GELU_LINEAR + 3.0 * GELU_CUBIC * x * x;
                *out = upstream * sigmoid * (1.0 + x * (1.0 - sigmoid) * rate);
            }
        },
    );
    shaped_as(x, out)
}

fn gated_add(x: View, y: View, gate: View) -> FlexTensor {
    let (out, []) = by_token(x, gate, |token, out, _| {
        let terms = token.of(x).iter().zip(token.of(y)).zip(token.row(gate));
        for (out, ((x, y), gate)) in out.iter_mut().zip(terms) {
            *out = x + y * gate;
        }
    });
    shaped_as(x, out)
}

fn gate_gradients(d_output: FlexTensor, y: View, gate: View) -> Vec<FlexTensor> {
    let upstream = View::of(&d_output);
    let (dy, [d_gate]) = by_token(y, gate, |token, dy, [d_gate]| {
        let terms = token
            .of(upstream)
            .iter()
            .zip(token.of(y))
            .zip(token.row(gate));
        for ((dy, d_gate), ((upstream, y), gate)) in dy.iter_mut().zip(d_gate).zip(terms) {
            *dy = upstream * gate;
            *d_gate += upstream * y;
        }
    });
    vec![d_output, shaped_as(y, dy), shaped_as(gate, d_gate)]
}

/// A layer norm if it has a shift, and otherwise an RMS norm whose result is rotated and split into heads.
struct Norm<'a> {
    x: View<'a>,
    scale: View<'a>,
    shift: Option<View<'a>>,
    heads: usize,
    /// The cosine and the sine of each pair's angle.
    table: Option<View<'a>>,
}

impl<'a> Norm<'a> {
    fn of(layer: Layer, inputs: &[View<'a>]) -> Self {
        let (heads, shift, table) = match layer {
            Layer::CentredNorm {
                residual: false,
                offset: 0.0,
            } => (1, Some(inputs[2]), None),
            Layer::HeadNorm { heads } => (heads, None, inputs.get(2).copied()),
            _ => unreachable!("{layer:?} with {} inputs is not fused here", inputs.len()),
        };
        Self {
            x: inputs[0],
            scale: inputs[1],
            shift,
            heads,
            table,
        }
    }

    /// The mean that is taken away, and the factor that gives what is left a mean square of 1.
    #[inline(always)]
    fn statistics(&self, x: &[f32]) -> (f32, f32) {
        let width = x.len() as f32;
        let mean = self.shift.map_or(0.0, |_| sum_of(x, x, |x, _| x) / width);
        let variance = sum_of(x, x, |x, _| (x - mean) * (x - mean)) / width;
        (mean, (variance + NORM_EPSILON).sqrt().recip())
    }

    /// Turns each pair of values by its angle, times `sign`.
    #[inline(always)]
    fn rotate(&self, token: Token, row: &mut [f32], sign: f32) {
        let Some(table) = self.table else { return };
        let head_dim = token.width / self.heads;
        let (angles, _) = table.values[token.index * head_dim..][..head_dim].as_chunks();
        for head in row.chunks_mut(head_dim) {
            for ([a, b], [cos, sin]) in head.as_chunks_mut().0.iter_mut().zip(angles) {
                (*a, *b) = (*a * cos - *b * sign * sin, *b * cos + *a * sign * sin);
            }
        }
    }

    fn forward(&self) -> FlexTensor {
        let (out, []) = by_token(
            self.x,
            self.scale,
            #[inline(always)]
            |token, out, _| {
                let x = token.of(self.x);
                let scale = token.row(self.scale);
                let (mean, factor) = self.statistics(x);
                for (out, (x, scale)) in out.iter_mut().zip(x.iter().zip(scale)) {
                    *out = (x - mean) * factor * scale;
                }
                if let Some(shift) = self.shift {
                    out.iter_mut()
                        .zip(token.row(shift))
                        .for_each(|(out, shift)| *out += shift);
                }
                self.rotate(token, out, 1.0);
            },
        );
        if self.shift.is_some() {
            return shaped_as(self.x, out);
        }
        let [batch, tokens, width] = self.x.tensor.shape().dims();
        let head_dim = width / self.heads;
        let mut by_head = Vec::with_capacity(out.len());
        for item in out.chunks(tokens * width) {
            for head in 0..self.heads {
                let rows = item.chunks(width);
                rows.for_each(|row| by_head.extend(&row[head * head_dim..][..head_dim]));
            }
        }
        tensor(by_head, [batch, self.heads, tokens, head_dim])
    }

    /// The gradients of `x`, of the scale, and of any shift.
    fn backward(&self, d_output: View) -> Vec<FlexTensor> {
        let (dx, [d_scale, d_shift]) = by_token(
            self.x,
            self.scale,
            #[inline(always)]
            |token, dx, [d_scale, d_shift]| {
                let x = token.of(self.x);
                let scale = token.row(self.scale);
                let head_dim = token.width / self.heads;
                for (head, part) in dx.chunks_mut(head_dim).enumerate() {
                    let row = (token.item * self.heads + head) * token.tokens + token.index;
                    part.copy_from_slice(&d_output.values[row * head_dim..][..head_dim]);
                }
                self.rotate(token, dx, -1.0);
                let (mean, factor) = self.statistics(x);
                let sums = d_scale.iter_mut().zip(d_shift);
                for ((dx, (d_scale, d_shift)), (x, scale)) in
                    dx.iter_mut().zip(sums).zip(x.iter().zip(scale))
                {
                    *d_scale += *dx * (x - mean) * factor;
                    *d_shift += *dx;
                    *dx *= scale;
                }
                // What lies along the normalised token, or along the mean, changes nothing.
                let width = token.width as f32;
                let along = sum_of(dx, x, |dx, x| dx * (x - mean)) * factor * factor / width;
                let offset = self
                    .shift
                    .map_or(0.0, |_| sum_of(dx, dx, |dx, _| dx) / width);
                for (dx, x) in dx.iter_mut().zip(x) {
                    *dx = (*dx - offset - along * (x - mean)) * factor;
                }
            },
        );
        let mut all = vec![shaped_as(self.x, dx), shaped_as(self.scale, d_scale)];
        all.extend(self.shift.map(|shift| shaped_as(shift, d_shift)));
        all
    }
}
