//! What the pretrained models share: layers for inference, and the way from a file to a device.

mod conv;
mod loader;
mod ops;
mod pixels;
mod resident;
mod taps;
mod transformer;

pub(crate) use conv::Conv;
pub(crate) use loader::{Loader, Table, identify, parse_config, unsupported};
pub(crate) use ops::{
    Activation, LayerNorm, Linear, attend, attend_heads, download, join, on_gpu, require_length,
    rounded_dtype, upload, working_values,
};
pub(crate) use pixels::{join_frames, pixel_norm, scaled_copy};
pub(crate) use resident::Resident;
pub(crate) use transformer::{Block, BlockNames, BlockSizes};
