//! Muon: Nesterov momentum on a matrix, made nearly orthogonal by Newton-Schulz iterations.

use burn::tensor::{DType, Tensor};

use super::adamw::fused;
use crate::buffers::{from_primitive, primitive};
use crate::gpu::layers::muon;

/// Each iteration maps a singular value `s` to `a s + b s³ + c s⁵`.
pub(crate) const COEFFICIENTS: [f32; 3] = [3.4445, -4.775, 2.0315];
pub(crate) const ITERATIONS: usize = 5;
/// Keeps a zero gradient zero when it is normalised.
pub(crate) const LEAST_NORM: f32 = 1e-7;

/// The root mean square of a typical AdamW update, so that both optimisers can share one rate.
const UPDATE_RMS: f32 = 0.2;

/// The nearly orthogonal form of each flat, row-major matrix of this `shape`, computed in its type.
/// Matrices that are given together share their products. There is at least one.
pub fn orthogonalise(matrices: Vec<Tensor<1>>, shape: [usize; 2]) -> Vec<Tensor<1>> {
    for matrix in &matrices {
        assert_eq!(matrix.dims(), [shape[0] * shape[1]], "a matrix's length");
    }
    if !(shape.iter().all(|side| side.is_multiple_of(4)) && matrices.iter().all(in_quads)) {
        return plain(matrices, shape);
    }
    let found = muon::orthogonalise(matrices.into_iter().map(primitive).collect(), shape);
    found.into_iter().map(from_primitive).collect()
}

fn plain(matrices: Vec<Tensor<1>>, [rows, columns]: [usize; 2]) -> Vec<Tensor<1>> {
    let [a, b, c] = COEFFICIENTS;
    let (count, dtype) = (matrices.len(), matrices[0].dtype());
    let as_wide = |x: Tensor<3>| if rows > columns { x.transpose() } else { x };
    let x = Tensor::cat(matrices, 0).cast(DType::F32);
    let x = x.reshape([count, rows, columns]);
    let norms = x.clone().square().sum_dim(2).sum_dim(1).sqrt();
    let mut x = as_wide(x / norms.clamp_min(LEAST_NORM));
    for _ in 0..ITERATIONS {
        let gram = x.clone().matmul(x.clone().transpose());
        let factor = gram.clone().matmul(gram.clone()) * c + gram * b;
        x = factor.matmul(x.clone()) + x * a;
    }
    let flat = as_wide(x).reshape([count * rows * columns]);
    flat.cast(dtype).split(rows * columns, 0)
}

/// Whether the kernels take it.
fn in_quads(tensor: &Tensor<1>) -> bool {
    super::on_gpu(tensor) && super::fused(&tensor.clone().unsqueeze::<2>(), tensor.dims()[0])
}

/// The numbers of one optimiser step. It has three parts: [`accumulate`](Self::accumulate),
/// [`orthogonalise`] and [`descend`](Self::descend). The first and the last work on any part
/// of a matrix.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct MuonStep {
    /// The learning rate, on AdamW's scale.
    pub rate: f32,
    /// How much the momentum keeps of itself. At first 0.95.
    pub momentum: f32,
    /// A value shrinks by this times the rate. At first 0.
    pub weight_decay: f32,
    /// Multiplies the gradient, to clip it. At first 1.
    pub gradient_scale: f32,
    /// How much the moving average keeps of itself. At first 0.
    pub average_decay: f32,
}

impl MuonStep {
    /// A step at this learning rate.
    pub fn new(rate: f32) -> Self {
        Self {
            rate,
            momentum: 0.95,
            weight_decay: 0.0,
            gradient_scale: 1.0,
            average_decay: 0.0,
        }
    }

    /// The new momentum, and the Nesterov direction in `dtype`.
    pub fn accumulate(
        self,
        momentum: Tensor<1>,
        gradient: Tensor<1>,
        dtype: DType,
    ) -> [Tensor<1>; 2] {
        assert_eq!(momentum.dims(), gradient.dims(), "the momentum's length");
        if fused(&momentum) && fused(&gradient) && in_quads(&gradient) {
            let found = muon::accumulate(primitive(momentum), primitive(gradient), self, dtype);
            return found.map(from_primitive);
        }
        let gradient = gradient * self.gradient_scale;
        let momentum = momentum * self.momentum + gradient.clone();
        let direction = momentum.clone() * self.momentum + gradient;
        [momentum, direction.cast(dtype)]
    }

    /// The values and their moving average after a step against `update`, which is the
    /// orthogonalised direction of a matrix of this `shape`.
    pub fn descend(
        self,
        value: Tensor<1>,
        average: Option<Tensor<1>>,
        update: Tensor<1>,
        shape: [usize; 2],
    ) -> (Tensor<1>, Option<Tensor<1>>) {
        for tensor in average.iter().chain([&value]) {
            assert_eq!(tensor.dims(), update.dims(), "a state's length");
        }
        // An orthogonal matrix's values have a mean square of one over its longer side.
        let longer = shape[0].max(shape[1]);
        let distance = self.rate * UPDATE_RMS * (longer as f32).sqrt();
        let kept = 1.0 - self.rate * self.weight_decay;
        if in_quads(&update) && average.iter().chain([&value]).all(fused) {
            let (value, average) = muon::descend(
                primitive(value),
                average.map(primitive),
                primitive(update),
                [kept, distance, self.average_decay],
            );
            return (from_primitive(value), average.map(from_primitive));
        }
        let value = value * kept - update.cast(DType::F32) * distance;
        let follow = |old| old * self.average_decay + value.clone() * (1.0 - self.average_decay);
        let average = average.map(follow);
        (value, average)
    }
}
