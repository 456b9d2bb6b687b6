//! Finds captioned clips, decodes them to one size, and keeps their latents in a cache that
//! training streams from. It knows nothing of tensors or models.
//!
//! ```
//! use dsv_data::{Format, Source, check};
//!
//! let format = Format::new("4x32x32".parse()?, 12)?;
//! let clips = check(&Source::Rendered, format, &mut |_| {})?;
//! assert_eq!(clips[0].caption, "a red circle moving left");
//! assert_eq!(clips[0].decode(format)?.rgb().len(), 4 * 32 * 32 * 3);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod atomic;
mod cache;
mod clip;
mod dataset;
mod error;
mod ffmpeg;
mod folder;
mod frames;
mod manifest;
mod output;
mod rendered;
mod source;
mod text;
mod video;
mod webvid;

pub use atomic::{remove_partial_files, write_atomically};
pub use cache::{Cache, Encoder};
pub use clip::Clip;
pub use dataset::{Dataset, Example};
pub use error::{ClipError, Error};
pub use ffmpeg::ffmpeg_version;
pub use output::VideoFile;
pub use source::{Event, Source, check};
pub use text::read_text;
pub use video::{Format, Size, Video};
