//! Writes a video as GIF or MP4.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use gif::{DisposalMethod, Encoder, Frame, Repeat};
use rayon::prelude::*;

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
    let [_, height, width] = video.format.size.dims().map(u16::try_from);
    let (Ok(height), Ok(width)) = (height, width) else {
        return Err(io::Error::other("a GIF's sides are at most 65535 pixels"));
    };
    // GIF counts hundredths of a second. Rounding each frame's end keeps the total time right.
    let end = |frames: usize| (frames as f64 * 100.0 / f64::from(video.format.fps)).round() as u32;
    let pictures = video.rgb.par_chunks(video.format.size.frame_bytes());
    let frames = pictures.enumerate().map(|(index, rgb)| {
        let mut frame = Frame::from_rgb_speed(width, height, rgb, GIF_SPEED);
        frame.delay = (end(index + 1) - end(index)).try_into().unwrap_or(u16::MAX);
        frame.dispose = DisposalMethod::Background;
        frame.make_lzw_pre_encoded();
        frame
    });
    let file = BufWriter::new(File::create(path)?);
    let write = || {
        let mut encoder = Encoder::new(file, width, height, &[])?;
        encoder.set_repeat(Repeat::Infinite)?;
        for frame in frames.collect::<Vec<_>>() {
            encoder.write_lzw_pre_encoded_frame(&frame)?;
        }
        encoder.into_inner()
    };
    write().map_err(io::Error::other)?.flush()
}
