//! Batches. Each follows from the seed and the step alone, so a resumed run sees the same ones.

use burn::tensor::{Device, Tensor, TensorData};
use dsv_data::Example;
use dsv_dit::{FlowSample, shifted_time, training_time};
use dsv_random::Key;

use crate::Error;
use crate::config::Config;
use crate::data::Encoders;

pub(crate) struct Batch {
    /// `[batch, tokens, token_dim]`, as is `velocity`.
    pub noisy: Tensor<3>,
    pub velocity: Tensor<3>,
    pub times: Vec<f32>,
    /// `[batch, text tokens, text_dim]`.
    pub text: Tensor<3>,
}

/// One item of a batch, before it is read.
pub(crate) struct Draw<'a> {
    example: &'a Example,
    caption: &'a str,
    time: f32,
    noise: Key,
}

impl<'a> Draw<'a> {
    /// Item `index` of the evaluation. The times are evenly spread, and the run's seed plays no
    /// part, so that the losses of different runs can be compared.
    pub fn held_out(examples: &'a [Example], index: usize, config: &Config) -> Self {
        let example = &examples[index % examples.len()];
        let time = (index as f32 + 0.5) / config.train.eval_samples as f32;
        let noise = Key::new(0, "held-out noise").with(index as u64);
        Self {
            example,
            caption: &example.caption,
            time: shifted_time(time, config.train.shift),
            noise,
        }
    }
}

impl Batch {
    pub fn new(draws: &[Draw], encoders: &Encoders, device: &Device) -> Result<Self, Error> {
        let (mut noisy, mut velocity, mut text) = (Vec::new(), Vec::new(), Vec::new());
        for draw in draws {
            let sample = FlowSample::new(
                &draw.example.latent()?,
                &encoders.order,
                draw.time,
                draw.noise,
            )?;
            noisy.extend(sample.noisy);
            velocity.extend(sample.velocity);
            text.extend(encoders.text.encode(draw.caption)?);
        }
        Ok(Self {
            noisy: upload(noisy, encoders.order.token_shape(), device),
            velocity: upload(velocity, encoders.order.token_shape(), device),
            times: draws.iter().map(|draw| draw.time).collect(),
            text: upload(text, encoders.text.shape(), device),
        })
    }
}

/// Makes `[batch, tokens, dim]` of as many items as `values` holds.
pub(crate) fn upload(values: Vec<f32>, [tokens, dim]: [usize; 2], device: &Device) -> Tensor<3> {
    let batch = values.len() / (tokens * dim);
    Tensor::from_data(TensorData::new(values, [batch, tokens, dim]), device)
}

/// Deals the training examples out in a new order each epoch.
#[derive(Default)]
pub(crate) struct Shuffle {
    epoch: Option<u64>,
    order: Vec<usize>,
}

impl Shuffle {
    /// The items of step number `step`, from 1.
    pub fn draws<'a>(
        &mut self,
        examples: &'a [Example],
        step: u64,
        config: &Config,
    ) -> Vec<Draw<'a>> {
        let (batch, len) = (config.train.batch as u64, examples.len() as u64);
        let draw = |item: u64| {
            let count = (step - 1) * batch + item;
            if self.epoch.replace(count / len) != Some(count / len) {
                self.order = Key::new(config.seed, "data order")
                    .with(count / len)
                    .permutation(examples.len());
            }
            let example = &examples[self.order[(count % len) as usize]];
            let key = |purpose| Key::new(config.seed, purpose).with(step).with(item);
            let dropped = key("caption dropout").uniform(0) < config.train.caption_dropout;
            Draw {
                example,
                caption: if dropped { "" } else { &example.caption },
                time: training_time(key("time"), config.train.shift),
                noise: key("noise"),
            }
        };
        (0..batch).map(draw).collect()
    }
}
