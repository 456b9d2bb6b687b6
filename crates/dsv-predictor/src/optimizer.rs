//! AdamW for the predictors.

use burn::tensor::{Device, Tensor};
use dsv_kernels::Error;
use dsv_layers::{AdamWState, AdamWStep};

use crate::Predictor;

const BETAS: [f32; 2] = [0.9, 0.99];
const EPSILON: f32 = 1e-12;
const WEIGHT_DECAY: f32 = 1e-3;

/// AdamW for one predictor. Burn's own keeps its state in a record keyed on random parameter ids;
/// this one's is two tensors and a count, which a checkpoint can name.
#[derive(Clone, Debug)]
pub struct Optimizer {
    moments: [Tensor<4>; 2],
    steps: u64,
}

impl Optimizer {
    /// One that has taken no step.
    pub fn new(predictor: &Predictor) -> Self {
        Self {
            moments: [(); 2].map(|()| predictor.weights().zeros_like()),
            steps: 0,
        }
    }

    /// One that goes on from a saved [`state`](Self::state).
    pub fn resume(
        predictor: &Predictor,
        moments: [Tensor<4>; 2],
        steps: u64,
    ) -> Result<Self, Error> {
        let shape = predictor.weights().dims();
        match moments.iter().find(|moment| moment.dims() != shape) {
            Some(moment) => Err(Error::Shape(format!(
                "a moment is {:?}, but the predictor {shape:?}",
                moment.dims()
            ))),
            None => Ok(Self { moments, steps }),
        }
    }

    /// The running means of the gradient and of its square, and the steps taken.
    pub fn state(&self) -> ([Tensor<4>; 2], u64) {
        (self.moments.clone(), self.steps)
    }

    /// The same state, for a predictor that has moved to `device`.
    #[must_use]
    pub fn to_device(self, device: &Device) -> Self {
        let device = device.clone().without_autodiff();
        Self {
            moments: self.moments.map(|moment| moment.to_device(&device)),
            ..self
        }
    }

    /// Moves the predictor's weights against `gradient`, which has their shape.
    pub fn step(&mut self, predictor: &mut Predictor, gradient: Tensor<4>, rate: f64) {
        self.steps += 1;
        let mut step = AdamWStep::new(self.steps, rate as f32);
        step.betas = BETAS;
        step.epsilon = EPSILON;
        step.weight_decay = WEIGHT_DECAY;
        let shape = gradient.shape();
        let flat = |x: Tensor<4>| vec![x.flatten(0, 3)];
        let [means, squares] = self.moments.clone().map(flat);
        let state = AdamWState {
            values: flat(predictor.weights()),
            means,
            squares,
            averages: Vec::new(),
        };
        let state = step.apply(state, flat(gradient));
        let shaped = |mut list: Vec<Tensor<1>>| list.remove(0).reshape(shape.clone());
        self.moments = [state.means, state.squares].map(shaped);
        predictor
            .set_weights(shaped(state.values))
            .expect("the gradient has the weights' shape");
    }
}
