//! One captioned clip, wherever its frames come from.

use std::fmt;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Take};
use std::ops::Range;
use std::path::{Path, PathBuf};

/// The bytes of a video: a whole file, or a member of a tar.
#[derive(Clone, Debug)]
pub(crate) struct Span {
    pub path: PathBuf,
    pub range: Option<Range<u64>>,
}

impl Span {
    pub fn whole(path: PathBuf) -> Self {
        Self { path, range: None }
    }

    /// The reader's limit is the span's length.
    pub fn open(&self) -> io::Result<Take<File>> {
        let mut file = File::open(&self.path)?;
        let range = self.range.clone().unwrap_or(0..file.metadata()?.len());
        file.seek(SeekFrom::Start(range.start))?;
        Ok(file.take(range.end - range.start))
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Origin {
    Video(Span),
    Still(Span),
    Avif(Span),
    Frames(PathBuf),
    Rendered(usize),
}

impl Origin {
    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::Video(span) | Self::Still(span) | Self::Avif(span) => Some(&span.path),
            Self::Frames(path) => Some(path),
            Self::Rendered(_) => None,
        }
    }
}

/// The times that a manifest's row gives, in seconds or in the video's own frames.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Segment {
    pub start: f64,
    pub end: Option<f64>,
    pub in_frames: bool,
}

/// The stretch of a video that a clip is made from. The default is its start.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Part {
    pub segment: Segment,
    /// Frames at the training rate from the segment's start to this window's.
    pub offset: usize,
}

/// What follows the video's id in the clip's: nothing, `@2-4.5`, `@50f-99f` or `+32`.
impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Segment {
            start,
            end,
            in_frames,
        } = self.segment;
        let unit = if in_frames { "f" } else { "" };
        if self.segment != Segment::default() {
            write!(f, "@{start}{unit}-")?;
            end.map_or(Ok(()), |end| write!(f, "{end}{unit}"))?;
        }
        match self.offset {
            0 => Ok(()),
            offset => write!(f, "+{offset}"),
        }
    }
}

/// A caption and the video that it describes.
#[derive(Clone, Debug)]
pub struct Clip {
    /// Unique within its data set.
    pub id: String,
    /// As it stands in the source.
    pub caption: String,
    pub(crate) origin: Origin,
    pub(crate) part: Part,
}

impl Clip {
    /// The file, tar or frame folder; `None` for a built-in clip.
    pub fn path(&self) -> Option<&Path> {
        self.origin.path()
    }

    /// The id that all parts of one video share.
    pub(crate) fn video_id(&self) -> &str {
        &self.id[..self.id.len() - self.part.to_string().len()]
    }

    /// The window of the same segment that starts so many frames later.
    pub(crate) fn window(&self, offset: usize) -> Self {
        let part = Part {
            offset,
            ..self.part
        };
        Self {
            id: format!("{}{part}", self.video_id()),
            part,
            ..self.clone()
        }
    }
}
