//! What stops a job ([`Error`]), and what only rules out one clip ([`ClipError`]).

use std::io;
use std::path::{Path, PathBuf};

/// A failure that ends reading or writing data.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A path that the user gave does not exist.
    #[error("{} does not exist; check the path", .0.display())]
    Missing(PathBuf),
    /// A file could not be read, written or understood.
    #[error("{}: {problem}", path.display())]
    File {
        /// The file or folder.
        path: PathBuf,
        /// The cause and, where there is one, the fix.
        problem: String,
    },
    /// A size, frame rate or share is out of range.
    #[error("{0}")]
    Invalid(String),
    /// FFmpeg is needed and could not be started.
    #[error(
        "video files need FFmpeg, which could not be started ({0}); install it \
         (apt-get install ffmpeg), or use frame folders and GIF output, which do not need it"
    )]
    NoFfmpeg(String),
    /// Every clip was skipped.
    #[error("no usable clip: {0}")]
    NoClips(String),
    /// More than the allowed share of the clips are bad.
    #[error("too many bad clips: {0}")]
    TooManyBad(String),
    /// The encoder refused a clip.
    #[error("encoding failed: {0}")]
    Encoder(String),
}

impl Error {
    pub(crate) fn file(path: &Path, problem: impl ToString) -> Self {
        Self::File {
            path: path.to_owned(),
            problem: problem.to_string(),
        }
    }

    /// For `map_err`: names the path that an I/O call failed on.
    pub(crate) fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| match error.kind() {
            io::ErrorKind::NotFound => Self::Missing(path.to_owned()),
            _ => Self::file(path, error),
        }
    }
}

/// Why one clip cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ClipError {
    /// The manifest names a video that is not there.
    #[error("no video file at {}", .0.display())]
    NoFile(PathBuf),
    /// The caption is absent or blank.
    #[error("no caption: {0}")]
    NoCaption(String),
    /// The manifest's row is malformed.
    #[error("bad row: {0}")]
    BadRow(String),
    /// An earlier clip has the same id.
    #[error("an earlier clip has the same id")]
    Duplicate,
    /// The file holds the error page of a failed download.
    #[error("the file is an HTML page, not a video")]
    Html,
    /// The file holds only sound or other streams.
    #[error("the file has no video stream")]
    NoVideoStream,
    /// The clip ends before the wanted number of frames.
    #[error("too short: {found} of the {needed} frames needed, counted at data.fps")]
    TooShort {
        /// Frames that the clip has at the training frame rate.
        found: usize,
        /// Frames in the training size.
        needed: usize,
    },
    /// The file breaks off, or is damaged before the wanted number of frames.
    #[error("truncated or damaged: {0}")]
    Truncated(String),
    /// The video's frames have more than 2^26 pixels.
    #[error("its frames are over the limit of 8192 x 8192 pixels; scale the video down")]
    TooLarge,
    /// The decoder failed or ran out of time.
    #[error("cannot be decoded: {0}")]
    Undecodable(String),
    /// The file is no clip of this data set, which is no fault of it.
    #[error("not used: {0}")]
    Unused(String),
    /// The fault is not this clip's, so the others would fail too.
    #[error(transparent)]
    Fatal(#[from] Error),
}

impl ClipError {
    /// Words to follow a count of such clips.
    pub(crate) fn kind(&self) -> &'static str {
        match self {
            Self::NoFile(_) => "with no video file",
            Self::NoCaption(_) => "with no caption",
            Self::BadRow(_) => "with a bad row",
            Self::Duplicate => "repeated",
            Self::Html => "holding HTML",
            Self::NoVideoStream => "with no video stream",
            Self::TooShort { .. } => "too short",
            Self::Truncated(_) => "truncated or damaged",
            Self::Unused(_) => "not used",
            Self::TooLarge => "too large",
            Self::Undecodable(_) | Self::Fatal(_) => "undecodable",
        }
    }

    pub(crate) fn undecodable(cause: impl ToString) -> Self {
        Self::Undecodable(cause.to_string())
    }
}

/// Why a clip that is used may not be what its owner expects.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Warning {
    /// The text may be garbled.
    #[error(
        "its text is neither Unicode nor known to be in data.encoding, so it may be garbled; set data.encoding, such as gbk, shift_jis or windows-1252"
    )]
    Encoding,
    /// The video is slower than the training rate.
    #[error("it has {rate} frames a second, so frames are repeated to reach data.fps = {fps}", rate = (rate * 100.0).round() / 100.0)]
    #[non_exhaustive]
    Repeated {
        /// The video's own rate.
        rate: f64,
        /// The training rate.
        fps: u32,
    },
    /// The clip trains at less than the full length.
    #[error(
        "too short for {full} frames: it has {found} frames at data.fps = {fps}, and trains at {length}"
    )]
    #[non_exhaustive]
    Shortened {
        /// Frames that it has at the training rate.
        found: usize,
        /// Frames of its bucket.
        length: usize,
        /// Frames of the training size.
        full: usize,
        /// The training rate.
        fps: u32,
    },
    /// The model sees only the caption's start.
    #[error("its caption is cut to text.tokens = {0}")]
    CaptionCut(usize),
}

impl Warning {
    /// Words to follow a count of such warnings.
    pub(crate) fn kind(&self) -> &'static str {
        match self {
            Self::Encoding => "with text that is not Unicode",
            Self::Repeated { .. } => "with repeated frames",
            Self::Shortened { .. } => "at a shorter length",
            Self::CaptionCut(_) => "with a cut caption",
        }
    }
}
