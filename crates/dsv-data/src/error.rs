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
    #[error("too short: {found} of the {needed} frames needed")]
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
            Self::Truncated(_) => "truncated",
            Self::TooLarge => "too large",
            Self::Undecodable(_) | Self::Fatal(_) => "undecodable",
        }
    }

    pub(crate) fn undecodable(cause: impl ToString) -> Self {
        Self::Undecodable(cause.to_string())
    }
}
