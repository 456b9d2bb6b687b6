//! Which ranks share a host or a GPU.

use std::collections::BTreeSet;
use std::env;

use burn::backend::DispatchDevice;
use burn::tensor::Device;
use cudarc::driver::CudaContext;

use super::failed;
use crate::{Error, Group};

/// Differs between hosts. Where the system does not say, all ranks count as one host.
pub(super) fn host() -> Vec<u8> {
    std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

impl Group {
    /// How many ranks, with this one, compute on the same `device`. All ranks call it.
    pub fn sharers(&self, device: &Device) -> Result<usize, Error> {
        let own = identity(device)?;
        let all = self.all_gather_bytes(&own)?;
        Ok(all.iter().filter(|theirs| **theirs == own).count())
    }

    /// NCCL refuses two ranks on one GPU, unless `NCCL_HOSTID` tells them apart.
    pub(super) fn suits_nccl(&self, device: &Device) -> Result<bool, Error> {
        let mut name = identity(device)?;
        name.extend(env::var("NCCL_HOSTID").unwrap_or_default().bytes());
        let all = self.all_gather_bytes(&name)?;
        Ok(BTreeSet::from_iter(&all).len() == all.len())
    }
}

/// Differs between any two GPUs, and for other devices between hosts.
fn identity(device: &Device) -> Result<Vec<u8>, Error> {
    let mut name = host();
    let device = device.clone().without_autodiff();
    if let DispatchDevice::Cube(cubecl::Device::Cuda(gpu)) = device.as_dispatch() {
        let uuid = CudaContext::new(gpu.index).and_then(|context| context.uuid());
        name.extend(
            uuid.map_err(failed("identifying the GPU"))?
                .bytes
                .map(|it| it as u8),
        );
    }
    Ok(name)
}
