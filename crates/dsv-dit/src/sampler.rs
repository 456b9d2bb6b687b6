//! Euler sampling with classifier-free guidance.

use burn::tensor::{Tensor, TensorData};
use dsv_random::Key;

use crate::flow::{noise, shifted_time};
use crate::{Error, TokenOrder};

/// Follows a velocity field from noise to a latent.
#[derive(Clone, Copy, Debug)]
pub struct Sampler {
    steps: usize,
    guidance: f32,
    shift: f32,
}

impl Sampler {
    /// A `guidance` of 1 follows the prompt's velocity as it is, at half the cost. `shift` is as in
    /// [`shifted_time`].
    pub fn new(steps: usize, guidance: f32, shift: f32) -> Self {
        Self {
            steps,
            guidance,
            shift,
        }
    }

    /// Returns the latent. `text` holds the embeddings of the prompt and of the empty caption, each
    /// `[1, text tokens, text_dim]`. `velocity` takes tokens, a time and one of the two; `progress`
    /// takes the steps done.
    pub fn sample(
        &self,
        order: &TokenOrder,
        [prompt, empty]: [Tensor<3>; 2],
        seed: u64,
        velocity: impl Fn(Tensor<3>, f32, Tensor<3>) -> Result<Tensor<3>, Error>,
        mut progress: impl FnMut(usize),
    ) -> Result<Vec<f32>, Error> {
        let [tokens, token_dim] = order.token_shape();
        let device = prompt.device();
        let start = TensorData::new(
            noise(order, Key::new(seed, "sample")),
            [1, tokens, token_dim],
        );
        let mut x = Tensor::<3>::from_data(start, &device);
        let time = |step: usize| shifted_time(1.0 - step as f32 / self.steps as f32, self.shift);
        for step in 0..self.steps {
            let mut direction = velocity(x.clone(), time(step), prompt.clone())?;
            if self.guidance != 1.0 {
                let unprompted = velocity(x.clone(), time(step), empty.clone())?;
                direction = (direction - unprompted.clone()) * self.guidance + unprompted;
            }
            x = x + direction * (time(step + 1) - time(step));
            device
                .sync()
                .map_err(|error| Error::Device(error.to_string()))?;
            progress(step + 1);
        }
        order.to_latent(
            &x.try_into_vec_as()
                .map_err(|error| Error::Device(error.to_string()))?,
        )
    }
}
