//! AdamW with clipping and a moving average, and the norm that clipping needs.

use burn::tensor::Tensor;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use dsv_compute::{from_primitive, primitive};

use crate::gpu::{adamw, owned};
use crate::path::fused_parameters;

/// The numbers of one optimiser step.
#[derive(Clone, Debug)]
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
    /// One f32 on the device that multiplies the gradient too, so that the host need not wait for a
    /// norm. If it is negative, the step changes nothing. At first none.
    pub clip: Option<Tensor<1>>,
    /// How much the moving average keeps of itself. At first 0.
    pub average_decay: f32,
}

/// Flat f32 parameters on one device, and what the optimiser holds for each.
#[derive(Clone, Debug, Default)]
pub struct AdamWState {
    /// The parameters.
    pub values: Vec<Tensor<1>>,
    /// Their gradients' running means.
    pub means: Vec<Tensor<1>>,
    /// Their gradients' running mean squares.
    pub squares: Vec<Tensor<1>>,
    /// The values' moving averages; empty if none are kept.
    pub averages: Vec<Tensor<1>>,
}

/// Buffers that a kernel may change: those of the tensors, or copies where they are shared.
pub(crate) fn to_change(tensors: Vec<Tensor<1>>) -> Vec<CubeTensor> {
    tensors.into_iter().map(primitive).map(owned).collect()
}

pub(crate) fn to_read(tensors: impl IntoIterator<Item = Tensor<1>>) -> Vec<CubeTensor> {
    let buffers = tensors.into_iter().map(primitive);
    buffers.map(into_contiguous).collect()
}

pub(crate) fn tensors(buffers: Vec<CubeTensor>) -> Vec<Tensor<1>> {
    buffers.into_iter().map(from_primitive).collect()
}

/// For the plain forms, which wait for it. `None` if the step changes nothing, or the device has failed.
pub(crate) fn read_clip(clip: &Option<Tensor<1>>) -> Option<f32> {
    let Some(clip) = clip else { return Some(1.0) };
    let values = clip.clone().try_into_vec_as::<f32>().ok()?;
    Some(values[0]).filter(|&it| it >= 0.0)
}

#[track_caller]
pub(crate) fn assert_alike(first: &[Tensor<1>], second: &[Tensor<1>]) {
    let lengths = |list| <[_]>::iter(list).map(|x: &Tensor<1>| (x.dims(), x.dtype()));
    assert!(
        lengths(first).eq(lengths(second)),
        "the lists' tensors differ"
    );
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
            clip: None,
            average_decay: 0.0,
        }
    }

    /// The state after this step.
    #[must_use]
    pub fn apply(&self, state: AdamWState, gradients: Vec<Tensor<1>>) -> AdamWState {
        let lists = [state.values, state.means, state.squares, state.averages];
        for list in &lists[..3 + usize::from(!lists[3].is_empty())] {
            assert_alike(list, &gradients);
        }
        let [values, means, squares, averages] = if fused_parameters(&gradients) {
            let lists = lists.map(to_change);
            adamw::step(
                &to_read(gradients),
                &lists,
                &to_read(self.clip.clone()),
                self.factors(),
            );
            lists.map(tensors)
        } else if let Some(clip) = read_clip(&self.clip) {
            let mut factors = self.factors();
            factors.gradient_scale *= clip;
            plain(factors, lists, gradients)
        } else {
            lists
        };
        AdamWState {
            values,
            means,
            squares,
            averages,
        }
    }

    fn factors(&self) -> adamw::Factors {
        let [mean_bias, square_bias] = self.betas.map(|beta| 1.0 - beta.powf(self.number as f32));
        adamw::Factors {
            gradient_scale: self.gradient_scale,
            keep_mean: self.betas[0],
            keep_square: self.betas[1],
            keep_value: 1.0 - self.rate * self.weight_decay,
            keep_average: self.average_decay,
            rate: self.rate / mean_bias,
            square_scale: square_bias.recip(),
            epsilon: self.epsilon,
        }
    }
}

type Lists = [Vec<Tensor<1>>; 4];

fn plain(factors: adamw::Factors, lists: Lists, gradients: Vec<Tensor<1>>) -> Lists {
    let mut old = lists.map(Vec::into_iter);
    let mut new = Lists::default();
    for gradient in gradients {
        let [value, mean, square] = [0, 1, 2].map(|at| old[at].next().expect("they are alike"));
        let gradient = gradient * factors.gradient_scale;
        let mean = follow(mean, gradient.clone(), factors.keep_mean);
        let square = follow(square, gradient.clone() * gradient, factors.keep_square);
        let spread = (square.clone() * factors.square_scale).sqrt() + factors.epsilon;
        let value = value * factors.keep_value - mean.clone() / spread * factors.rate;
        let average = old[3].next();
        new[3].extend(average.map(|old| follow(old, value.clone(), factors.keep_average)));
        for (list, tensor) in new.iter_mut().zip([value, mean, square]) {
            list.push(tensor);
        }
    }
    new
}

pub(crate) fn follow(old: Tensor<1>, new: Tensor<1>, keep: f32) -> Tensor<1> {
    old * keep + new * (1.0 - keep)
}

/// The sum of the squares of all values, still on the device. There is at least one tensor.
pub fn squared_norm(tensors: &[Tensor<1>]) -> Tensor<1> {
    assert!(!tensors.is_empty(), "no tensor to take the norm of");
    if fused_parameters(tensors) {
        return from_primitive(adamw::squared_norm(&to_read(tensors.iter().cloned())));
    }
    let squares = tensors.iter().map(|x| (x.clone() * x.clone()).sum());
    squares.reduce(Tensor::add).expect("checked above")
}
