//! The pre-norm transformer block of CLIP and DINOv2.

use burn::tensor::Tensor;
use serde::Serialize;

use super::{Activation, LayerNorm, Linear, Loader, attend_heads};
use crate::Error;

#[derive(Clone, Copy, Serialize)]
pub(crate) struct BlockSizes {
    pub width: usize,
    pub hidden: usize,
    pub heads: usize,
    pub epsilon: f64,
    pub activation: Activation,
}

/// What a model calls the parts that differ in name.
pub(crate) struct BlockNames {
    pub norms: [&'static str; 2],
    /// Query, key, value and output.
    pub projections: [&'static str; 4],
    /// The vectors that weigh each branch, if there are any.
    pub gains: Option<[&'static str; 2]>,
}

pub(crate) struct Block {
    norms: [LayerNorm; 2],
    projections: [Linear; 4],
    gains: Vec<Tensor<3>>,
    up: Linear,
    down: Linear,
    sizes: BlockSizes,
}

impl Block {
    pub fn new(from: &Loader, names: &BlockNames, sizes: BlockSizes) -> Result<Self, Error> {
        let BlockSizes {
            width,
            hidden,
            heads,
            epsilon,
            ..
        } = sizes;
        if width == 0 || !width.is_multiple_of(heads) {
            return Err(Error::Invalid(format!(
                "the config's width of {width} cannot be split into {heads} heads"
            )));
        }
        let norm = |at: usize| LayerNorm::new(&from.at(names.norms[at]), width, epsilon);
        let projection = |at: usize| Linear::new(&from.at(names.projections[at]), width, width);
        let gains = names
            .gains
            .iter()
            .flatten()
            .map(|name| from.tensor(name, &[width], [1, 1, width]));
        Ok(Self {
            norms: [norm(0)?, norm(1)?],
            projections: [
                projection(0)?,
                projection(1)?,
                projection(2)?,
                projection(3)?,
            ],
            gains: gains.collect::<Result<_, _>>()?,
            up: Linear::new(&from.at("mlp.fc1"), width, hidden)?,
            down: Linear::new(&from.at("mlp.fc2"), hidden, width)?,
            sizes,
        })
    }

    /// Takes `[batch, tokens, width]`. `mask` is `[1, tokens, tokens]`, and is added to the scores.
    pub fn forward(&self, x: Tensor<3>, mask: Option<&Tensor<3>>) -> Tensor<3> {
        let BlockSizes {
            width,
            heads,
            activation,
            ..
        } = self.sizes;
        let weighed = |branch: usize, y: Tensor<3>| match self.gains.get(branch) {
            Some(gain) => y * gain.clone(),
            None => y,
        };
        let normed = self.norms[0].forward(x.clone());
        let [q, k, v] = [0, 1, 2].map(|at| self.projections[at].forward(normed.clone()));
        let mixed = attend_heads([q / ((width / heads) as f32).sqrt(), k, v], heads, mask);
        let x = x + weighed(0, self.projections[3].forward(mixed));
        let hidden = activation.apply(self.up.forward(self.norms[1].forward(x.clone())));
        x + weighed(1, self.down.forward(hidden))
    }
}
