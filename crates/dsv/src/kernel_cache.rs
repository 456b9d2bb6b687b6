//! Keeps compiled kernels on disk, so that only the first start on a machine waits for them.

use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use cubecl::records::RecordLevel;

/// Call it before any device is used. A `cubecl.toml` still says where the cache lies.
pub fn install() {
    let mut config = CubeClRuntimeConfig::from_current_dir();
    config.compilation.cache = true;
    config.environment.records.level = RecordLevel::Off;
    // CubeCL's keys leave out NVRTC's version, and a driver refuses the PTX of a newer one.
    if let Some(toolkit) = dsv_compute::toolkit_version() {
        config.environment.name += &format!("-cuda-{toolkit}");
    }
    CubeClRuntimeConfig::set(config.override_from_env());
}
