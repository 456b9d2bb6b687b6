//! What the self-checks of the kernels and of the layers share.

use burn::tensor::{DType, Device, Tensor, TensorData};
use dsv_random::Key;

/// How much to check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Depth {
    /// A few cases, for slow devices.
    Quick,
    /// Ragged lengths, every unit, group and head dimension, large logits, empty selections, ties.
    Full,
    /// Only the cases that fill a GPU: hundreds of groups, and tensors of more than 2^31 elements
    /// where the device has the memory.
    Large,
}

/// What was seen, in words, whether it passed or not.
pub type Verdict = Result<String, String>;

/// Normal values with this standard deviation.
pub fn normals(key: Key, len: usize, scale: f32) -> Vec<f32> {
    (0..len as u64)
        .map(|index| scale * key.normal(index))
        .collect()
}

/// The nearest bf16 value.
pub fn to_bf16(x: f32) -> f32 {
    half::bf16::from_f32(x).to_f32()
}

/// `values` as `dtype` holds them.
pub fn rounded(values: Vec<f32>, dtype: DType) -> Vec<f32> {
    if dtype == DType::BF16 {
        values.into_iter().map(to_bf16).collect()
    } else {
        values
    }
}

/// A tensor of `values`.
pub fn upload(values: &[f32], shape: [usize; 4], device: &Device, dtype: DType) -> Tensor<4> {
    Tensor::from_data(
        TensorData::new(values.to_vec(), shape).convert_dtype(dtype),
        (device, dtype),
    )
}

/// A tensor's values, or why the device failed.
pub fn download<const D: usize>(tensor: Tensor<D>) -> Result<Vec<f64>, String> {
    // A failed kernel is an error here, where reading the bytes would panic.
    tensor.device().sync().map_err(|error| error.to_string())?;
    let data = tensor.try_into_data().map_err(|error| error.to_string())?;
    Ok(data.iter().collect())
}

/// The largest difference; infinite if any is NaN.
pub fn largest_error(got: &[f64], expected: &[f64]) -> f64 {
    assert_eq!(got.len(), expected.len());
    let errors = got.iter().zip(expected).map(|(a, b)| (a - b).abs());
    errors.fold(0.0, |worst, error| {
        if error.is_nan() {
            f64::INFINITY
        } else {
            worst.max(error)
        }
    })
}
