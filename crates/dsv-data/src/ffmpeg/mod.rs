//! Runs FFmpeg's programs under a time limit, and writes MP4 with them.

mod colour;
mod input;
mod probe;
mod read;
mod screen;

use std::ffi::OsString;
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

pub(crate) use probe::{Stream, seconds};
pub(crate) use read::{Request, decode};
use wait_timeout::ChildExt;

use crate::{Error, Video};

const WRITE_TIMEOUT: Duration = Duration::from_secs(600);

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

fn quiet(program: &str) -> Command {
    let mut command = Command::new(program);
    command
        .args(["-v", "error"])
        .stdin(Stdio::null())
        .stdout(Stdio::null());
    command
}

fn ffmpeg() -> Command {
    let mut command = quiet("ffmpeg");
    command.arg("-nostdin");
    command
}

/// With `file:` before it, no path is taken for an option or a URL.
fn file_url(path: &Path) -> OsString {
    let mut url = OsString::from("file:");
    url.push(path);
    url
}

/// Runs to the end or to the time limit. Either inner result holds the program's first complaint.
fn run(command: &mut Command, timeout: Duration) -> io::Result<Result<Option<String>, String>> {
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
    let mut bytes = Vec::new();
    log.rewind()?;
    log.take(1 << 16).read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    let complaint = text.lines().find(|line| !is_harmless(line)).map(|line| {
        // Drops the prefix "[mov,mp4 @ 0x5581]", whose address differs from run to run.
        let message = line.rsplit_once("] ").filter(|_| line.starts_with('['));
        message.map_or(line, |(_, message)| message).to_owned()
    });
    Ok(match complaint {
        _ if status.success() => Ok(complaint),
        Some(complaint) => Err(complaint),
        None => Err(format!("FFmpeg ended with {status}")),
    })
}

/// Complaints about sound, which is not decoded, and about the times of raw frames, which have none.
fn is_harmless(line: &str) -> bool {
    const OTHERS: [&str; 9] = [
        "aac", "ac3", "eac3", "mp2", "mp3", "opus", "vorbis", "pcm_", "rawvideo",
    ];
    let source = line.strip_prefix('[').unwrap_or_default();
    OTHERS.iter().any(|name| source.starts_with(name)) || line.contains("Last message repeated")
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
    run(command.arg(file_url(path)), WRITE_TIMEOUT)?
        .map(drop)
        .map_err(io::Error::other)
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
