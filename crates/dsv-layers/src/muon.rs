//! Muon: Nesterov momentum on a matrix, made nearly orthogonal by Newton-Schulz iterations.

use burn::tensor::{DType, Tensor};
use dsv_compute::from_primitive;

use crate::adamw::{assert_alike, follow, read_clip, tensors, to_change, to_read};
use crate::gpu::muon::{self, COEFFICIENTS, ITERATIONS, LEAST_NORM};
use crate::path::{fused, fused_parameters, on_gpu};

/// The root mean square of a typical AdamW update, so that both optimisers can share one rate.
const UPDATE_RMS: f32 = 0.2;

/// The nearly orthogonal forms of row-major `matrices` of this `shape`, which lie end to end. They
/// are computed in their own type, and share their products.
pub fn orthogonalise(matrices: Tensor<1>, shape: [usize; 2]) -> Tensor<1> {
    let whole = matrices.dims()[0].is_multiple_of(shape[0] * shape[1]);
    assert!(whole, "the matrices' length");
    if !(shape.iter().all(|side| side.is_multiple_of(4)) && in_quads(&matrices)) {
        return plain(matrices, shape);
    }
    let matrices = to_read([matrices]).remove(0);
    from_primitive(muon::orthogonalise(matrices, shape))
}

fn plain(matrices: Tensor<1>, [rows, columns]: [usize; 2]) -> Tensor<1> {
    let [a, b, c] = COEFFICIENTS;
    let count = matrices.dims()[0] / (rows * columns);
    let dtype = matrices.dtype();
    let as_wide = |x: Tensor<3>| if rows > columns { x.transpose() } else { x };
    let x = matrices.cast(DType::F32);
    let x = x.reshape([count, rows, columns]);
    let norms = x.clone().square().sum_dim(2).sum_dim(1).sqrt();
    let mut x = as_wide(x / norms.clamp_min(LEAST_NORM));
    for _ in 0..ITERATIONS {
        let gram = x.clone().matmul(x.clone().transpose());
        let factor = gram.clone().matmul(gram.clone()) * c + gram * b;
        x = factor.matmul(x.clone()) + x * a;
    }
    as_wide(x).reshape([count * rows * columns]).cast(dtype)
}

/// Whether the kernels take it.
fn in_quads(tensor: &Tensor<1>) -> bool {
    on_gpu(tensor) && fused(&tensor.clone().unsqueeze::<2>(), tensor.dims()[0])
}

/// The numbers of one optimiser step. It has three parts: [`accumulate`](Self::accumulate),
/// [`orthogonalise`] and [`descend`](Self::descend). The first and the last work on any part
/// of each matrix, and take flat f32 tensors of one length. There is at least one.
#[derive(Clone, Debug)]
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
    /// One f32 on the device that multiplies the gradient too, so that the host need not wait for a
    /// norm. If it is negative, the step changes nothing. At first none.
    pub clip: Option<Tensor<1>>,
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
            clip: None,
            average_decay: 0.0,
        }
    }

    /// The new momenta, and the Nesterov directions end to end in `dtype`.
    pub fn accumulate(
        &self,
        momenta: Vec<Tensor<1>>,
        gradients: Vec<Tensor<1>>,
        dtype: DType,
    ) -> (Vec<Tensor<1>>, Tensor<1>) {
        assert_alike(&momenta, &gradients);
        if fused_matrices(&momenta) {
            let momenta = to_change(momenta);
            let factors = [self.gradient_scale, self.momentum];
            let directions = muon::accumulate(
                &momenta,
                &to_read(gradients),
                &to_read(self.clip.clone()),
                factors,
                dtype,
            );
            return (tensors(momenta), from_primitive(directions));
        }
        let Some(clip) = read_clip(&self.clip) else {
            return (momenta, Tensor::cat(gradients, 0).zeros_like().cast(dtype));
        };
        let accumulate = |(momentum, gradient): (Tensor<1>, Tensor<1>)| {
            let gradient = gradient * (self.gradient_scale * clip);
            let momentum = momentum * self.momentum + gradient.clone();
            (momentum.clone(), momentum * self.momentum + gradient)
        };
        let (momenta, directions) = momenta.into_iter().zip(gradients).map(accumulate).unzip();
        (momenta, Tensor::cat(directions, 0).cast(dtype))
    }

    /// The values and any moving averages after a step against `updates`, which are the
    /// orthogonalised directions of matrices of this `shape`.
    pub fn descend(
        &self,
        [values, averages]: [Vec<Tensor<1>>; 2],
        updates: Tensor<1>,
        shape: [usize; 2],
    ) -> [Vec<Tensor<1>>; 2] {
        let each = values[0].dims()[0];
        assert_eq!(updates.dims(), [values.len() * each], "the updates' length");
        if !averages.is_empty() {
            assert_alike(&values, &averages);
        }
        // An orthogonal matrix's values have a mean square of one over its longer side.
        let longer = shape[0].max(shape[1]);
        let distance = self.rate * UPDATE_RMS * (longer as f32).sqrt();
        let kept = 1.0 - self.rate * self.weight_decay;
        if fused_matrices(&values) && in_quads(&updates) {
            let [values, averages] = [values, averages].map(to_change);
            let factors = [kept, distance, self.average_decay];
            muon::descend(
                &values,
                &averages,
                &to_read([updates])[0],
                &to_read(self.clip.clone()),
                factors,
            );
            return [values, averages].map(tensors);
        } else if read_clip(&self.clip).is_none() {
            return [values, averages];
        }
        let updates = updates.cast(DType::F32).split(each, 0);
        let moved = |(value, update): (Tensor<1>, Tensor<1>)| value * kept - update * distance;
        let values = Vec::from_iter(values.into_iter().zip(updates).map(moved));
        let averages = averages.into_iter().zip(&values);
        let averages = averages.map(|(old, new)| follow(old, new.clone(), self.average_decay));
        let averages = averages.collect();
        [values, averages]
    }
}

#[track_caller]
fn fused_matrices(matrices: &[Tensor<1>]) -> bool {
    let [each] = matrices[0].dims();
    let equal = matrices.iter().all(|it| it.dims() == [each]);
    assert!(equal, "the matrices' lengths differ");
    let indexable = (matrices.len() * each) as u64 <= dsv_compute::INDEX_LIMIT;
    each.is_multiple_of(4) && indexable && fused_parameters(matrices)
}
