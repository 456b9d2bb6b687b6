//! AdamW, with clipping by the norm of all gradients together and a running average of the weights.

use std::mem::take;

use burn::module::Module;
use burn::tensor::Tensor;

use crate::config::Train;
use crate::parameters::{update, values, with_values};
use crate::schedule::ema_decay;

const BETAS: [f32; 2] = [0.9, 0.95];
const EPSILON: f32 = 1e-8;

/// Each list has a flat tensor for every parameter that trains, in the order of [`values`].
pub(crate) struct AdamW {
    pub mean: Vec<Tensor<1>>,
    pub square: Vec<Tensor<1>>,
    /// The EMA weights.
    pub average: Option<Vec<Tensor<1>>>,
}

/// The numbers of one parameter's update.
#[derive(Clone, Copy, Debug)]
struct Scalars {
    /// Scales the gradient.
    clip: f32,
    betas: [f32; 2],
    /// `1 - beta ^ updates`, for each beta.
    biases: [f32; 2],
    epsilon: f32,
    rate: f32,
    weight_decay: f32,
    ema_decay: f32,
}

/// All the arithmetic for one flat parameter. Returns its new value, mean, square and average.
/// Nothing else holds the arguments' buffers, so the results can take their place.
fn adamw(
    value: Tensor<1>,
    gradient: Tensor<1>,
    mean: Tensor<1>,
    square: Tensor<1>,
    average: Option<Tensor<1>>,
    scalars: Scalars,
) -> (Tensor<1>, Tensor<1>, Tensor<1>, Option<Tensor<1>>) {
    let Scalars {
        clip,
        betas,
        biases,
        epsilon,
        rate,
        weight_decay,
        ema_decay,
    } = scalars;
    let mean = mean * betas[0] + gradient.clone() * (clip * (1.0 - betas[0]));
    let square = square * betas[1] + gradient.clone() * gradient * (clip * clip * (1.0 - betas[1]));
    let spread = (square.clone() * biases[1].recip()).sqrt() + epsilon;
    let value = value * (1.0 - rate * weight_decay) - mean.clone() / spread * (rate / biases[0]);
    let average = average.map(|average| average * ema_decay + value.clone() * (1.0 - ema_decay));
    (value, mean, square, average)
}

/// The squared norm of all gradients, still on the device.
pub(crate) fn squared_norm(gradients: &[Tensor<1>]) -> Tensor<1> {
    let squares = gradients
        .iter()
        .map(|gradient| (gradient.clone() * gradient.clone()).sum());
    squares.reduce(Tensor::add).expect("a model has parameters")
}

/// A step's gradients and what is to be done with them.
pub(crate) struct Update {
    pub gradients: Vec<Tensor<1>>,
    pub norm: f32,
    pub rate: f32,
    /// Counts the updates from 1, which leaves out skipped steps.
    pub number: u64,
}

impl AdamW {
    pub fn new(model: &impl Module, averaging: bool) -> Self {
        let values = values(model);
        let zeros = || values.iter().map(Tensor::zeros_like).collect();
        // The product gives the average buffers of its own.
        let copies = || values.iter().map(|value| value.clone() * 1.0).collect();
        Self {
            mean: zeros(),
            square: zeros(),
            average: averaging.then(copies),
        }
    }

    /// Takes the model and the gradients, so that each old tensor is gone before the next is
    /// updated. Only matrices decay.
    pub fn step<M: Module>(&mut self, model: M, step: Update, config: &Train) -> M {
        let scalars = Scalars {
            clip: (config.clip_norm / step.norm).min(1.0),
            betas: BETAS,
            biases: BETAS.map(|beta| 1.0 - beta.powf(step.number as f32)),
            epsilon: EPSILON,
            rate: step.rate,
            weight_decay: config.weight_decay,
            ema_decay: ema_decay(config, step.number),
        };
        let mut lists =
            [step.gradients, take(&mut self.mean), take(&mut self.square)].map(Vec::into_iter);
        let mut averages = self.average.as_mut().map(take).into_iter().flatten();
        update(model, |_, rank, value| {
            let [gradient, mean, square] = lists
                .each_mut()
                .map(|list| list.next().expect("one for each parameter"));
            let scalars = Scalars {
                weight_decay: if rank == 2 { scalars.weight_decay } else { 0.0 },
                ..scalars
            };
            let (value, mean, square, average) =
                adamw(value, gradient, mean, square, averages.next(), scalars);
            self.mean.push(mean);
            self.square.push(square);
            if let Some(list) = &mut self.average {
                list.extend(average);
            }
            value
        })
    }

    /// `model` with the EMA weights, or as it is when none are kept.
    pub fn averaged<M: Module>(&self, model: &M) -> M {
        match &self.average {
            Some(average) => with_values(model, average),
            None => model.clone(),
        }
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
    fn it_follows_burns_adamw_on_clipped_gradients_and_averages_the_result() {
        let mut config = Settings::default().resolve().unwrap().train;
        (config.weight_decay, config.clip_norm, config.ema) = (0.3, 2.0, 0.2);
        let device = Device::flex();
        let mut ours = Param::<Tensor<2>>::from_data([[1.0, -2.0], [0.5, 3.0]], &device);
        let (mut theirs, mut average) = (ours.clone().train(), ours.val());
        let mut optimizer = AdamW::new(&ours, true);
        let reference = AdamWConfig::new()
            .with_beta_1(0.9)
            .with_beta_2(0.95)
            .with_epsilon(1e-8);
        let mut reference = reference.with_weight_decay(0.3).init();

        for (number, rate, size, kept) in [
            (1, 0.025, 0.1_f32, 0.0),
            (2, 0.05, 3.0, 1.0 / 11.0),
            (3, 0.075, -0.2, 2.0 / 12.0),
            (4, 0.1, 1.0, 0.2),
            (5, 0.1, -5.0, 0.2),
        ] {
            // Its norm is 5 times `size`.
            let gradient = Tensor::<1>::from_floats([1.0, -2.0, 2.0, 4.0], &device) * size;
            let gradients = vec![gradient.clone()];
            let step = Update {
                norm: read(squared_norm(&gradients)).unwrap()[0].sqrt(),
                gradients,
                rate,
                number,
            };
            ours = optimizer.step(ours, step, &config);

            let mut gradients = GradientsParams::new();
            gradients.register(
                theirs.id,
                gradient.reshape([2, 2]) * (0.4 / size.abs()).min(1.0),
            );
            theirs = reference.step(f64::from(rate), theirs, gradients);
            average = average * kept + theirs.val().inner() * (1.0 - kept);
            for gap in [
                ours.val() - theirs.val().inner(),
                optimizer.averaged(&ours).val() - average.clone(),
            ] {
                let gap = read(gap.abs().max()).unwrap()[0];
                assert!(gap < 1e-5, "update {number}: {gap}");
            }
        }
    }
}
