//! Finds devices, and makes sure that the chosen one works before anything rests on it.

use std::fmt;
use std::panic::{self, AssertUnwindSafe};

use burn::tensor::{DType, Device, DeviceKind, DeviceType, Tensor};
use dsv_attention::AttentionConfig;
use serde::{Deserialize, Serialize};

use crate::Error;

/// The `device` setting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DeviceChoice {
    /// CUDA if present, else a GPU through wgpu, else the CPU.
    #[default]
    Auto,
    /// The processor.
    Cpu,
    /// An NVIDIA GPU.
    Cuda,
    /// A Vulkan, Metal or DirectX adapter, a software one if there is no other.
    Wgpu,
}

/// A device that exists.
pub(crate) struct ComputeDevice {
    pub device: Device,
    pub kind: DeviceChoice,
    /// A wgpu adapter that is emulated on the processor.
    pub software: bool,
    /// The ranks that compute on it.
    pub sharers: usize,
}

impl DeviceChoice {
    /// Every device of this kind, best first. Later kinds are not touched until they are reached.
    pub(crate) fn all(self) -> impl Iterator<Item = ComputeDevice> {
        let kinds = [Self::Cuda, Self::Wgpu, Self::Cpu].into_iter();
        kinds
            .filter(move |&kind| self == Self::Auto || self == kind)
            .flat_map(|kind| {
                let devices = match kind {
                    Self::Cuda => Device::enumerate(DeviceType::Cuda).into_vec(),
                    Self::Wgpu => quietly(|| Device::enumerate(DeviceType::Wgpu).into_vec())
                        .unwrap_or_default(),
                    _ => vec![Device::flex()],
                };
                let found = |device| ComputeDevice {
                    software: device == Device::wgpu(DeviceKind::Cpu),
                    device,
                    kind,
                    sharers: 1,
                };
                let mut found: Vec<_> = devices.into_iter().map(found).collect();
                found.sort_by_key(|found| found.software);
                found
            })
    }

    /// The best device; on CUDA, the ranks of a host take its GPUs in turn.
    pub(crate) fn open(self, local_rank: usize) -> Result<ComputeDevice, Error> {
        let found = self
            .all()
            .find(|found| self != Self::Auto || !found.software);
        let mut found = found.ok_or_else(|| self.absent())?;
        if found.kind == Self::Cuda {
            let mut gpus: Vec<_> = Self::Cuda.all().collect();
            found = gpus.swap_remove(local_rank % gpus.len());
        }
        found.probe()?;
        Ok(found)
    }

    pub(crate) fn absent(self) -> Error {
        let (what, driver) = match self {
            Self::Cuda => ("CUDA device", "NVIDIA's driver"),
            _ => ("wgpu adapter", "a Vulkan driver"),
        };
        Error::Device(format!(
            "no {what} was found; install {driver}, or use --device cpu"
        ))
    }
}

impl ComputeDevice {
    /// The type of the model's activations.
    pub fn dtype(&self, config: &AttentionConfig) -> DType {
        match config.tensor_cores {
            true => dsv_attention::kernel_path(&self.device).dtype(),
            false => DType::F32,
        }
    }

    /// Runs one kernel, which on CUDA also shows that the run-time compiler is installed.
    pub fn probe(&self) -> Result<(), Error> {
        let sum = || (Tensor::<1>::from_floats([1.0], &self.device) + 1.0).try_into_scalar::<f32>();
        let cause = match quietly(sum) {
            Ok(Ok(2.0)) => return Ok(()),
            Ok(Ok(wrong)) => format!("1 + 1 gave {wrong}"),
            Ok(Err(error)) => error.to_string(),
            Err(cause) => cause,
        };
        let cause = cause.lines().next().unwrap_or_default();
        let needs = match self.kind {
            DeviceChoice::Cuda => "CUDA needs the toolkit's NVRTC library and headers",
            _ => "check its driver",
        };
        Err(Error::Device(format!(
            "the GPU cannot run a kernel ({cause}); {needs}, or use --device cpu"
        )))
    }
}

impl fmt::Display for ComputeDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self
            .device
            .identity()
            .map(|identity| identity.name)
            .unwrap_or_default();
        match self.kind {
            DeviceChoice::Cuda => write!(f, "cuda ({name})"),
            DeviceChoice::Wgpu if self.software => write!(f, "wgpu ({name}, software)"),
            DeviceChoice::Wgpu => write!(f, "wgpu ({name})"),
            _ => write!(f, "cpu"),
        }
    }
}

/// The GPU runtimes panic when a driver or library is missing. This returns the panic's message.
fn quietly<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    // The hook belongs to the process, so two threads must not swap it at once.
    static HOOK: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _held = HOOK.lock();
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    panic::set_hook(hook);
    result.map_err(|payload| match payload.downcast::<String>() {
        Ok(message) => *message,
        Err(payload) => payload
            .downcast_ref::<&str>()
            .map_or("it panicked", |message| message)
            .to_owned(),
    })
}

/// Copies a tensor to the host, which waits for the device.
pub(crate) fn read<const D: usize>(tensor: Tensor<D>) -> Result<Vec<f32>, Error> {
    tensor
        .try_into_vec_as()
        .map_err(|error| Error::Device(format!("the device failed: {error}")))
}
