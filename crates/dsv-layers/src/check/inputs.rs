//! The self-check's random activations and parameters.

use std::ops::Range;

use burn::tensor::{DType, Device, Tensor};
use dsv_compute::check::{normals, rounded, upload};
use dsv_random::Key;

use crate::ops::{self, Projected};

/// Makes the same inputs on any device. Those of one run are all leaves.
pub struct Inputs<'a> {
    pub device: &'a Device,
    /// What the values are rounded to, and what activations are stored as.
    pub dtypes: [DType; 2],
    /// Whether values keep only their three highest bits.
    pub coarse: bool,
    pub leaves: Vec<Tensor<4>>,
}

impl Inputs<'_> {
    pub fn random(&self, shape: [usize; 4], scale: f32, dtype: DType) -> Tensor<4> {
        let key = Key::new(self.leaves.len() as u64, "layer check");
        let values = normals(key, shape.iter().product(), scale);
        let kept = if self.coarse { !0 << 21 } else { !0 };
        let shifted = |x: &f32| f32::from_bits((x + scale / 4.0).to_bits() & kept);
        let values = rounded(values.iter().map(shifted).collect(), self.dtypes[0]);
        upload(&values, shape, self.device, dtype)
    }

    pub fn leaf<const D: usize>(
        &mut self,
        shape: [usize; D],
        scale: f32,
        dtype: DType,
    ) -> Tensor<D> {
        let flat = self.random([1, 1, 1, shape.iter().product()], scale, dtype);
        let leaf = flat.autodiff().require_grad();
        self.leaves.push(leaf.clone());
        leaf.reshape(shape)
    }

    pub fn activation(&mut self, shape: [usize; 3]) -> Tensor<3> {
        self.leaf(shape, 3.0, self.dtypes[1])
    }

    pub fn parameter<const D: usize>(&mut self, shape: [usize; D]) -> Tensor<D> {
        self.leaf(shape, 1.0, DType::F32)
    }

    pub fn layer(&mut self, shape @ [inputs, outputs]: [usize; 2]) -> (Tensor<2>, Tensor<1>) {
        let weight = self.leaf(shape, (inputs as f32).sqrt().recip(), DType::F32);
        (weight, self.parameter([outputs]))
    }

    pub fn project<const N: usize>(&mut self, x: Tensor<3>, outputs: usize) -> [Projected; N] {
        match [[x.dims()[2], outputs]; N].map(|shape| self.layer(shape)) {
            layers if self.coarse => ops::project_fp8(x, layers),
            layers => ops::project(x, layers),
        }
    }

    /// `x` itself with a bias, through a product that rounds nothing.
    pub fn biased(&mut self, x: Tensor<3>) -> Projected {
        let width = x.dims()[2];
        let layer = (Tensor::eye(width, self.device), self.parameter([width]));
        let [y] = ops::project(x, [layer]);
        y
    }
}

/// `x` with some `tokens`, and so their gradients, 64 times as large.
pub fn magnified(x: Tensor<3>, tokens: Range<usize>) -> Tensor<3> {
    let device = x.device().without_autodiff();
    let factors = Tensor::<3>::ones([1, x.dims()[1], 1], (&device, x.dtype()));
    x * factors.slice_fill([0..1, tokens, 0..1], 64.0).autodiff()
}
