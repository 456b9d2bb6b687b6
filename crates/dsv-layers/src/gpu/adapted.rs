//! A linear layer with a LoRA adapter. The adapter is merged for the products with the weight, and
//! gets its gradients from thin products, so the weight's own gradient is never formed.

use std::slice::from_ref;

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use dsv_compute::launch::{empty, view};

use super::linear::{self, as_matrix};
use super::lists::join;
use super::product::Product;
use crate::layer::Forward;

/// Keeps `x`, the merged weight, and the two factors in the type of `x`.
pub fn forward(
    [x, weight, a, b]: [&CubeTensor; 4],
    scale: f32,
    computed: bool,
) -> Forward<CubeTensor> {
    let [a, b] = [a, b].map(|it| view(&join(from_ref(it), x.dtype), it.meta.shape().clone()));
    let merged = Product {
        scale,
        ..Product::new(&a, &b, [false; 2]).plus(weight, 1.0)
    }
    .run();
    let [batch, tokens, _] = x.meta.shape().dims();
    let outputs = match computed {
        true => linear::forward(x, from_ref(&merged)).outputs,
        false => vec![empty(x, [batch, tokens, merged.meta.shape()[1]], x.dtype)],
    };
    let kept = vec![x.clone(), merged, a, b];
    Forward { outputs, kept }
}

/// `dA = xᵀ (dy Bᵀ)` and `dB = (x A)ᵀ dy`, each times `scale`.
pub fn backward(
    [x, merged, a, b]: [&CubeTensor; 4],
    scale: f32,
    d_output: &CubeTensor,
    wanted: &[bool],
) -> Vec<Option<CubeTensor>> {
    let mut all = linear::backward(x, from_ref(merged), from_ref(d_output), &[wanted[0], false]);
    let [x, dy] = [x, d_output].map(as_matrix);
    let before_b = Product::new(&dy, b, [false, true]).run();
    let after_a = Product::new(&x, a, [false; 2]).run();
    all.extend([[&x, &before_b], [&after_a, &dy]].map(|[left, right]| {
        Some(
            Product {
                scale,
                result: DType::F32,
                ..Product::new(left, right, [true, false])
            }
            .run(),
        )
    }));
    all
}
