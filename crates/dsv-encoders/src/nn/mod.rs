//! What the pretrained models share: layers for inference, and the way from a file to a device.

mod conv;
#[cfg(feature = "kernels")]
mod kernels;
mod loader;
mod ops;
mod pixels;
mod resident;
mod transformer;
mod window;

pub(crate) use conv::Conv;
#[cfg(feature = "kernels")]
pub(crate) use kernels::pixel_norm;
pub(crate) use loader::{Loader, Table, identify, parse_config, unsupported};
pub(crate) use ops::{
    Activation, LayerNorm, Linear, attend, attend_heads, download, join, on_gpu, require_length,
    rounded_dtype, upload, working_values,
};
pub(crate) use pixels::{join_frames, scaled_copy};
pub(crate) use resident::Resident;
pub(crate) use transformer::{Block, BlockNames, BlockSizes};
