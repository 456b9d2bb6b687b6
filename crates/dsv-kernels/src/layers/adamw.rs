//! AdamW with clipping and a moving average, and the norm that clipping needs.

use burn::tensor::{DType, Tensor};

use super::on_gpu;
use crate::buffers::{from_primitive, primitive};
use crate::gpu::layers::adamw;
use crate::problem::INDEX_LIMIT;

/// The numbers of one optimiser step.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct AdamWStep {
    /// Counts from 1.
    pub number: u64,
    /// The learning rate.
    pub rate: f32,
    /// How much the mean and the mean square keep of themselves. At first 0.9 and 0.95.
    pub betas: [f32; 2],
    /// Added to the root of the mean square. At first 1e-8.
    pub epsilon: f32,
    /// A value shrinks by this times the rate. At first 0.
    pub weight_decay: f32,
    /// Multiplies the gradient, to clip it. At first 1.
    pub gradient_scale: f32,
    /// How much the moving average keeps of itself. At first 0.
    pub average_decay: f32,
}

/// One flat f32 parameter, and what the optimiser holds for it.
#[derive(Clone, Debug)]
pub struct AdamWState {
    /// The parameter.
    pub value: Tensor<1>,
    /// Its gradient's running mean.
    pub mean: Tensor<1>,
    /// Its gradient's running mean square.
    pub square: Tensor<1>,
    /// The value's moving average, if one is kept.
    pub average: Option<Tensor<1>>,
}

pub(super) fn fused(tensor: &Tensor<1>) -> bool {
    tensor.dtype() == DType::F32
        && (1..=INDEX_LIMIT / 2).contains(&(tensor.dims()[0] as u64))
        && on_gpu(tensor)
}

impl AdamWStep {
    /// Step `number`, from 1, at this learning rate.
    pub fn new(number: u64, rate: f32) -> Self {
        Self {
            number,
            rate,
            betas: [0.9, 0.95],
            epsilon: 1e-8,
            weight_decay: 0.0,
            gradient_scale: 1.0,
            average_decay: 0.0,
        }
    }

    /// The state after this step.
    #[must_use]
    pub fn apply(self, state: AdamWState, gradient: Tensor<1>) -> AdamWState {
        let mut tensors = vec![&gradient, &state.value, &state.mean, &state.square];
        tensors.extend(&state.average);
        for tensor in &tensors {
            assert_eq!(tensor.dims(), gradient.dims(), "a state's length");
        }
        if !tensors.iter().copied().all(fused) {
            return self.plain(state, gradient);
        }
        let tensors = [state.value, state.mean, state.square]
            .into_iter()
            .chain(state.average);
        let found = adamw::step(primitive(gradient), tensors.map(primitive).collect(), self);
        let mut found = found.into_iter().map(from_primitive);
        let [value, mean, square] = [(); 3].map(|()| found.next().expect("one for each given"));
        AdamWState {
            value,
            mean,
            square,
            average: found.next(),
        }
    }

    /// What the mean and the mean square are divided by, since they start at zero.
    pub(crate) fn biases(self) -> [f32; 2] {
        self.betas.map(|beta| 1.0 - beta.powf(self.number as f32))
    }

    fn plain(self, state: AdamWState, gradient: Tensor<1>) -> AdamWState {
        let ([keep_mean, keep_square], [mean_bias, square_bias]) = (self.betas, self.biases());
        let gradient = gradient * self.gradient_scale;
        let mean = state.mean * keep_mean + gradient.clone() * (1.0 - keep_mean);
        let square = state.square * keep_square + gradient.clone() * gradient * (1.0 - keep_square);
        let spread = (square.clone() * square_bias.recip()).sqrt() + self.epsilon;
        let value = state.value * (1.0 - self.rate * self.weight_decay)
            - mean.clone() / spread * (self.rate / mean_bias);
        let follow = |old| old * self.average_decay + value.clone() * (1.0 - self.average_decay);
        AdamWState {
            average: state.average.map(follow),
            value,
            mean,
            square,
        }
    }
}

/// The sum of the squares of all values, still on the device. There is at least one tensor.
pub fn squared_norm(tensors: &[Tensor<1>]) -> Tensor<1> {
    assert!(!tensors.is_empty(), "no tensor to take the norm of");
    if tensors.iter().all(fused) {
        let total = adamw::squared_norm(tensors.iter().cloned().map(primitive).collect());
        return from_primitive(total);
    }
    let squares = tensors.iter().map(|x| (x.clone() * x.clone()).sum());
    squares.reduce(Tensor::add).expect("checked above")
}
