//! Linear layers whose three products are in FP8, and the feed-forward layer made of two of them.

use std::slice::from_ref;

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use dsv_compute::launch::view;

use super::fp8::{Quantised, quantise, quantise_gelu, quantise_gelu_gradient};
use super::linear::as_matrix;
use super::product::Product;
use crate::layer::Forward;

/// `a · bᵀ`, from each one's codes and scale.
fn product<'a>(
    [a, a_scale]: [&'a CubeTensor; 2],
    [b, b_scale]: [&'a CubeTensor; 2],
) -> Product<'a> {
    Product {
        fp8: Some([a_scale, b_scale]),
        result: DType::BF16,
        ..Product::new(a, b, [false, true])
    }
}

/// The matrix `x` with the batch and the tokens of `like` as its first two axes.
fn by_token(x: &CubeTensor, like: &CubeTensor) -> CubeTensor {
    let [batch, tokens, _] = like.meta.shape().dims();
    view(x, [batch, tokens, x.meta.shape()[1]])
}

/// Gives matrices, and keeps the transposed `x` and then each weight, each as its codes and its scale.
fn outputs(x: Quantised, weights: &[CubeTensor], tracked: bool) -> Forward<CubeTensor> {
    let weights = Vec::from_iter(weights.iter().map(|it| quantise(it, [tracked, true])));
    let mut outputs = Vec::new();
    let mut kept = vec![x.transposed, x.scale.clone()];
    for weight in weights {
        let transposed = [&weight.transposed, &weight.scale];
        outputs.push(product([&x.plain, &x.scale], transposed).run());
        kept.extend([weight.plain, weight.scale]);
    }
    Forward { outputs, kept }
}

/// The gradients of `x`, as a matrix, and of the weights.
fn gradients(kept: &[CubeTensor], d: &[Quantised], wanted: &[bool]) -> Vec<Option<CubeTensor>> {
    let (x, weights) = kept.as_chunks::<2>().0.split_first().expect("x is kept");
    let mut all = vec![None];
    for ((weight, dy), &trains) in weights.iter().zip(d).zip(&wanted[1..]) {
        if wanted[0] {
            let dx = Product {
                addend: all[0].as_ref().map(|earlier| (earlier, 1.0)),
                ..product([&dy.plain, &dy.scale], weight.each_ref())
            }
            .run();
            all[0] = Some(dx);
        }
        all.push(trains.then(|| {
            Product {
                result: DType::F32,
                ..product(x.each_ref(), [&dy.transposed, &dy.scale])
            }
            .run()
        }));
    }
    all
}

pub fn forward(x: &CubeTensor, weights: &[CubeTensor], tracked: bool) -> Forward<CubeTensor> {
    let Forward { outputs, kept } =
        outputs(quantise(&as_matrix(x), [true, tracked]), weights, tracked);
    let outputs = outputs.iter().map(|y| by_token(y, x)).collect();
    Forward { outputs, kept }
}

pub fn backward(
    kept: &[CubeTensor],
    d_outputs: &[CubeTensor],
    wanted: &[bool],
) -> Vec<Option<CubeTensor>> {
    let in_fp8 = |(d, &trains)| quantise(&as_matrix(d), [wanted[0], trains]);
    let d = Vec::from_iter(d_outputs.iter().zip(&wanted[1..]).map(in_fp8));
    let mut all = gradients(kept, &d, wanted);
    all[0] = all[0].take().map(|dx| by_token(&dx, &d_outputs[0]));
    all
}

/// `gelu(x · up + bias) · down`. It keeps the first product and the bias, then what each layer keeps.
pub fn feed_forward([x, up, down, bias]: [&CubeTensor; 4], tracked: bool) -> Forward<CubeTensor> {
    let layouts = [true, tracked];
    let first = outputs(quantise(&as_matrix(x), layouts), from_ref(up), tracked);
    let hidden = quantise_gelu(&first.outputs[0], bias, layouts);
    let second = outputs(hidden, from_ref(down), tracked);
    Forward {
        outputs: vec![by_token(&second.outputs[0], x)],
        kept: [first.outputs, vec![bias.clone()], first.kept, second.kept].concat(),
    }
}

pub fn feed_forward_backward(
    [y, bias]: [&CubeTensor; 2],
    kept: &[CubeTensor],
    d_output: &CubeTensor,
    wanted: &[bool],
) -> Vec<Option<CubeTensor>> {
    let (first, second) = kept.split_at(kept.len() / 2);
    let d = quantise(&as_matrix(d_output), [true, wanted[2]]);
    let mut later = gradients(second, &[d], &[true, wanted[2]]);
    let d_hidden = later.remove(0).expect("it was wanted");
    let (dy, d_bias) = quantise_gelu_gradient([&d_hidden, y, bias], [wanted[0], wanted[1]]);
    let mut all = gradients(first, &[dy], wanted);
    all[0] = all[0].take().map(|dx| by_token(&dx, d_output));
    [all, later, vec![Some(d_bias)]].concat()
}
