//! The CUDA driver and toolkit of this host. CubeCL panics when a part is missing or too old, so
//! callers look first.

use std::fmt;

use cudarc::{driver, nvrtc};

/// The first with `wgmma` and tensor maps.
const OLDEST: Version = Version(12, 0);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Version(i32, i32);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// The newest CUDA that the driver supports.
fn driver_version() -> Option<Version> {
    let mut version = 0;
    // SAFETY: the first call only tries to load NVIDIA's library, and the second writes one integer.
    let found = unsafe {
        driver::sys::is_culib_present()
            && driver::sys::cuDriverGetVersion(&raw mut version)
                .result()
                .is_ok()
    };
    found.then_some(Version(version / 1000, version % 1000 / 10))
}

fn nvrtc_version() -> Option<Version> {
    let mut version = Version(0, 0);
    // SAFETY: the first call only tries to load NVIDIA's library, and the second writes two integers.
    let found = unsafe {
        nvrtc::sys::is_culib_present()
            && nvrtc::sys::nvrtcVersion(&raw mut version.0, &raw mut version.1)
                .result()
                .is_ok()
    };
    found.then_some(version)
}

/// The version of NVRTC, such as `13.0`, where there is a driver for it to serve.
pub fn toolkit_version() -> Option<String> {
    driver_version()?;
    Some(nvrtc_version()?.to_string())
}

/// The versions of the driver and the toolkit in words, or why they cannot run kernels.
pub fn cuda_versions() -> Result<String, String> {
    let needed = format!("CUDA {OLDEST} or later is needed");
    let driver = driver_version().ok_or(format!(
        "libcuda.so was not found; NVIDIA's driver for {needed}"
    ))?;
    let toolkit = nvrtc_version().ok_or(format!(
        "libnvrtc.so is not on the library path; the toolkit of {needed}"
    ))?;
    if toolkit.min(driver) < OLDEST {
        return Err(format!(
            "the driver is for CUDA {driver} and NVRTC is {toolkit}, but {needed}"
        ));
    } else if driver.0 < toolkit.0 {
        // The driver assembles what NVRTC writes, and refuses a newer dialect than its own.
        return Err(format!(
            "NVRTC is of CUDA {toolkit}, but the driver supports only {driver}; update the driver, or use the toolkit of CUDA {driver}"
        ));
    }
    let root = cubecl::cuda::install::cuda_path();
    if !root.is_some_and(|root| root.join("include/cuda_runtime.h").is_file()) {
        return Err(
            "the toolkit's cuda_runtime.h is in no include folder of CUDA_PATH or /usr/local/cuda"
                .into(),
        );
    }
    Ok(format!(
        "toolkit {toolkit}, driver for {driver}; {needed}, with a driver as new as the toolkit"
    ))
}
