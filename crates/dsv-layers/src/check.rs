//! A numerical self-check of the fused layers on one device, against their plain form on the CPU:
//! the result and every gradient. A second run must give the same bits.

mod inputs;

use std::fmt;

use burn::tensor::{DType, Device, Tensor};
pub use dsv_compute::check::{Depth, Verdict};
use dsv_compute::check::{download, largest_error, normals, upload};
use dsv_random::Key;
use inputs::{Inputs, magnified};

use crate::adamw::{AdamWState, AdamWStep, squared_norm};
use crate::muon::{MuonStep, orthogonalise};
use crate::ops::{self, Projected};
use crate::rotation::Rotation;

/// More tensors than one launch of an optimiser takes.
const LISTED: usize = 17;

/// Runs the cases with activations of `dtype`, and reports each by name as it ends.
pub fn run(device: &Device, dtype: DType, depth: Depth, mut report: impl FnMut(String, Verdict)) {
    // One shape that fits no cube evenly, a wide one, and Wan 1.3B's.
    let shapes: &[_] = match depth {
        Depth::Quick => &[[3, 203, 3, 12]],
        Depth::Large => &[[2, 4099, 12, 128]],
        _ => &[[3, 203, 3, 12], [1, 5, 23, 96]],
    };
    for case in shapes.iter().flat_map(|&shape| cases(shape)) {
        report(case.to_string(), case.check(device, dtype));
    }
    // From some size on, FP8 takes its scale from a sample, and products get another algorithm.
    let long: &[_] = match (dtype, depth) {
        (DType::BF16, Depth::Large) => &[(Kind::LongLinear, [1, 28_003, 6, 128])],
        (DType::BF16, Depth::Full) => &[
            (Kind::Fp8Outlier, [1, 4_403, 8, 128]),
            (Kind::Fp8FeedForwardOutliers, [1, 10_203, 2, 32]),
        ],
        _ => &[],
    };
    for &(kind, shape) in long {
        let case = Case { kind, shape };
        report(case.to_string(), case.check(device, dtype));
    }
    if dtype == DType::BF16 && depth == Depth::Full {
        report(
            "Muon on gradients of low rank".into(),
            stays_bounded(device),
        );
    }
}

/// Muon's update has no singular value, and so no value, much above 1. Rounding endangers that where
/// a few rows hold most of a gradient, about once in a thousand matrices.
fn stays_bounded(device: &Device) -> Verdict {
    let [count, rows, rank, columns] = [4096, 64, 3, 256];
    let random = |purpose, shape: [usize; 4]| {
        let values = normals(Key::new(0, purpose), shape.iter().product(), 1.0);
        upload(&values, shape, device, DType::F32)
    };
    let spiky = random("rows", [1, count, rows, rank]).powi_scalar(7);
    let matrices = spiky.matmul(random("columns", [1, count, rank, columns]));
    let updates = orthogonalise(matrices.reshape([-1]).cast(DType::BF16), [rows, columns]);
    let largest = download(updates.cast(DType::F32).abs().max().unsqueeze::<4>())?[0];
    let detail = format!("the largest value is {largest:.2}, of at most 1.3");
    if largest <= 1.3 {
        Ok(detail)
    } else {
        Err(detail)
    }
}

/// `shared` parameters have one row for all batch items.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Linear,
    /// Square, once in bf16 and once in FP8, on values that FP8 holds exactly.
    LongLinear,
    /// Two layers, on values that FP8 holds exactly.
    Fp8,
    /// The same with one token far above the others, which a sample of the values misses.
    Fp8Outlier,
    Adapted,
    LayerNorm {
        shared: bool,
    },
    HeadNorm {
        rotated: bool,
    },
    Heads,
    Residual {
        gates: usize,
    },
    Gelu,
    /// Three products of one input, of which the loss needs two.
    Projections,
    /// A whole branch with its modulation. Products and kernels take turns in it, and go wrong
    /// unless they keep their order.
    FeedForward,
    Fp8FeedForward,
    /// The same with tokens far above the others, and other such tokens in the gradient. The first
    /// product is exact, since its error at those tokens would switch GELU's slope.
    Fp8FeedForwardOutliers,
    Optimizer,
    /// On matrices with these multiples of the head dimension as their sides.
    Muon {
        sides: [usize; 2],
    },
}

#[derive(Clone, Copy, Debug)]
struct Case {
    kind: Kind,
    /// `[batch, tokens, heads, head_dim]`
    shape: [usize; 4],
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "layer {:?} on {:?}", self.kind, self.shape)
    }
}

