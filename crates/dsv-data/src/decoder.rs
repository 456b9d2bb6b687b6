//! Brings a clip to the training frame rate and to the size of its bucket.

use std::time::Duration;

use crate::clip::Origin;
use crate::{
    Aspect, Clip, ClipError, Error, Format, Size, Video, bucket, ffmpeg, frames, rendered,
};

/// How clips are decoded.
#[derive(Clone, Debug)]
pub struct Decoder {
    pub(crate) fps: u32,
    sizes: Vec<Size>,
    timeout: Duration,
}

impl Decoder {
    /// Crops every clip to the one size, and allows FFmpeg two minutes for each.
    pub fn new(format: Format) -> Self {
        Self {
            fps: format.fps,
            sizes: vec![format.size],
            timeout: Duration::from_secs(120),
        }
    }

    /// Adds a bucket for each of up to 8 aspect ratios that differs from those before it. Its area
    /// is at most the size's, and its sides are multiples of `unit`.
    pub fn with_aspects(self, aspects: &[Aspect], unit: usize) -> Result<Self, Error> {
        let sizes = bucket::sizes(self.sizes[0], aspects, unit)?;
        Ok(Self { sizes, ..self })
    }

    /// Skips a clip on which one call of FFmpeg takes longer.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The buckets. The first is the format's own size.
    pub fn sizes(&self) -> &[Size] {
        &self.sizes
    }

    /// The bucket of a clip of this shape.
    pub fn size_for(&self, aspect: Aspect) -> Size {
        bucket::nearest(&self.sizes, aspect.ratio())
    }

    /// The start of the clip, upright, cropped about the centre to its bucket's shape and scaled.
    pub fn decode(&self, clip: &Clip) -> Result<Video, ClipError> {
        let size = self.bucket(&clip.origin)?;
        let fps = self.fps;
        let format = Format { size, fps };
        let rgb = match &clip.origin {
            Origin::Video(span) => ffmpeg::decode(span, format, self.timeout)?,
            Origin::Frames(folder) => frames::decode(folder, size)?,
            Origin::Rendered(index) => rendered::render(*index, size),
        };
        Ok(Video { format, rgb })
    }

    fn bucket(&self, origin: &Origin) -> Result<Size, ClipError> {
        let ratio = match origin {
            Origin::Video(span) if self.sizes.len() > 1 => {
                ffmpeg::aspect_ratio(span, self.timeout)?
            }
            Origin::Frames(folder) if self.sizes.len() > 1 => {
                frames::aspect_ratio(folder, self.sizes[0])?
            }
            _ => return Ok(self.sizes[0]),
        };
        Ok(bucket::nearest(&self.sizes, ratio))
    }

    /// The whole clip's duration.
    pub(crate) fn seconds(&self, origin: &Origin) -> Result<f64, ClipError> {
        let frames = match origin {
            Origin::Video(span) => return ffmpeg::seconds(span, self.timeout),
            Origin::Frames(folder) => frames::list(folder).map_err(ClipError::undecodable)?.len(),
            Origin::Rendered(_) => self.sizes[0].dims()[0],
        };
        Ok(frames as f64 / f64::from(self.fps))
    }
}
