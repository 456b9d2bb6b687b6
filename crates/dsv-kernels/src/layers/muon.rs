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

/// An iteration's work for each value grows with the shorter side, so one above this is cut,
const WIDEST_WHOLE: usize = 768;
/// into bands of at most this.
const WIDEST_BAND: usize = 512;
/// The root mean square of a typical AdamW update, so that both optimisers can share one rate.
const UPDATE_RMS: f32 = 0.2;

/// A row-major matrix, cut across its shorter side into equal bands. Each band is orthogonalised
/// on its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bands {
    pub(crate) matrix: [usize; 2],
    pub(crate) count: usize,
}

impl Bands {
    /// One band for a shorter side of up to 768, and otherwise the fewest of at most 512. A side that
    /// no small number divides stays whole.
    pub fn new(matrix: [usize; 2]) -> Self {
        let side = matrix[0].min(matrix[1]);
        let widest = if side > WIDEST_WHOLE {
            WIDEST_BAND
        } else {
            WIDEST_WHOLE
        };
        let least = side.div_ceil(widest);
        let count = (least..=2 * least).find(|&count| side.is_multiple_of(count));
        Self {
            matrix,
            count: count.unwrap_or(1),
        }
    }

    /// Values in the whole matrix.
    pub fn values(self) -> usize {
        self.matrix[0] * self.matrix[1]
    }

    pub(crate) fn is_tall(self) -> bool {
        self.matrix[0] > self.matrix[1]
    }

    /// The rows and columns of one band.
    pub(crate) fn shape(self) -> [usize; 2] {
        let [rows, columns] = self.matrix;
        match self.is_tall() {
            true => [rows, columns / self.count],
            false => [rows / self.count, columns],
        }
    }

    /// The nearly orthogonal form of each flat matrix, computed in its type. Matrices that are given
    /// together share their products. There is at least one.
    pub fn orthogonalise(self, matrices: Vec<Tensor<1>>) -> Vec<Tensor<1>> {
        for matrix in &matrices {
            assert_eq!(matrix.dims(), [self.values()], "a matrix's length");
        }
        let in_quads = self.shape().iter().all(|side| side.is_multiple_of(4));
        if !(in_quads && matrices.iter().all(on_gpu)) {
            return self.plain(matrices);
        }
        let found = muon::orthogonalise(matrices.into_iter().map(primitive).collect(), self);
        found.into_iter().map(from_primitive).collect()
    }

    fn plain(self, matrices: Vec<Tensor<1>>) -> Vec<Tensor<1>> {
        let ([rows, columns], [a, b, c]) = (self.matrix, COEFFICIENTS);
        let (count, long) = (matrices.len(), rows.max(columns));
        let as_wide = |x: Tensor<3>| if self.is_tall() { x.transpose() } else { x };
        let wide = as_wide(Tensor::cat(matrices, 0).reshape([count, rows, columns]));
        let (shape, dtype) = (wide.dims(), wide.dtype());
        let bands = [count * self.count, shape[1] / self.count, long];
        let x = wide.cast(DType::F32).reshape(bands);
        let norms = x.clone().square().sum_dim(2).sum_dim(1).sqrt();
        let mut x = x / norms.clamp_min(LEAST_NORM);
        for _ in 0..ITERATIONS {
            let gram = x.clone().matmul(x.clone().transpose());
            let factor = gram.clone().matmul(gram.clone()) * c + gram * b;
            x = factor.matmul(x.clone()) + x * a;
        }
        let flat = as_wide(x.reshape(shape)).reshape([count * self.values()]);
        flat.cast(dtype).split(self.values(), 0)
    }
}

fn on_gpu(tensor: &Tensor<1>) -> bool {
    super::fused(&tensor.clone().unsqueeze::<2>(), tensor.dims()[0])
}

/// The numbers of one optimiser step. It has three parts: [`accumulate`](Self::accumulate),
/// [`Bands::orthogonalise`] and [`descend`](Self::descend). The first and the last work on any part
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
        if fused(&momentum) && fused(&gradient) && on_gpu(&gradient) {
            let found = muon::accumulate(primitive(momentum), primitive(gradient), self, dtype);
            return found.map(from_primitive);
        }
        let gradient = gradient * self.gradient_scale;
        let momentum = momentum * self.momentum + gradient.clone();
        let direction = momentum.clone() * self.momentum + gradient;
        [momentum, direction.cast(dtype)]
    }

    /// The values and their moving average after a step against `update`, which is the
    /// orthogonalised direction of a matrix with these `bands`.
    pub fn descend(
        self,
        value: Tensor<1>,
        average: Option<Tensor<1>>,
        update: Tensor<1>,
        bands: Bands,
    ) -> (Tensor<1>, Option<Tensor<1>>) {
        for tensor in average.iter().chain([&value]) {
            assert_eq!(tensor.dims(), update.dims(), "a state's length");
        }
        // An orthogonal band's values have a mean square of one over its longer side.
        let longer = bands.matrix[0].max(bands.matrix[1]);
        let distance = self.rate * UPDATE_RMS * (longer as f32).sqrt();
        let kept = 1.0 - self.rate * self.weight_decay;
        if on_gpu(&update) && average.iter().chain([&value]).all(fused) {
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