fn cases(shape: [usize; 4]) -> impl Iterator<Item = Case> {
    let kinds = [
        Kind::Linear,
        Kind::Fp8,
        Kind::Fp8Outlier,
        Kind::Adapted,
        Kind::LayerNorm { shared: false },
        Kind::LayerNorm { shared: true },
        Kind::HeadNorm { rotated: true },
        Kind::HeadNorm { rotated: false },
        Kind::Heads,
        Kind::Residual { gates: 0 },
        Kind::Residual { gates: 1 },
        Kind::Residual { gates: shape[0] },
        Kind::Gelu,
        Kind::Projections,
        Kind::FeedForward,
        Kind::Fp8FeedForward,
        Kind::Optimizer,
        Kind::Muon { sides: [2, 8] },
        Kind::Muon { sides: [3, 2] },
        Kind::Muon { sides: [8, 2] },
    ];
    kinds.into_iter().map(move |kind| Case { kind, shape })
}

impl Case {
    /// The result, then each input's gradient.
    fn layer(&self, mut inputs: Inputs) -> Vec<Tensor<4>> {
        let [batch, tokens, heads, head_dim] = self.shape;
        let shape @ [_, _, width] = [batch, tokens, heads * head_dim];
        let x = inputs.activation(shape);
        let output: Tensor<4> = match self.kind {
            Kind::Linear => {
                let [y] = inputs.project(x, 44);
                y.finish().unsqueeze()
            }
            Kind::LongLinear => {
                let layers = [(); 2].map(|()| inputs.layer([width; 2]));
                let [first, second] = layers.map(|layer| [layer]);
                let both = [ops::project(x.clone(), first), ops::project_fp8(x, second)];
                Tensor::cat(both.map(|[y]| y.finish()).into(), 2).unsqueeze()
            }
            Kind::Adapted => {
                let size = (width as f32).sqrt().recip();
                let weight = inputs.random([1, 1, width, 48], size, inputs.dtypes[1]);
                let layer = (
                    weight.reshape([width, 48]).autodiff(),
                    inputs.parameter([48]),
                );
                let factors = [
                    inputs.leaf([width, 8], size, DType::F32),
                    inputs.parameter([8, 48]),
                ];
                ops::project_adapted(x, layer, factors, 0.25)
                    .finish()
                    .unsqueeze()
            }
            Kind::Fp8 => {
                let both = inputs.project::<2>(x, 80).map(Projected::finish);
                Tensor::cat(both.into(), 2).unsqueeze()
            }
            Kind::Fp8Outlier => {
                let [y] = inputs.project(magnified(x, 1..2), 80);
                y.finish().unsqueeze()
            }
            Kind::Fp8FeedForward => {
                // Inputs this small keep the hidden values where GELU bends.
                let layers = [[width, 208], [208, 80]].map(|shape| inputs.layer(shape));
                let x = x * (width as f32).sqrt().recip() * 4.0;
                ops::feed_forward_fp8(x, layers).finish().unsqueeze()
            }
            Kind::Fp8FeedForwardOutliers => {
                let layers = [[width, 208], [208, 80]].map(|shape| inputs.layer(shape));
                let x = magnified(x * 0.5, 2..12);
                magnified(ops::feed_forward_fp8(x, layers).finish(), 12..20).unsqueeze()
            }
            Kind::LayerNorm { shared } => {
                let row = [if shared { 1 } else { batch }, 1, width];
                ops::layer_norm(x, inputs.parameter(row), inputs.parameter(row)).unsqueeze()
            }
            Kind::HeadNorm { rotated } => {
                let angle = |token, pair| token as f64 / (1 + pair) as f64;
                let rotation = Rotation::new([tokens, head_dim], angle, inputs.device);
                let y = inputs.biased(x);
                let weight = inputs.parameter([width]);
                ops::head_norm(y, weight, heads, rotated.then_some(&rotation))
            }
            Kind::Heads => {
                ops::merge_heads(ops::split_heads(inputs.biased(x), heads).flip([1])).unsqueeze()
            }
            Kind::Residual { gates } => {
                let y = inputs.activation(shape);
                let gate = (gates > 0).then(|| inputs.parameter([gates, 1, width]));
                ops::residual(x, inputs.biased(y), gate).unsqueeze()
            }
            Kind::Gelu => ops::gelu(inputs.biased(x * 8.0)).unsqueeze(),
            Kind::Projections => {
                let [first, _, third] = inputs.project(x, 44);
                let output = ops::residual(first.finish(), third, None);
                // The plain form has no gradient at all for the second layer.
                inputs.leaves.drain(3..5);
                output.unsqueeze()
            }
            _ => {
                let [shift, scale, gate] = ops::unbind(inputs.parameter([batch, 3, width]));
                let [x, normed] = ops::modulated_norm(x, scale, shift);
                let [hidden] = inputs.project(normed, 256);
                let [y] = inputs.project(ops::gelu(hidden), width);
                ops::residual(x, y, Some(gate)).unsqueeze()
            }
        };
        let d_output = inputs.random(output.dims(), 1.0, inputs.dtypes[1]);
        let found = ops::with_gradient(output.clone(), d_output).backward();
        let gradients = inputs.leaves.iter().filter_map(|leaf| leaf.grad(&found));
        std::iter::once(output.inner()).chain(gradients).collect()
    }

