//! Linear layers whose three products are in FP8, and are summed in f32.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use dsv_compute::launch::view;

use super::fp8::{Format, quantise};
use super::linear::as_matrix;
use super::product::Product;
use super::products::Products;
use crate::layer::Forward;

/// `a · bᵀ`, from each one's codes and scale.
fn product<'a>(
    [a, a_scale]: [&'a CubeTensor; 2],
    [b, b_scale]: [&'a CubeTensor; 2],
    [a_format, b_format]: [Format; 2],
) -> Product<'a> {
    Product {
        fp8: Some([(a_format, a_scale), (b_format, b_scale)]),
        result: DType::BF16,
        ..Product::new(a, b, [false, true])
    }
}

/// Keeps the transposed `x` and then each weight, each as its codes and its scale.
pub fn forward(x: &CubeTensor, weights: &[CubeTensor], tracked: bool) -> Forward<CubeTensor> {
    let [batch, tokens, _] = x.meta.shape().dims();
    let [_, width] = weights[0].meta.shape().dims();
    let x = quantise(&as_matrix(x), Format::E4M3, [true, tracked]);
    let weights = weights.iter();
    let weights = Vec::from_iter(weights.map(|it| quantise(it, Format::E4M3, [tracked, true])));
    let mut products = Products::default();
    let mut outputs = Vec::new();
    let mut kept = vec![x.transposed.clone(), x.scale.clone()];
    for weight in &weights {
        let transposed = [&weight.transposed, &weight.scale];
        let y = products.run(product([&x.plain, &x.scale], transposed, [Format::E4M3; 2]));
        outputs.push(view(&y, [batch, tokens, width]));
        kept.extend([weight.plain.clone(), weight.scale.clone()]);
    }
    Forward { outputs, kept }
}

pub fn backward(
    kept: &[CubeTensor],
    d_outputs: &[CubeTensor],
    wanted: &[bool],
) -> Vec<Option<CubeTensor>> {
    let [batch, tokens, _] = d_outputs[0].meta.shape().dims();
    let (x, weights) = kept.as_chunks::<2>().0.split_first().expect("x is kept");
    let in_fp8 = |(d, &trains)| quantise(&as_matrix(d), Format::E5M2, [wanted[0], trains]);
    let gradients = Vec::from_iter(d_outputs.iter().zip(&wanted[1..]).map(in_fp8));
    let mut products = Products::default();
    let mut all = vec![None];
    for ((weight, dy), &trains) in weights.iter().zip(&gradients).zip(&wanted[1..]) {
        if wanted[0] {
            let formats = [Format::E5M2, Format::E4M3];
            let dx = products.run(Product {
                addend: all[0].as_ref().map(|earlier| (earlier, 1.0)),
                ..product([&dy.plain, &dy.scale], weight.each_ref(), formats)
            });
            all[0] = Some(dx);
        }
        all.push(trains.then(|| {
            let formats = [Format::E4M3, Format::E5M2];
            products.run(Product {
                result: DType::F32,
                ..product(x.each_ref(), [&dy.transposed, &dy.scale], formats)
            })
        }));
    }
    let inputs = x[0].meta.shape()[0];
    all[0] = all[0].take().map(|dx| view(&dx, [batch, tokens, inputs]));
    all
}
