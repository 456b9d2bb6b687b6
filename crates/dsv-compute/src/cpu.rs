//! The values of the CPU's tensors, and f32 math that vectorises.

use burn::tensor::TensorData;
use burn_flex::FlexTensor;

/// Independent sums and maxima that a row loop keeps, so that it vectorises.
pub const LANES: usize = 16;

/// `values` in row-major order.
pub fn tensor<const D: usize>(values: Vec<f32>, shape: [usize; D]) -> FlexTensor {
    FlexTensor::from_data(TensorData::new(values, shape))
}

/// The elements of a tensor that `to_contiguous` returned.
pub fn values<E: burn::tensor::Element + bytemuck::Pod>(x: &FlexTensor) -> &[E] {
    x.as_slice()
        .expect("a contiguous tensor of the path's type")
}

/// `e^x` to within 2 units in the last place, without branches. Below -80 it is exactly 0, which
/// keeps slow subnormal numbers out of the products.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    const ROUNDER: f32 = 12_582_912.0; // 1.5 * 2^23: a sum with it keeps no fraction.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    let rounded = x * std::f32::consts::LOG2_E + ROUNDER;
    let power = rounded - ROUNDER;
    let rest = x - power * LN_2_HIGH - power * LN_2_LOW;
    let mut series = 1.0 / 5040.0;
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series * rest + 1.0 / factorial;
    }
    let two_to_power = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < -80.0 {
        0.0
    } else {
        series * two_to_power
    }
}

/// The sum of `term` over the pairs of `a` and `b`.
#[inline(always)]
pub fn sum_of(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut lanes = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        (0..LANES).for_each(|lane| lanes[lane] += term(a[lane], b[lane]));
    }
    let rest = a_rest.iter().zip(b_rest).map(|(&a, &b)| term(a, b));
    for half in [8, 4, 2, 1] {
        (0..half).for_each(|lane| lanes[lane] += lanes[lane + half]);
    }
    rest.fold(lanes[0], |sum, term| sum + term)
}

/// Compiles `work`, and all that is inlined into it, for the widest vectors that the processor has.
#[inline(always)]
pub fn vectorised<T>(work: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(work)
}

#[cfg(test)]
mod tests {
    #[test]
    fn exp_is_within_two_units_in_the_last_place() {
        for step in -80_000..80_000 {
            let x = step as f32 / 1000.0;
            let error = (f64::from(super::exp(x)) / f64::from(x).exp() - 1.0).abs();
            assert!(
                error < 2.0 * f64::from(f32::EPSILON),
                "e^{x} is off by {error}"
            );
        }
        assert_eq!(super::exp(f32::NEG_INFINITY), 0.0);
        assert!(super::exp(f32::NAN).is_nan());
    }
}
