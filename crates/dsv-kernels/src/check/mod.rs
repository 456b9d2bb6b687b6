//! A numerical self-check of the kernels on one device, against plain f64 implementations.
//!
//! The output, dQ, dK and dV each pass when their largest error is at most twice that of a plain
//! implementation in the path's own precision, plus a floor of 1e-5 in f32 and 1e-4 in bf16. Where
//! queries outnumber keys, the floor grows with the square root of their ratio. A second run
//! must give the same bits, which catches races. The fused layers are held to their plain form.

mod attention;
mod large;
mod layers;
mod reference;
mod scoring;
#[cfg(test)]
mod tests;

use burn::tensor::{DType, Device, Tensor, TensorData};
use dsv_random::Key;

use crate::KernelPath;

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

/// The result of one case on one path.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The case.
    pub name: String,
    /// The path that ran it.
    pub path: KernelPath,
    /// Whether every error was within its bound.
    pub passed: bool,
    /// The errors, or what went wrong.
    pub detail: String,
}

impl Outcome {
    fn new(name: impl ToString, path: KernelPath, verdict: Verdict) -> Self {
        let passed = verdict.is_ok();
        Self {
            name: name.to_string(),
            path,
            passed,
            detail: verdict.unwrap_or_else(|failure| failure),
        }
    }
}

/// What was seen, in words, whether it passed or not.
type Verdict = Result<String, String>;

/// Every path that [`run`] checks on this device.
pub fn paths(device: &Device) -> Vec<KernelPath> {
    KernelPath::available(device).to_vec()
}

/// Runs the cases, and reports each as it ends.
pub fn run(device: &Device, depth: Depth, mut report: impl FnMut(Outcome)) {
    let paths = KernelPath::available(device);
    check_layers(device, depth, &mut report);
    if depth == Depth::Large {
        for &path in paths {
            large::many_jobs(device, path, &mut report);
            large::many_elements(device, path, &mut report);
        }
        return;
    }
    let count = if depth == Depth::Quick { 3 } else { usize::MAX };
    for case in attention::cases().into_iter().take(count) {
        for &path in paths {
            report(Outcome::new(case, path, case.check(device, path)));
        }
    }
    for case in scoring::cases().into_iter().take(count) {
        // Hopper selects with the `mma` path's kernel.
        for &path in paths.iter().filter(|&&path| path != KernelPath::Hopper) {
            report(Outcome::new(case, path, case.check(device, path)));
        }
    }
}

/// In each type that the device's paths compute in.
fn check_layers(device: &Device, depth: Depth, report: &mut impl FnMut(Outcome)) {
    let shapes = match depth {
        Depth::Quick => 0..1,
        Depth::Full => 0..2,
        Depth::Large => 2..3,
    };
    let mut paths = paths(device);
    paths.dedup_by_key(|path| path.dtype());
    for case in layers::cases(shapes) {
        for &path in &paths {
            report(Outcome::new(case, path, case.check(device, path.dtype())));
        }
    }
}

fn normals(key: Key, len: usize, scale: f32) -> Vec<f32> {
    (0..len as u64)
        .map(|index| scale * key.normal(index))
        .collect()
}

fn to_bf16(x: f32) -> f32 {
    half::bf16::from_f32(x).to_f32()
}

fn rounded(values: Vec<f32>, dtype: DType) -> Vec<f32> {
    if dtype == DType::BF16 {
        values.into_iter().map(to_bf16).collect()
    } else {
        values
    }
}

fn upload(values: &[f32], shape: [usize; 4], device: &Device, dtype: DType) -> Tensor<4> {
    Tensor::from_data(
        TensorData::new(values.to_vec(), shape).convert_dtype(dtype),
        (device, dtype),
    )
}

fn download<const D: usize>(tensor: Tensor<D>) -> Result<Vec<f64>, String> {
    // A failed kernel is an error here, where reading the bytes would panic.
    tensor.device().sync().map_err(|error| error.to_string())?;
    let data = tensor.try_into_data().map_err(|error| error.to_string())?;
    Ok(data.iter().collect())
}

/// The largest difference; infinite if any is NaN.
fn largest_error(got: &[f64], expected: &[f64]) -> f64 {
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
