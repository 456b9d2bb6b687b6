//! One message for a full GPU. Burn's operations cannot return an error, so it arrives as the error
//! of a later read or as a panic, and only its text tells what it is.

use std::panic;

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

/// Ends the program on such a panic. Other panics stay as they are.
pub fn install() {
    let usual = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        let Some(message) = panic.payload_as_str().and_then(explain) else {
            return usual(panic);
        };
        crate::fail(&anyhow::anyhow!(message))
    }));
}
