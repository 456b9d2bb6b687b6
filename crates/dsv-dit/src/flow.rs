//! Flow matching: the model learns the velocity of the straight path from a latent to noise.

use burn::tensor::Tensor;
use dsv_random::Key;
use rayon::prelude::*;

use crate::{Error, TokenOrder};

/// Moves a time in `[0, 1]` towards noise when `shift` is over 1, which long sequences need.
pub fn shifted_time(time: f32, shift: f32) -> f32 {
    shift * time / (1.0 + (shift - 1.0) * time)
}

/// A logit-normal time, shifted.
pub fn training_time(key: Key, shift: f32) -> f32 {
    shifted_time(1.0 / (1.0 + (-key.normal(0)).exp()), shift)
}

/// One point on the path, as tokens.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FlowSample {
    /// `(1 - time) * latent + time * noise`: the model's input.
    pub noisy: Vec<f32>,
    /// `noise - latent`: its target.
    pub velocity: Vec<f32>,
}

impl FlowSample {
    /// Mixes `latent` with the noise that `key` names.
    pub fn new(latent: &[f32], order: &TokenOrder, time: f32, key: Key) -> Result<Self, Error> {
        order.check_len(latent)?;
        let (mut noisy, mut velocity) = (vec![0.0; latent.len()], vec![0.0; latent.len()]);
        let width = order.token_shape()[1];
        let tokens = noisy
            .par_chunks_mut(width)
            .zip(velocity.par_chunks_mut(width))
            .zip(order.positions());
        tokens.for_each(|((noisy, velocity), &position)| {
            for (column, at) in order.sources(position).enumerate() {
                velocity[column] = key.normal(at as u64) - latent[at];
                noisy[column] = latent[at] + time * velocity[column];
            }
        });
        Ok(Self { noisy, velocity })
    }
}

/// The mean squared error of a predicted velocity.
pub fn flow_loss(predicted: Tensor<3>, velocity: Tensor<3>) -> Tensor<1> {
    let error = predicted - velocity;
    // A GPU gives each mean to one thread, so none may be over many values.
    let [batch, tokens, _] = error.dims();
    let run = (1..=256)
        .rfind(|&run| tokens.is_multiple_of(run))
        .unwrap_or(1);
    let of_tokens = (error.clone() * error).mean_dim(2);
    of_tokens
        .reshape([batch * tokens / run, run])
        .mean_dim(1)
        .mean()
}
