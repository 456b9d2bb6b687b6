//! Measures and decodes a video with `ffprobe` and `ffmpeg`.

use std::ffi::OsString;
use std::io::{self, Read, Seek};
use std::process::Command;
use std::time::Duration;

use serde_json::Value;

use super::screen::screen;
use super::{ffmpeg, file_url, quiet, run};
use crate::clip::Span;
use crate::{ClipError, Error, Format};

/// Containers that hold their own data. Playlists, which name other files and URLs, are left out.
const CONTAINERS: &str = "mov,matroska,avi,mpeg,mpegts,flv,ogg,asf,gif";
/// 8,192 x 8,192 pixels in a source frame.
const MAX_PIXELS: &str = "67108864";

/// Runs `command` on the span and on nothing else. Returns its output and its first complaint.
fn read(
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
        Err(message) if message.contains("matches no streams") => Err(ClipError::NoVideoStream),
        Err(message) => Err(ClipError::Undecodable(message)),
        Ok(complaint) => Ok((bytes, complaint)),
    }
}

/// ffprobe's `entries` for the first video stream that is not cover art.
fn probe(span: &Span, entries: &str, timeout: Duration) -> Result<Value, ClipError> {
    let args = [
        "-select_streams",
        "V:0",
        "-show_entries",
        entries,
        "-of",
        "json",
    ];
    let (json, _) = read(quiet("ffprobe"), span, &args, timeout)?;
    let found: Value = serde_json::from_slice(&json).map_err(ClipError::undecodable)?;
    if found["streams"][0].is_null() {
        return Err(ClipError::NoVideoStream);
    }
    Ok(found)
}

/// Width over height as a player shows it: with the pixels' own aspect, and rotated.
pub(crate) fn aspect_ratio(span: &Span, timeout: Duration) -> Result<f64, ClipError> {
    let found = probe(
        span,
        "stream=width,height,sample_aspect_ratio:stream_side_data=rotation",
        timeout,
    )?;
    let stream = &found["streams"][0];
    let [width, height] =
        ["width", "height"].map(|side| stream[side].as_f64().unwrap_or(1.0).max(1.0));
    let pixel = stream["sample_aspect_ratio"].as_str().and_then(|text| {
        let (across, down) = text.split_once(':')?;
        Some(across.parse::<f64>().ok()? / down.parse::<f64>().ok()?)
            .filter(|ratio| ratio.is_normal())
    });
    let ratio = width / height * pixel.unwrap_or(1.0);
    let mut sides = stream["side_data_list"].as_array().into_iter().flatten();
    let turned = sides.any(|side| {
        side["rotation"]
            .as_i64()
            .is_some_and(|degrees| degrees.rem_euclid(180) == 90)
    });
    Ok(if turned { ratio.recip() } else { ratio })
}

pub(crate) fn seconds(span: &Span, timeout: Duration) -> Result<f64, ClipError> {
    let number = |value: &Value| value.as_str()?.parse::<f64>().ok();
    let found = probe(span, "stream=index,duration:format=duration", timeout)?;
    if let Some(stated) =
        number(&found["streams"][0]["duration"]).or(number(&found["format"]["duration"]))
    {
        return Ok(stated);
    }
    // A recording that was streamed to disk has no duration in its header.
    let found = probe(span, "stream=index:packet=pts_time", timeout)?;
    let packets = found["packets"].as_array().into_iter().flatten();
    let times = packets.filter_map(|packet| number(&packet["pts_time"]));
    let (first, last) = times.fold((f64::MAX, f64::MIN), |(first, last), time| {
        (first.min(time), last.max(time))
    });
    Ok((last - first).max(0.0))
}

/// The clip's first frames, picked by time, cropped about the centre and scaled.
pub(crate) fn decode(span: &Span, format: Format, timeout: Duration) -> Result<Vec<u8>, ClipError> {
    let fps = format.fps;
    let [needed, height, width] = format.size.dims();
    // Cropping comes first, so that a long thin video is never scaled up whole.
    let filters = format!(
        "setpts=PTS-STARTPTS,fps={fps},\
         crop=w='clip(round(ih*{width}/{height}/sar),1,iw)':h='clip(round(iw*sar*{height}/{width}),1,ih)':exact=1,\
         scale={width}:{height}:flags=bicubic+accurate_rnd+full_chroma_int,format=rgb24"
    );
    let frames = needed.to_string();
    let args = [
        "-map",
        "0:V:0",
        "-vf",
        &filters,
        "-frames:v",
        &frames,
        "-f",
        "rawvideo",
        "pipe:1",
    ];
    let (rgb, complaint) = read(ffmpeg(), span, &args, timeout)?;
    let found = rgb.len() / format.size.frame_bytes();
    match complaint {
        _ if rgb.len() == format.size.bytes() => Ok(rgb),
        Some(complaint) => Err(ClipError::Truncated(format!(
            "it ends after {found} of the {needed} frames needed ({complaint})"
        ))),
        None => Err(ClipError::TooShort { found, needed }),
    }
}
