//! CubeCL panics when a part of the CUDA toolkit is missing, so callers look first.

/// The part of the CUDA toolkit that kernels are compiled with, if this host lacks one.
pub fn missing_cuda_part() -> Option<&'static str> {
    // SAFETY: this only tries to load NVIDIA's library.
    if !unsafe { cudarc::nvrtc::sys::is_culib_present() } {
        return Some("libnvrtc.so is not on the library path");
    }
    let root = cubecl::cuda::install::cuda_path();
    let has_headers = root.is_some_and(|root| root.join("include/cuda_runtime.h").is_file());
    (!has_headers)
        .then_some("cuda_runtime.h is in no include folder of CUDA_PATH or /usr/local/cuda")
}
