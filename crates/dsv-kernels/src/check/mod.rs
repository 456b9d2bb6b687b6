//! A numerical self-check of the kernels on one device, against plain f64 implementations.
//!
//! The output, dQ, dK and dV each pass when their largest error is at most twice that of a plain
//! implementation in the path's own precision, plus a floor of 1e-5 in f32 and 1e-4 in bf16. Where
//! queries outnumber keys, the floor grows with the square root of their ratio. A second run
//! must give the same bits, which catches races.

mod attention;
mod large;
mod outcome;
mod reference;
mod scoring;
#[cfg(test)]
mod tests;

use burn::tensor::Device;
pub use dsv_compute::check::Depth;

use crate::KernelPath;
pub use outcome::Outcome;

/// Every path that [`run`] checks on this device.
pub fn paths(device: &Device) -> Vec<KernelPath> {
    KernelPath::available(device).to_vec()
}

/// Runs the cases, and reports each as it ends.
pub fn run(device: &Device, depth: Depth, mut report: impl FnMut(Outcome)) {
    let paths = KernelPath::available(device);
    if depth == Depth::Large {
        for &path in paths {
            large::many_jobs(device, path, &mut report);
            large::many_elements(device, path, &mut report);
            if path == KernelPath::Mma {
                large::many_scores(device, path, &mut report);
            }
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
