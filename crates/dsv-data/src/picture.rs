//! Decodes a still or one frame of a folder, without FFmpeg.

use std::io::{BufReader, Cursor, Read};

use image::codecs::gif::GifDecoder;
use image::imageops::FilterType;
use image::{AnimationDecoder, DynamicImage, ImageDecoder, ImageReader, ImageResult};

use crate::clip::Span;
use crate::{ClipError, Error, Size};

/// The largest file of one picture.
const MAX_BYTES: u64 = 1 << 29;

/// An upright picture, and whether its file breaks off.
pub(crate) struct Picture(DynamicImage, bool);

impl Picture {
    pub fn open(span: &Span) -> Result<Self, ClipError> {
        let open = || {
            let mut bytes = Vec::new();
            span.open()?.take(MAX_BYTES).read_to_end(&mut bytes)?;
            let reader = ImageReader::new(Cursor::new(&bytes)).with_guessed_format()?;
            let mut decoder = reader.into_decoder()?;
            image::Limits::default().reserve(decoder.total_bytes())?;
            let orientation = decoder.orientation()?;
            let mut image = DynamicImage::from_decoder(decoder)?;
            image.apply_orientation(orientation);
            ImageResult::Ok(Self(image, is_cut_jpeg(&bytes)))
        };
        open().map_err(|error| ClipError::undecodable(Error::file(&span.path, error)))
    }

    pub fn is_cut_short(&self) -> bool {
        self.1
    }

    pub fn aspect_ratio(&self) -> f64 {
        f64::from(self.0.width()) / f64::from(self.0.height())
    }

    /// Puts the picture on black, so that colours under transparent pixels do not show. Returns
    /// whether there were any.
    pub fn flatten(&mut self) -> bool {
        if !self.0.color().has_alpha() {
            return false;
        }
        let mut rgba = self.0.to_rgba8();
        if rgba.pixels().all(|pixel| pixel[3] == u8::MAX) {
            return false;
        }
        for pixel in rgba.pixels_mut() {
            let alpha = u16::from(pixel[3]);
            pixel.0 = pixel
                .0
                .map(|value| ((u16::from(value) * alpha + 127) / 255) as u8);
        }
        self.0 = rgba.into();
        true
    }

    /// One frame of `size`, cropped about the centre.
    pub fn frame(&self, size: Size) -> Vec<u8> {
        let image = &self.0;
        // Cropping comes first, so that a long thin image is never scaled up whole.
        let [_, height, width] = size.dims().map(|side| side as u32);
        let scale =
            (image.width() as f64 / width as f64).min(image.height() as f64 / height as f64);
        let [crop_width, crop_height] =
            [width, height].map(|side| (side as f64 * scale).round().max(1.0) as u32);
        let left = (image.width() - crop_width) / 2;
        let top = (image.height() - crop_height) / 2;
        let cropped = image
            .crop_imm(left, top, crop_width, crop_height)
            .into_rgb8();
        image::imageops::resize(&cropped, width, height, FilterType::CatmullRom).into_raw()
    }
}

/// Whether a GIF holds exactly one frame.
pub(crate) fn is_still_gif(span: &Span) -> bool {
    let frames = || {
        let mut decoder = GifDecoder::new(BufReader::new(span.open()?))?;
        decoder.set_limits(image::Limits::default())?;
        ImageResult::Ok(decoder.into_frames().take(2).count())
    };
    frames().is_ok_and(|count| count == 1)
}

/// The decoder fills what a JPEG lacks with grey, and reports nothing.
fn is_cut_jpeg(bytes: &[u8]) -> bool {
    // A thumbnail's end lies inside a segment, so those before the first scan are stepped over.
    let Some(mut rest) = bytes.strip_prefix(&[0xff, 0xd8]) else {
        return false;
    };
    while let [0xff, 0xc0..=0xcf | 0xdb..=0xfe, high, low, ..] = *rest {
        let length = usize::from(u16::from_be_bytes([high, low]));
        rest = rest.get(2 + length..).unwrap_or_default();
    }
    !rest.windows(2).any(|pair| pair == [0xff, 0xd9])
}
