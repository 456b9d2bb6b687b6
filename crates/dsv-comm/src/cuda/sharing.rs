//! Which ranks share a host or a GPU, and what NCCL must be told about that.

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
        self.count_equal(&name)
    }

    fn count_equal(&self, own: &[u8]) -> Result<usize, Error> {
        let all = self.all_gather_bytes(own)?;
        Ok(all.iter().filter(|theirs| *theirs == own).count())
    }
}

/// Keeps a run on one host on loopback. NCCL refuses two ranks on one GPU, unless it takes them for
/// different hosts. Variables that the user has set stay as they are.
pub(super) fn configure_nccl(all: &Group, device: &Device) -> Result<(), Error> {
    let mut variables = Vec::new();
    if all.count_equal(&host())? == all.ranks() {
        variables.push(("NCCL_SOCKET_IFNAME", "lo".to_owned()));
    }
    if all.sharers(device)? > 1 {
        variables.push(("NCCL_HOSTID", format!("dsv-rank-{}", all.rank())));
        variables.push(("NCCL_IB_DISABLE", "1".to_owned()));
    }
    for (name, value) in variables {
        if std::env::var_os(name).is_none() {
            // SAFETY: NCCL takes these settings in no other way. Rust's readers of the environment
            // hold its lock, and `use_cuda` asks that no foreign code is reading it meanwhile.
            unsafe { std::env::set_var(name, value) };
        }
    }
    Ok(())
}
