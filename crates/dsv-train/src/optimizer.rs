//! AdamW, with clipping by the norm of all gradients together and a running average of the weights.

use std::mem::take;

use burn::module::Module;
use burn::tensor::Tensor;
use dsv_kernels::layers::{AdamWState, AdamWStep};

use crate::config::Train;
use crate::parameters::{update, values, with_values};
use crate::schedule::ema_decay;

/// Each list has a flat tensor for every parameter that trains, in the order of [`values`].
pub(crate) struct AdamW {
    pub mean: Vec<Tensor<1>>,
    pub square: Vec<Tensor<1>>,
    /// The EMA weights.
    pub average: Option<Vec<Tensor<1>>>,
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
        let mut rule = AdamWStep::new(step.number, step.rate);
        rule.gradient_scale = (config.clip_norm / step.norm).min(1.0);
        rule.average_decay = ema_decay(config, step.number);
        let mut lists =
            [step.gradients, take(&mut self.mean), take(&mut self.square)].map(Vec::into_iter);
        let mut averages = self.average.as_mut().map(take).into_iter().flatten();
        update(model, |_, rank, value| {
            let [gradient, mean, square] = lists
                .each_mut()
                .map(|list| list.next().expect("one for each parameter"));
            rule.weight_decay = if rank == 2 { config.weight_decay } else { 0.0 };
            let state = AdamWState {
                value,
                mean,
                square,
                average: averages.next(),
            };
            let state = rule.apply(state, gradient);
            self.mean.push(state.mean);
            self.square.push(state.square);
            if let Some(list) = &mut self.average {
                list.extend(state.average);
            }
            state.value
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

    use dsv_kernels::layers::squared_norm;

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
