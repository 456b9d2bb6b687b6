//! Gives one file, and nothing else, to `ffprobe` or `ffmpeg`.

use std::ffi::OsString;
use std::io::{self, Read, Seek};
use std::process::Command;
use std::time::Duration;

use super::screen::screen;
use super::{file_url, run};
use crate::clip::Span;
use crate::{ClipError, Error};

/// The oldest FFmpeg that is tested.
const OLDEST: &str = "4.0";
/// Containers that hold their own data. Playlists, which name other files and URLs, are left out.
const CONTAINERS: &str = "mov,matroska,avi,mpeg,mpegts,flv,ogg,asf,gif,mxf,dv,yuv4mpegpipe";
/// 8,192 x 8,192 pixels in a source frame.
const MAX_PIXELS: &str = "67108864";

/// Runs `command` on the span and on nothing else. Returns its output and its first complaint.
pub(super) fn read(
    mut command: Command,
    span: &Span,
    args: &[&str],
    timeout: Duration,
) -> Result<(Vec<u8>, Option<String>), ClipError> {
    screen(span)?;
    let mut url = OsString::new();
    if let Some(range) = &span.range {
        url.push(format!(
            "subfile,,start,{},end,{},,:",
            range.start, range.end
        ));
    }
    url.push(file_url(&span.path));
    command
        .args([
            "-protocol_whitelist",
            "file,subfile",
            "-format_whitelist",
            CONTAINERS,
        ])
        .args(["-max_pixels", MAX_PIXELS, "-threads", "1", "-i"])
        .arg(url)
        .args(args);

    let mut bytes = Vec::new();
    let scratch = std::env::temp_dir();
    let unusable =
        |error: io::Error| Error::file(&scratch, format!("cannot hold decoded frames: {error}"));
    let mut output = tempfile::tempfile().map_err(unusable)?;
    command.stdout(output.try_clone().map_err(unusable)?);
    let outcome = run(&mut command, timeout).map_err(|error| {
        Error::NoFfmpeg(format!("{}: {error}", command.get_program().display()))
    })?;
    output
        .rewind()
        .and_then(|()| output.read_to_end(&mut bytes))
        .map_err(unusable)?;
    match outcome {
        Ok(Some(message)) | Err(message) if message.contains("max pixel count") => {
            Err(ClipError::TooLarge)
        }
        Err(message) if lacks_option(&message) => {
            let problem = format!("{message}; it must be version {OLDEST} or later");
            Err(Error::NoFfmpeg(problem).into())
        }
        Err(message) if message.contains("matches no streams") => Err(ClipError::NoVideoStream),
        Err(message) => Err(ClipError::Undecodable(message)),
        Ok(complaint) => Ok((bytes, complaint)),
    }
}

/// How `ffmpeg` and `ffprobe` refuse an option that their version lacks.
fn lacks_option(message: &str) -> bool {
    message.starts_with("Unrecognized option") || message.ends_with("Option not found")
}
