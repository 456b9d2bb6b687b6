//! AdamW with warm-up, linear decay, and clipping by the norm of all gradients together.

use burn::module::Module;
use burn::tensor::Tensor;

use crate::config::Train;
use crate::parameters::{update, values};

const BETAS: [f32; 2] = [0.9, 0.95];
const EPSILON: f32 = 1e-8;
/// The share of the learning rate that is left once it has decayed.
const FINAL_RATE: f32 = 0.05;

/// The moments have the model's own type, so they are saved and loaded as its weights are.
pub(crate) struct AdamW<M> {
    pub mean: M,
    pub square: M,
}

/// The squared norm of all gradients, still on the device.
pub(crate) fn squared_norm(gradients: &[Tensor<1>]) -> Tensor<1> {
    let squares = gradients
        .iter()
        .map(|gradient| (gradient.clone() * gradient.clone()).sum());
    squares.reduce(Tensor::add).expect("a model has parameters")
}

pub(crate) fn learning_rate(config: &Train, step: u64) -> f32 {
    let share = |steps: u64| (step as f32 / steps as f32).min(1.0);
    let decay = if config.decay_steps == 0 {
        0.0
    } else {
        share(config.decay_steps)
    };
    config.learning_rate * share(config.warmup_steps) * (1.0 - (1.0 - FINAL_RATE) * decay)
}

impl<M: Module> AdamW<M> {
    pub fn new(model: &M) -> Self {
        let zeros = || update(model.clone(), |_, _, value| value.zeros_like());
        Self {
            mean: zeros(),
            square: zeros(),
        }
    }

    /// Applies step number `step`, from 1, to `model`. Only matrices decay.
    pub fn step(
        &mut self,
        model: &mut M,
        gradients: &[Tensor<1>],
        norm: f32,
        config: &Train,
        step: u64,
    ) {
        let clip = (config.clip_norm / norm).min(1.0);
        self.mean = update(self.mean.clone(), |at, _, mean| {
            mean * BETAS[0] + gradients[at].clone() * (clip * (1.0 - BETAS[0]))
        });
        self.square = update(self.square.clone(), |at, _, square| {
            square * BETAS[1]
                + gradients[at].clone() * gradients[at].clone() * (clip * clip * (1.0 - BETAS[1]))
        });

        let rate = learning_rate(config, step);
        let [mean_bias, square_bias] = BETAS.map(|beta| 1.0 - beta.powf(step as f32));
        let (means, squares) = (values(&self.mean), values(&self.square));
        *model = update(model.clone(), |at, rank, value| {
            let spread = (squares[at].clone() * square_bias.recip()).sqrt() + EPSILON;
            let decay = if rank == 2 {
                rate * config.weight_decay
            } else {
                0.0
            };
            value * (1.0 - decay) - means[at].clone() / spread * (rate / mean_bias)
        });
    }
}

#[cfg(test)]
mod tests {
    use burn::module::Param;
    use burn::optim::{AdamWConfig, GradientsParams};
    use burn::tensor::Device;

    use super::*;
    use crate::Settings;
    use crate::device::read;

    #[test]
    fn it_follows_burns_adamw_on_clipped_gradients() {
        let mut config = Settings::default().resolve().unwrap().train;
        (
            config.learning_rate,
            config.warmup_steps,
            config.weight_decay,
            config.clip_norm,
        ) = (0.1, 4, 0.3, 2.0);
        config.decay_steps = 0;
        let device = Device::flex();
        let mut ours = Param::<Tensor<2>>::from_data([[1.0, -2.0], [0.5, 3.0]], &device);
        let mut theirs = ours.clone().train();
        let mut optimizer = AdamW::new(&ours);
        let reference = AdamWConfig::new()
            .with_beta_1(0.9)
            .with_beta_2(0.95)
            .with_epsilon(1e-8);
        let mut reference = reference.with_weight_decay(0.3).init();

        for (step, rate, size) in [
            (1, 0.025, 0.1_f32),
            (2, 0.05, 3.0),
            (3, 0.075, -0.2),
            (4, 0.1, 1.0),
            (5, 0.1, -5.0),
        ] {
            // Its norm is 5 times `size`.
            let gradient = Tensor::<1>::from_floats([1.0, -2.0, 2.0, 4.0], &device) * size;
            let norm = read(squared_norm(std::slice::from_ref(&gradient))).unwrap()[0].sqrt();
            optimizer.step(
                &mut ours,
                std::slice::from_ref(&gradient),
                norm,
                &config,
                step,
            );

            let mut gradients = GradientsParams::new();
            gradients.register(
                theirs.id,
                gradient.reshape([2, 2]) * (0.4 / size.abs()).min(1.0),
            );
            theirs = reference.step(rate, theirs, gradients);
            let gap = read((ours.val() - theirs.val().inner()).abs().max()).unwrap()[0];
            assert!(gap < 1e-5, "step {step}: {gap}");
        }
    }
}
