//! Keeps compiled kernels on disk, so that only the first start on a machine waits for them.

use std::fs::{self, File, TryLockError};
use std::path::Path;

use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use cubecl::environment::file_name;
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
    let mut config = config.override_from_env();
    if let Some((name, lock)) = claim(&config.environment.path.root(), &config.environment.name) {
        config.environment.name = name;
        std::mem::forget(lock);
    }
    CubeClRuntimeConfig::set(config);
}

/// The first of `name`, `name-1` and so on that no other process uses, with its lock. CubeCL moves an
/// entry to a new key in several steps, and drops a launch if another process takes it in between.
fn claim(folder: &Path, name: &str) -> Option<(String, File)> {
    fs::create_dir_all(folder).ok()?;
    let further = (1..).map(|number| format!("{name}-{number}"));
    for name in std::iter::once(name.to_owned()).chain(further) {
        let lock = File::create(folder.join(file_name(&name) + ".lock")).ok()?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {}
            locked => return locked.ok().map(|()| (name, lock)),
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cache_has_one_user_at_a_time_and_is_used_again() {
        let folder = tempfile::tempdir().unwrap();
        let claim = || claim(&folder.path().join("new"), "kernels").unwrap();
        let [first, second, third] = [claim(), claim(), claim()];
        assert_eq!(
            [&first.0, &second.0, &third.0],
            ["kernels", "kernels-1", "kernels-2"]
        );
        drop(second);
        assert_eq!(claim().0, "kernels-1");
    }
}
