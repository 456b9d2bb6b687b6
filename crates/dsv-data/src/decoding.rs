//! Reads one clip's frames, at the place and the length that suit it.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::clip::{Origin, Segment, Span};
use crate::ffmpeg::{Request, Stream};
use crate::picture::Picture;
use crate::{
    Clip, ClipError, Decoder, Format, Size, Video, Warning, bucket, ffmpeg, frames, rendered,
};

/// A file whose duration is within so many seconds of its row's has been cut to that row.
const CUT_TOLERANCE: f64 = 0.5;

/// What decoding has found out about a clip. The cache keeps it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Facts {
    /// At the training rate, from the clip's start to the end of its segment.
    pub frames: usize,
    /// The video's own frames a second.
    pub rate: Option<f64>,
    /// Whether its pixels may differ from those of version 1.
    pub rendered: bool,
}

impl Decoder {
    /// The start of the clip, upright, cropped about the centre to its bucket's shape and scaled.
    pub fn decode(&self, clip: &Clip) -> Result<Video, ClipError> {
        Ok(self.read(clip)?.0)
    }

    pub(crate) fn read(&self, clip: &Clip) -> Result<(Video, Facts), ClipError> {
        let (size, rgb, facts) = match &clip.origin {
            Origin::Still(_) | Origin::Avif(_) if !self.stills && self.full() > 1 => {
                return Err(ClipError::Unused(
                    "it is a still, and data.stills is false".into(),
                ));
            }
            Origin::Video(span) | Origin::Avif(span) => self.video(span, clip)?,
            Origin::Still(span) => self.pictures(std::slice::from_ref(span), 1)?,
            Origin::Frames(folder) => {
                let (frames, found) = self.frames(folder, clip)?;
                self.pictures(&Vec::from_iter(frames.into_iter().map(Span::whole)), found)?
            }
            Origin::Rendered(index) => {
                let size = self.sizes[0];
                (size, rendered::render(*index, size), Facts::default())
            }
        };
        let format = Format {
            size,
            fps: self.fps,
        };
        Ok((Video { format, rgb }, facts))
    }

    /// The longest length that `found` frames fill. Later windows have the full one.
    fn length(&self, found: usize, clip: &Clip) -> Result<usize, ClipError> {
        let shorter = self
            .lengths
            .iter()
            .copied()
            .filter(|_| clip.part.offset == 0);
        let mut lengths = [self.full()].into_iter().chain(shorter);
        let needed = lengths.clone().last().unwrap_or(1);
        lengths
            .find(|&length| length <= found)
            .ok_or(ClipError::TooShort { found, needed })
    }

    /// A clip's start in seconds, and the most frames from there on, in a file of this `rate` and duration.
    fn place(&self, clip: &Clip, rate: f64, seconds: Option<f64>) -> (f64, usize) {
        let Segment {
            start,
            end,
            in_frames,
        } = clip.part.segment;
        let unit = if in_frames { rate } else { 1.0 };
        let mut start = start / unit;
        let mut length = end.map_or(f64::INFINITY, |end| end / unit - start);
        // Many sets give the times in the original of a file that holds only that stretch.
        let is_cut = |own: f64| start + length > own && (length - own).abs() <= CUT_TOLERANCE;
        if seconds.is_some_and(is_cut) {
            (start, length) = (0.0, f64::INFINITY);
        }
        let fps = f64::from(self.fps);
        let offset = clip.part.offset;
        let frames = (length * fps - 1e-6).ceil() as usize;
        (start + offset as f64 / fps, frames.saturating_sub(offset))
    }

    /// The files that a clip of a frame folder is made from, and how many there are from its start on.
    pub(crate) fn frames(
        &self,
        folder: &Path,
        clip: &Clip,
    ) -> Result<(Vec<PathBuf>, usize), ClipError> {
        let all = frames::list(folder, self.rules).map_err(ClipError::undecodable)?;
        let fps = f64::from(self.fps);
        let (start, most) = self.place(clip, fps, Some(all.len() as f64 / fps));
        let rest = all
            .get((start * fps).round() as usize..)
            .unwrap_or_default();
        let found = rest.len().min(most);
        Ok((rest[..self.length(found, clip)?].to_vec(), found))
    }

