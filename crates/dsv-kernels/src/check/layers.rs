//! The fused layers against their plain form on the CPU: the result and every gradient.

use std::fmt;
use std::ops::Range;

use burn::tensor::{DType, Device, Tensor};
use dsv_random::Key;

use super::{Verdict, download, largest_error, normals, rounded, upload};
use crate::layers::{self, AdamWState, AdamWStep, MuonStep, Rotation};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Linear,
    /// With a scale and a shift for each batch item, or one for all.
    LayerNorm {
        shared: bool,
    },
    HeadNorm {
        rotated: bool,
    },
    Heads,
    GatedAdd {
        shared: bool,
    },
    Gelu,
    /// Products and kernels by turns, which go wrong if their two streams do not keep order.
    FeedForward,
    Optimizer,
    /// On matrices with these multiples of the head dimension as their sides.
    Muon {
        sides: [usize; 2],
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub kind: Kind,
    /// `[batch, tokens, heads, head_dim]`
    pub shape: [usize; 4],
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "layer {:?} on {:?}", self.kind, self.shape)
    }
}

/// Every kind at some of three shapes: one that fits no cube evenly, a wide one, and Wan 1.3B's.
pub fn cases(shapes: Range<usize>) -> impl Iterator<Item = Case> {
    let kinds = [
        Kind::Linear,
        Kind::LayerNorm { shared: false },
        Kind::LayerNorm { shared: true },
        Kind::HeadNorm { rotated: true },
        Kind::HeadNorm { rotated: false },
        Kind::Heads,
        Kind::GatedAdd { shared: false },
        Kind::GatedAdd { shared: true },
        Kind::Gelu,
        Kind::FeedForward,
        Kind::Optimizer,
        Kind::Muon { sides: [2, 8] },
        Kind::Muon { sides: [3, 2] },
        Kind::Muon { sides: [8, 2] },
    ];
    let all = [[3, 203, 3, 12], [1, 5, 23, 96], [2, 4099, 12, 128]];
    let shapes = shapes.map(move |at| all[at]);
    shapes.flat_map(move |shape| kinds.map(|kind| Case { kind, shape }))
}

/// Makes the same inputs on any device. Those of one run are all leaves.
struct Inputs<'a> {
    device: &'a Device,
    /// What the values are rounded to, and what activations are stored as.
    dtypes: [DType; 2],
    leaves: Vec<Tensor<4>>,
}

impl Inputs<'_> {
    fn random(&self, shape: [usize; 4], scale: f32, dtype: DType) -> Tensor<4> {
        let key = Key::new(self.leaves.len() as u64, "layer check");
        let values = normals(key, shape.iter().product(), scale);
        let values = rounded(
            values.iter().map(|x| x + scale / 4.0).collect(),
            self.dtypes[0],
        );
        upload(&values, shape, self.device, dtype)
    }

    fn leaf<const D: usize>(&mut self, shape: [usize; D], scale: f32, dtype: DType) -> Tensor<D> {
        let flat = self.random([1, 1, 1, shape.iter().product()], scale, dtype);
        let leaf = flat.autodiff().require_grad();
        self.leaves.push(leaf.clone());
        leaf.reshape(shape)
    }

    fn activation(&mut self, shape: [usize; 3]) -> Tensor<3> {
        self.leaf(shape, 3.0, self.dtypes[1])
    }

    fn parameter<const D: usize>(&mut self, shape: [usize; D]) -> Tensor<D> {
        self.leaf(shape, 1.0, DType::F32)
    }

    fn linear(&mut self, x: Tensor<3>, outputs: usize) -> Tensor<3> {
        let inputs = x.dims()[2];
        let weight = self.leaf(
            [inputs, outputs],
            (inputs as f32).sqrt().recip(),
            DType::F32,
        );
        layers::linear(x, weight, self.parameter([outputs]))
    }
}

