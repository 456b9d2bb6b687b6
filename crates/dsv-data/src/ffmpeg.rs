//! Runs the `ffmpeg` program to decode video files and to write MP4.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use wait_timeout::ChildExt;

use crate::{ClipError, Error, Format, Video};

const TIMEOUT: Duration = Duration::from_secs(120);
/// Containers that hold their own data. Playlists, which name other files and URLs, are left out.
const CONTAINERS: &str = "mov,matroska,avi,mpeg,mpegts,flv,ogg,asf,gif";
/// 8,192 x 8,192 pixels in a source frame.
const MAX_PIXELS: &str = "67108864";

/// FFmpeg's version, or why it cannot be started.
pub fn ffmpeg_version() -> Result<String, Error> {
    let output = Command::new("ffmpeg").arg("-version").output();
    let output = output.map_err(|error| Error::NoFfmpeg(error.to_string()))?;
    let text = String::from_utf8_lossy(&output.stdout);
    Ok(text
        .split_whitespace()
        .nth(2)
        .unwrap_or("of unknown version")
        .to_owned())
}

fn ffmpeg() -> Command {
    let mut command = Command::new("ffmpeg");
    command
        .args(["-nostdin", "-v", "error"])
        .stdin(Stdio::null())
        .stdout(Stdio::null());
    command
}

/// With `file:` before it, no path is taken for an option or a URL.
fn file_url(path: &Path) -> OsString {
    let mut url = OsString::from("file:");
    url.push(path);
    url
}

/// Runs to the end or to the time limit. The inner error is what the program complained of.
fn run(command: &mut Command, timeout: Duration) -> io::Result<Result<(), String>> {
    let mut log = tempfile::tempfile()?;
    let mut child = command.stderr(log.try_clone()?).spawn()?;
    let Some(status) = child.wait_timeout(timeout)? else {
        child.kill()?;
        child.wait()?;
        return Ok(Err(format!(
            "FFmpeg did not finish within {} s",
            timeout.as_secs()
        )));
    };
    if status.success() {
        return Ok(Ok(()));
    }
    let mut bytes = Vec::new();
    log.rewind()?;
    log.take(4096).read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    let Some(line) = text.lines().next() else {
        return Ok(Err(format!("FFmpeg ended with {status}")));
    };
    // Drops the prefix "[mov,mp4 @ 0x5581]", whose address differs from run to run.
    let message = line
        .strip_prefix('[')
        .and_then(|rest| rest.split_once("] "));
    Ok(Err(message.map_or(line, |(_, message)| message).to_owned()))
}

fn check_start(path: &Path) -> Result<(), ClipError> {
    let mut start = Vec::new();
    let file = File::open(path).map_err(ClipError::undecodable)?;
    file.take(512)
        .read_to_end(&mut start)
        .map_err(ClipError::undecodable)?;
    let text = String::from_utf8_lossy(&start).to_lowercase();
    if start.is_empty() {
        Err(ClipError::undecodable("the file is empty"))
    } else if text
        .trim_start_matches(['\u{feff}', ' ', '\t', '\r', '\n'])
        .starts_with('<')
    {
        Err(ClipError::Html)
    } else {
        Ok(())
    }
}

/// The clip's first frames, picked by time, scaled to cover the size and cropped about the centre.
pub(crate) fn decode(path: &Path, format: Format) -> Result<Vec<u8>, ClipError> {
    check_start(path)?;
    let (fps, [needed, height, width]) = (format.fps, format.size.dims());
    let filters = format!(
        "setpts=PTS-STARTPTS,fps={fps},\
         scale=w='max({width},round({height}*dar))':h='max({height},round({width}/dar))',\
         format=rgb24,crop={width}:{height}"
    );
    let mut command = ffmpeg();
    command.args([
        "-protocol_whitelist",
        "file",
        "-format_whitelist",
        CONTAINERS,
    ]);
    command
        .args(["-max_pixels", MAX_PIXELS, "-threads", "1", "-i"])
        .arg(file_url(path));
    command.args([
        "-map",
        "0:v:0",
        "-vf",
        &filters,
        "-frames:v",
        &needed.to_string(),
    ]);
    command.args(["-f", "rawvideo", "pipe:1"]);

    let mut rgb = Vec::new();
    let mut attempt = || {
        let mut output = tempfile::tempfile()?;
        let outcome = run(command.stdout(output.try_clone()?), TIMEOUT)?;
        output.rewind()?;
        output.read_to_end(&mut rgb)?;
        io::Result::Ok(outcome)
    };
    match attempt().map_err(|error| Error::NoFfmpeg(error.to_string()))? {
        Err(message) if message.contains("matches no streams") => Err(ClipError::NoVideoStream),
        Err(message) => Err(ClipError::Undecodable(message)),
        Ok(()) if rgb.len() == format.size.bytes() => Ok(rgb),
        Ok(()) => Err(ClipError::TooShort {
            found: rgb.len() / format.size.frame_bytes(),
            needed,
        }),
    }
}

pub(crate) fn write_mp4(video: &Video, path: &Path) -> io::Result<()> {
    let mut input = tempfile::tempfile()?;
    input.write_all(&video.rgb)?;
    input.rewind()?;
    let [_, height, width] = video.format.size.dims();
    let mut command = ffmpeg();
    command.args([
        "-f",
        "rawvideo",
        "-pix_fmt",
        "rgb24",
        "-s",
        &format!("{width}x{height}"),
    ]);
    command
        .args(["-r", &video.format.fps.to_string(), "-i", "pipe:0"])
        .stdin(input);
    // Players need 4:2:0, and that needs even sides.
    command.args([
        "-vf",
        "pad=ceil(iw/2)*2:ceil(ih/2)*2",
        "-pix_fmt",
        "yuv420p",
        "-f",
        "mp4",
    ]);
    run(command.arg(file_url(path)), TIMEOUT * 5)?.map_err(io::Error::other)
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_program_that_hangs_is_stopped() {
        let outcome = run(Command::new("sleep").arg("600"), Duration::from_millis(20)).unwrap();
        assert!(outcome.unwrap_err().contains("did not finish"));
    }
}