    fn pictures(&self, spans: &[Span], frames: usize) -> Result<(Size, Vec<u8>, Facts), ClipError> {
        let mut facts = Facts {
            frames,
            ..Facts::default()
        };
        let mut bucket = None;
        let mut rgb = Vec::new();
        for span in spans {
            let mut picture = Picture::open(span)?;
            if !self.rules.version_1 {
                if picture.is_cut_short() {
                    return Err(ClipError::Truncated(format!(
                        "{} breaks off",
                        span.path.display()
                    )));
                }
                facts.rendered |= picture.flatten();
            }
            let size = bucket.get_or_insert(bucket::nearest(&self.sizes, picture.aspect_ratio()));
            rgb.extend(picture.frame(*size));
        }
        Ok((
            bucket.unwrap_or(self.sizes[0]).with_frames(spans.len()),
            rgb,
            facts,
        ))
    }

    fn video(&self, span: &Span, clip: &Clip) -> Result<(Size, Vec<u8>, Facts), ClipError> {
        let stream = Stream::probe(span, self.timeout)?;
        let is_still = matches!(clip.origin, Origin::Avif(_));
        let fps = f64::from(self.fps);
        let (start, most) = self.place(clip, stream.rate().unwrap_or(fps), stream.seconds());
        let wanted = if is_still {
            1
        } else {
            most.clamp(1, self.full())
        };
        let size = bucket::nearest(&self.sizes, stream.aspect_ratio());
        let rendered = stream.needs_rendering(size) && !self.rules.version_1;
        let request = Request {
            size: size.with_frames(wanted),
            fps: (!is_still).then_some(self.fps),
            start,
            shown: rendered.then_some(&stream),
            timeout: self.timeout,
        };
        let (mut rgb, complaint) = ffmpeg::decode(span, request)?;
        let found = rgb.len() / size.frame_bytes();
        let length = match complaint {
            Some(complaint) if found < wanted => {
                let problem =
                    format!("it ends after {found} of the {wanted} frames needed ({complaint})");
                return Err(ClipError::Truncated(problem));
            }
            Some(complaint) if !self.rules.version_1 => {
                return Err(ClipError::Truncated(format!(
                    "decoding it gave errors ({complaint})"
                )));
            }
            _ if is_still && found == 1 => 1,
            _ => self.length(found, clip)?,
        };
        rgb.truncate(length * size.frame_bytes());
        let left = ((stream.seconds().unwrap_or(0.0) - start) * fps + 1e-3) as usize;
        let facts = Facts {
            frames: if found < self.full() {
                found
            } else {
                left.min(most).max(found)
            },
            rate: stream.rate().filter(|_| !is_still),
            rendered,
        };
        Ok((size.with_frames(length), rgb, facts))
    }

    /// What the user should know of a clip that was decoded to `size`.
    pub(crate) fn warnings(
        &self,
        clip: &Clip,
        size: Size,
        facts: Facts,
    ) -> impl Iterator<Item = Warning> {
        let fps = self.fps;
        let slow = facts.rate.filter(|&rate| rate < 0.98 * f64::from(fps));
        let [length, ..] = size.dims();
        let moves = matches!(clip.origin, Origin::Video(_) | Origin::Frames(_));
        let shortened = Warning::Shortened {
            found: facts.frames,
            length,
            full: self.full(),
            fps,
        };
        let shortened = (moves && length < self.full()).then_some(shortened);
        slow.map(|rate| Warning::Repeated { rate, fps })
            .into_iter()
            .chain(shortened)
    }

    /// The windows after the first, which is `clip`.
    pub(crate) fn later_windows(&self, clip: &Clip, facts: Facts) -> Vec<Clip> {
        let count = (facts.frames / self.full()).min(self.windows);
        Vec::from_iter((1..count).map(|index| clip.window(index * (facts.frames / count))))
    }

    /// The whole file's duration.
    pub(crate) fn seconds(&self, origin: &Origin) -> Result<f64, ClipError> {
        let frames = match origin {
            Origin::Video(span) => return ffmpeg::seconds(span, self.timeout),
            Origin::Still(_) | Origin::Avif(_) => 0,
            Origin::Frames(folder) => frames::list(folder, self.rules)
                .map_err(ClipError::undecodable)?
                .len(),
            Origin::Rendered(_) => self.full(),
        };
        Ok(frames as f64 / f64::from(self.fps))
    }
}
