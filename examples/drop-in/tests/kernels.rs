//! The kernels' self-check under fusion. It guards against a result whose shape or type differs from
//! what fusion was told, and it reaches the operations that the example does not use.

use burn::prelude::*;
use dsv_kernels::check::{self, Depth};

fn main() {
    let device = if std::env::args().any(|arg| arg.ends_with("cuda")) {
        Device::cuda(0)
    } else {
        Device::wgpu(DeviceKind::DefaultDevice)
    };
    let mut failures = 0;
    check::run(&device, Depth::Quick, |outcome| {
        let verdict = if outcome.passed { "ok" } else { "FAILED" };
        println!(
            "{verdict}: {}, {}: {}",
            outcome.name, outcome.path, outcome.detail
        );
        failures += usize::from(!outcome.passed);
    });
    assert_eq!(failures, 0, "cases failed");
}
