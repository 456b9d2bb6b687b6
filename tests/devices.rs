//! The GPUs that tests may use. Without one, a test says that it skips, or fails if
//! `DSV_REQUIRE_WGPU` or `DSV_REQUIRE_CUDA` is set.

use std::io::Write;

use burn::cubecl;
use burn::tensor::{Device, DeviceKind};

fn optional(name: &str, present: bool, device: fn() -> Device) -> Option<Device> {
    if !present {
        let required = format!("DSV_REQUIRE_{}", name.to_uppercase());
        assert!(
            std::env::var_os(&required).is_none(),
            "{required} is set, but there is no {name} device"
        );
        let thread = std::thread::current();
        let test = thread.name().unwrap_or("a test");
        // Past the harness's capture, so that a skip is never silent.
        let _ = writeln!(std::io::stderr(), "SKIPPED {test}: no {name} device");
    }
    present.then(device)
}

pub fn wgpu() -> Option<Device> {
    let present = cubecl::Device::wgpu(cubecl::wgpu::WgpuDeviceKind::DefaultDevice).is_ok();
    optional("wgpu", present, || Device::wgpu(DeviceKind::DefaultDevice))
}

pub fn cuda() -> Option<Device> {
    optional("CUDA", cubecl::Device::cuda(0).is_ok(), || Device::cuda(0))
}
