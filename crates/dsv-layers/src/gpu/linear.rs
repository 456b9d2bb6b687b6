//! Linear layers that read one input. Their f32 weights are rounded to its type.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use dsv_compute::launch::view;

use super::lists::{join, split};
use super::product::Product;
use crate::layer::Forward;

pub fn as_matrix(x: &CubeTensor) -> CubeTensor {
    let [batch, tokens, width] = x.meta.shape().dims();
    view(x, [batch * tokens, width])
}

/// Keeps `x` and the rounded weights.
pub fn forward(x: &CubeTensor, weights: &[CubeTensor]) -> Forward<CubeTensor> {
    let [batch, tokens, _] = x.meta.shape().dims();
    let shape @ [_, width] = weights[0].meta.shape().dims();
    let mut kept = match weights[0].dtype == x.dtype {
        true => weights.to_vec(),
        false => split(&join(weights, x.dtype), shape),
    };
    let rows = as_matrix(x);
    let output = |weight| {
        let product = Product::new(&rows, weight, [false, false]).run();
        view(&product, [batch, tokens, width])
    };
    let outputs = kept.iter().map(output).collect();
    kept.insert(0, x.clone());
    Forward { outputs, kept }
}

/// Each layer's part of the gradient of `x` is added by the next one's product.
pub fn backward(
    x: &CubeTensor,
    weights: &[CubeTensor],
    d_outputs: &[CubeTensor],
    wanted: &[bool],
) -> Vec<Option<CubeTensor>> {
    let rows = as_matrix(x);
    let mut all = vec![None];
    for ((weight, d_output), &trains) in weights.iter().zip(d_outputs).zip(&wanted[1..]) {
        let dy = as_matrix(d_output);
        if wanted[0] {
            let dx = Product {
                addend: all[0].as_ref().map(|earlier| (earlier, 1.0)),
                ..Product::new(&dy, weight, [false, true])
            }
            .run();
            all[0] = Some(dx);
        }
        all.push(trains.then(|| {
            Product {
                result: DType::F32,
                ..Product::new(&rows, &dy, [true, false])
            }
            .run()
        }));
    }
    all[0] = all[0].take().map(|dx| view(&dx, x.meta.shape().clone()));
    all
}
