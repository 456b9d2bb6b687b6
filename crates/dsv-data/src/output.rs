//! Writes a video as GIF or MP4.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use image::codecs::gif::{GifEncoder, Repeat};
use image::{Delay, Frame, RgbaImage};

use crate::files::has_extension;
use crate::{Error, Video, ffmpeg, ffmpeg_version};

/// The colour quantiser looks at one pixel in this many.
const GIF_SPEED: i32 = 5;

/// A place to write a video, checked before the work of making one.
#[derive(Clone, Debug)]
pub struct VideoFile(PathBuf);

impl VideoFile {
    /// Accepts a `.gif`, or an `.mp4` when FFmpeg is installed.
    pub fn new(path: &Path) -> Result<Self, Error> {
        if path.is_dir() || !has_extension(path, &["gif", "mp4"]) {
            return Err(Error::file(path, "name a file that ends in .gif or .mp4"));
        }
        if has_extension(path, &["mp4"]) {
            ffmpeg_version()?;
        }
        Ok(Self(path.to_owned()))
    }

    /// Writes the video at its frame rate, replacing the file only once it is whole.
    pub fn write(&self, video: &Video) -> Result<(), Error> {
        let write = if has_extension(&self.0, &["mp4"]) {
            ffmpeg::write_mp4
        } else {
            write_gif
        };
        dsv_common::write_atomically(&self.0, |partial| write(video, partial))
            .map_err(|error| Error::file(&self.0, error.to_string()))
    }
}

fn write_gif(video: &Video, path: &Path) -> io::Result<()> {
    let [_, height, width] = video.format.size.dims();
    // GIF counts hundredths of a second. Rounding each frame's end keeps the total time right.
    let end = |frames: usize| (frames as f64 * 100.0 / f64::from(video.format.fps)).round() as u32;
    let frames = video
        .rgb
        .chunks(video.format.size.frame_bytes())
        .enumerate()
        .map(|(index, rgb)| {
            let image = RgbaImage::from_fn(width as u32, height as u32, |x, y| {
                let at = (y as usize * width + x as usize) * 3;
                [rgb[at], rgb[at + 1], rgb[at + 2], u8::MAX].into()
            });
            let delay = Delay::from_numer_denom_ms((end(index + 1) - end(index)) * 10, 1);
            Frame::from_parts(image, 0, 0, delay)
        });
    let mut file = BufWriter::new(File::create(path)?);
    let mut encoder = GifEncoder::new_with_speed(&mut file, GIF_SPEED);
    encoder
        .set_repeat(Repeat::Infinite)
        .map_err(io::Error::other)?;
    encoder.encode_frames(frames).map_err(io::Error::other)?;
    drop(encoder);
    file.flush()
}
