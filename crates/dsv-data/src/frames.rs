//! Decodes a folder of numbered PNG or JPEG frames, without FFmpeg.

use std::path::{Path, PathBuf};

use image::imageops::FilterType;
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageReader, ImageResult};

use crate::files::{entries, has_extension};
use crate::{ClipError, Error, Size};

/// The frames in order of the last number in each name, so `9.png` precedes `10.png`.
pub(crate) fn list(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let number = |path: &Path| {
        let stem = path.file_stem()?.to_string_lossy();
        stem.rsplit(|c: char| !c.is_ascii_digit())
            .find(|run| !run.is_empty())?
            .parse::<u64>()
            .ok()
    };
    let images = entries(folder)?
        .into_iter()
        .filter(|path| has_extension(path, &["png", "jpg", "jpeg"]));
    let mut frames: Vec<_> = images
        .filter_map(|path| Some((number(&path)?, path)))
        .collect();
    frames.sort();
    Ok(frames.into_iter().map(|(_, path)| path).collect())
}

/// The frames that a clip of `size` is made from.
pub(crate) fn first(folder: &Path, size: Size) -> Result<Vec<PathBuf>, ClipError> {
    let mut frames = list(folder).map_err(ClipError::undecodable)?;
    let [needed, ..] = size.dims();
    if frames.len() < needed {
        return Err(ClipError::TooShort {
            found: frames.len(),
            needed,
        });
    }
    frames.truncate(needed);
    Ok(frames)
}

/// The first frame's width over its height, once it is upright.
pub(crate) fn aspect_ratio(folder: &Path, size: Size) -> Result<f64, ClipError> {
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    let path = &first(folder, size)?[0];
    let measure = || {
        let mut decoder = open(path)?;
        let (width, height) = decoder.dimensions();
        let ratio = f64::from(width) / f64::from(height);
        ImageResult::Ok(match decoder.orientation()? {
            Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH => ratio.recip(),
            _ => ratio,
        })
    };
    measure().map_err(|error| ClipError::undecodable(Error::file(path, error)))
}

fn open(path: &Path) -> ImageResult<impl ImageDecoder + use<>> {
    ImageReader::open(path)?
        .with_guessed_format()?
        .into_decoder()
}

pub(crate) fn decode(folder: &Path, size: Size) -> Result<Vec<u8>, ClipError> {
    let mut rgb = Vec::with_capacity(size.bytes());
    for path in first(folder, size)? {
        let frame = frame(&path, size).map_err(|error| Error::file(&path, error));
        rgb.extend(frame.map_err(ClipError::undecodable)?);
    }
    Ok(rgb)
}

fn frame(path: &Path, size: Size) -> ImageResult<Vec<u8>> {
    let mut decoder = open(path)?;
    image::Limits::default().reserve(decoder.total_bytes())?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);

    // Cropping comes first, so that a long thin image is never scaled up whole.
    let [_, height, width] = size.dims().map(|side| side as u32);
    let scale = (image.width() as f64 / width as f64).min(image.height() as f64 / height as f64);
    let [crop_width, crop_height] =
        [width, height].map(|side| (side as f64 * scale).round().max(1.0) as u32);
    let left = (image.width() - crop_width) / 2;
    let top = (image.height() - crop_height) / 2;
    let cropped = image
        .crop_imm(left, top, crop_width, crop_height)
        .into_rgb8();
    Ok(image::imageops::resize(&cropped, width, height, FilterType::CatmullRom).into_raw())
}