    /// The state after a step without moving averages and one with, then its squared norm.
    fn optimizer(&self, mut inputs: Inputs) -> Vec<Tensor<4>> {
        // Only a batch of one gives lengths that are all multiples of 4.
        let len = |at| (at + 1) * self.shape[1] * if self.shape[0] == 1 { 4 } else { 1 };
        let mut random =
            || Vec::from_iter((0..LISTED).map(|at| inputs.parameter([len(at)]).inner()));
        let mut step = AdamWStep::new(3, 0.1);
        (step.weight_decay, step.gradient_scale, step.average_decay) = (0.3, 0.7, 0.6);
        let state = AdamWState {
            values: random(),
            means: random(),
            squares: random().into_iter().map(|it| it.square() + 0.1).collect(),
            averages: Vec::new(),
        };
        let mut state = step.apply(state, random());
        state.averages = random();
        for clip in [0.4, -1.0] {
            step.clip = Some(Tensor::from_floats([clip], &state.values[0].device()));
            state = step.apply(state, random());
        }
        let all = [state.values, state.means, state.squares, state.averages];
        let norm = squared_norm(&all.concat());
        let all = all.into_iter().map(|list| Tensor::cat(list, 0));
        all.chain([norm]).map(Tensor::unsqueeze).collect()
    }

    /// Matrices after a step: their momenta, values and averages.
    fn muon(&self, mut inputs: Inputs, sides: [usize; 2]) -> Vec<Tensor<4>> {
        let shape = sides.map(|side| side * self.shape[3]);
        let mut step = MuonStep::new(0.1);
        (step.weight_decay, step.gradient_scale, step.average_decay) = (0.3, 0.7, 0.6);
        let dtype = inputs.dtypes[1];
        let count = if sides[0] == 3 { LISTED } else { 2 };
        let mut random = |scale: f32| {
            Vec::from_iter(
                (0..count).map(|_| inputs.parameter([shape[0] * shape[1]]).inner() * scale),
            )
        };
        let [mut momenta, mut values, mut averages] = [1.0, 0.01, 0.01].map(&mut random);
        for clip in [0.4, -1.0] {
            step.clip = Some(Tensor::from_floats([clip], &values[0].device()));
            let directions;
            (momenta, directions) = step.accumulate(momenta, random(1.0), dtype);
            [values, averages] =
                step.descend([values, averages], orthogonalise(directions, shape), shape);
        }
        let all = [momenta, values, averages].map(|list| Tensor::cat(list, 0).unsqueeze());
        all.into()
    }

    fn run(&self, device: &Device, dtypes: [DType; 2]) -> Result<Vec<Vec<f64>>, String> {
        let inputs = Inputs {
            device,
            dtypes,
            coarse: matches!(
                self.kind,
                Kind::Fp8 | Kind::Fp8Outlier | Kind::Fp8FeedForwardOutliers | Kind::LongLinear
            ),
            leaves: Vec::new(),
        };
        let results = match self.kind {
            Kind::Optimizer => self.optimizer(inputs),
            Kind::Muon { sides } => self.muon(inputs, sides),
            _ => self.layer(inputs),
        };
        results.into_iter().map(download).collect()
    }

    /// Each tensor's largest error is measured against its largest value.
    fn check(&self, device: &Device, dtype: DType) -> Verdict {
        let bound = match (dtype, self.kind) {
            // Each rounding to bf16 may cost 1 in 256.
            (DType::BF16, Kind::FeedForward | Kind::Projections | Kind::Adapted) => 1.6e-2,
            (DType::BF16, Kind::Linear | Kind::Fp8 | Kind::Fp8Outlier | Kind::LongLinear) => 8e-3,
            // Each to FP8 may cost 1 in 16.
            (DType::BF16, Kind::Fp8FeedForward | Kind::Fp8FeedForwardOutliers) => 8e-2,
            // Five iterations magnify the roundings of the first ones.
            (DType::BF16, Kind::Muon { .. }) => 6e-2,
            (DType::BF16, _) => 4e-3,
            _ => 5e-5,
        };
        let found = self.run(device, [dtype; 2])?;
        // No layer is fused for activations in f64.
        let expected = self.run(&Device::flex(), [dtype, DType::F64])?;
        if found.len() != expected.len() {
            return Err("a gradient is missing".into());
        }
        let relative = |(found, expected): (&Vec<f64>, &Vec<f64>)| {
            largest_error(found, expected) / largest_error(expected, &vec![0.0; expected.len()])
        };
        let errors: Vec<_> = found.iter().zip(&expected).map(relative).collect();
        let words: Vec<_> = errors.iter().map(|error| format!("{error:.1e}")).collect();
        let detail = format!("errors {} of at most {bound:.1e}", words.join(", "));
        if !errors.iter().all(|&error| error <= bound) {
            return Err(detail);
        }
        if self.run(device, [dtype; 2])? != found {
            return Err("a second run gave other bits".into());
        }
        Ok(detail)
    }
}

#[cfg(test)]
mod tests;
