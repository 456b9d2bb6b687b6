//! One message for a GPU that is full or has failed. Burn's operations cannot return an error, so it
//! arrives as the error of a later read or as a panic, and only its text tells what it is.

use std::{panic, thread};

/// How the names of CubeCL's threads begin. After a panic they drop the launch and go on.
const DEVICE_THREADS: [&str; 2] = ["DSD-", "DSU-"];

/// In the words of CubeCL, of the CUDA driver, and of cuBLASLt.
const SIGNS: [&str; 3] = [
    "out of device memory",
    "CUDA_ERROR_OUT_OF_MEMORY",
    "CUBLAS_STATUS_ALLOC_FAILED",
];

pub fn explain(cause: &str) -> Option<&'static str> {
    SIGNS.iter().any(|sign| cause.contains(sign)).then_some(
        "the GPU ran out of memory; plan with less by --set train.memory_gib=GIB, choose a smaller \
         --size, or end other programs that use it",
    )
}

/// Ends the program on such a panic, and on any that loses a launch, unless the command only `checks`
/// the devices. Other panics stay as they are.
pub fn install(checks: bool) {
    let usual = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        let cause = panic.payload_as_str().unwrap_or_default();
        let thread = thread::current();
        let name = thread.name().unwrap_or_default();
        let loses_a_launch = DEVICE_THREADS.iter().any(|it| name.starts_with(it));
        match explain(cause) {
            Some(message) => crate::fail(&anyhow::anyhow!(message)),
            None if loses_a_launch && !checks => crate::fail(&anyhow::anyhow!(
                "the GPU's runtime failed: {}; check it with dsv doctor, or use --device cpu",
                cause.lines().next().unwrap_or_default()
            )),
            None => usual(panic),
        }
    }));
}
