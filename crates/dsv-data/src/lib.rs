//! Finds captioned clips, decodes them to a few sizes, and keeps their encodings in a cache that
//! training streams from. It knows nothing of tensors or models.
//!
//! ```
//! use dsv_data::{Decoder, Format, Source, check};
//!
//! let decoder = Decoder::new(Format::new("4x32x32".parse()?, 12)?);
//! let (clip, _size) = &check(&Source::rendered(), &decoder, &mut |_| {})?[0];
//! assert_eq!(clip.caption, "a red circle moving left");
//! assert_eq!(decoder.decode(clip)?.rgb().len(), 4 * 32 * 32 * 3);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod bucket;
mod cache;
mod clip;
mod dataset;
mod decoder;
mod decoding;
mod error;
mod ffmpeg;
mod files;
mod frames;
mod layout;
mod manifest;
mod output;
mod picture;
mod rendered;
mod rules;
mod source;
mod subset;
mod tally;
mod text;
mod video;

pub use bucket::Aspect;
pub use cache::{Cache, Encoder};
pub use clip::Clip;
pub use dataset::{Dataset, Example};
pub use decoder::Decoder;
pub use error::{ClipError, Error, Warning};
pub use ffmpeg::ffmpeg_version;
pub use manifest::Columns;
pub use output::VideoFile;
pub use rules::Rules;
pub use source::{Event, Source, check};
pub use subset::Subset;
pub use text::read_text;
pub use video::{Format, Size, Video};