impl Case {
    /// The result, then each input's gradient.
    fn layer(&self, mut inputs: Inputs) -> Vec<Tensor<4>> {
        let [batch, tokens, heads, head_dim] = self.shape;
        let shape @ [_, _, width] = [batch, tokens, heads * head_dim];
        let row = |shared| [if shared { 1 } else { batch }, 1, width];
        let x = inputs.activation(shape);
        let output: Tensor<4> = match self.kind {
            Kind::Linear => inputs.linear(x, 44).unsqueeze(),
            Kind::LayerNorm { shared } => {
                let [scale, shift] = [(); 2].map(|()| inputs.parameter(row(shared)));
                layers::layer_norm(x, scale, shift).unsqueeze()
            }
            Kind::HeadNorm { rotated } => {
                let angle = |token, pair| token as f64 / (1 + pair) as f64;
                let rotation = Rotation::new([tokens, head_dim], angle, inputs.device);
                let weight = inputs.parameter([width]);
                layers::head_norm(x, weight, heads, rotated.then_some(&rotation))
            }
            Kind::Heads => layers::split_heads(x, heads),
            Kind::GatedAdd { shared } => {
                let y = inputs.activation(shape);
                layers::gated_add(x, y, inputs.parameter(row(shared))).unsqueeze()
            }
            Kind::Gelu => layers::gelu(x * 8.0).unsqueeze(),
            _ => {
                let hidden = layers::gelu(inputs.linear(x, 256));
                inputs.linear(hidden, width).unsqueeze()
            }
        };
        let d_output = inputs.random(output.dims(), 1.0, inputs.dtypes[1]);
        let found = layers::backward_from(output.clone(), d_output);
        let gradients = inputs.leaves.iter().filter_map(|leaf| leaf.grad(&found));
        std::iter::once(output.inner()).chain(gradients).collect()
    }

    /// The state after a step without a moving average and one with, then its squared norm.
    fn optimizer(&self, mut inputs: Inputs) -> Vec<Tensor<4>> {
        let len = self.shape[1] * self.shape[2] * self.shape[3] + 1;
        let [gradient, value, mean, root, average] =
            [(); 5].map(|()| inputs.parameter([len]).inner());
        let mut step = AdamWStep::new(3, 0.1);
        (step.weight_decay, step.gradient_scale, step.average_decay) = (0.3, 0.7, 0.6);
        let state = AdamWState {
            value,
            mean,
            square: root.clone() * root + 0.1,
            average: None,
        };
        let mut state = step.apply(state, gradient.clone());
        state.average = Some(average);
        let state = step.apply(state, gradient);
        let mut all = vec![state.value, state.mean, state.square];
        all.extend(state.average);
        all.push(layers::squared_norm(&all));
        all.into_iter().map(Tensor::unsqueeze).collect()
    }

    /// Two matrices after a step: their momenta, values and averages.
    fn muon(&self, mut inputs: Inputs, sides: [usize; 2]) -> Vec<Tensor<4>> {
        let shape = sides.map(|side| side * self.shape[3]);
        let mut step = MuonStep::new(0.1);
        (step.weight_decay, step.gradient_scale, step.average_decay) = (0.3, 0.7, 0.6);
        let dtype = inputs.dtypes[1];
        let mut random = || inputs.parameter([shape[0] * shape[1]]).inner();
        let accumulated = [(); 2].map(|()| step.accumulate(random(), random(), dtype));
        let (mut all, directions): (Vec<_>, _) = accumulated
            .into_iter()
            .map(|[sum, direction]| (sum, direction))
            .unzip();
        for update in layers::orthogonalise(directions, shape) {
            let [value, average] = [(); 2].map(|()| random() * 0.01);
            let (value, average) = step.descend(value, Some(average), update, shape);
            all.extend(average.into_iter().chain([value]));
        }
        all.into_iter().map(Tensor::unsqueeze).collect()
    }

    fn run(&self, device: &Device, dtypes: [DType; 2]) -> Result<Vec<Vec<f64>>, String> {
        let inputs = Inputs {
            device,
            dtypes,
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
    pub fn check(&self, device: &Device, dtype: DType) -> Verdict {
        let bound = match (dtype, self.kind) {
            // Each rounding to bf16 may cost 1 in 256. Without cuBLASLt the bias adds one.
            (DType::BF16, Kind::FeedForward) => 1.6e-2,
            (DType::BF16, Kind::Linear) => 8e-3,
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
