//! Decodes frames with `ffmpeg`.

use std::time::Duration;

use super::input::read;
use super::{Stream, ffmpeg};
use crate::clip::Span;
use crate::{ClipError, Size};

/// Lays the frames over black ones. FFmpeg 4.0's `premultiply` would raise their black level.
const ON_BLACK: &str = "format=rgba,split[a][b];[a]lutrgb=r=0:g=0:b=0,format=rgb24[black];[black][b]overlay=format=rgb";
/// FFmpeg 4.0 shrinks RGB by way of BT.601, and would come back by the matrix that the file names.
const FROM_RGB: &str = ":in_color_matrix=bt601";

#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    /// With the most frames that are wanted.
    pub size: Size,
    /// `None` takes the frames as they come.
    pub fps: Option<u32>,
    /// In seconds.
    pub start: f64,
    /// The stream to render as a player would. `None` decodes it plainly.
    pub shown: Option<&'a Stream>,
    pub timeout: Duration,
}

/// Frames picked by time, cropped about the centre and scaled, with FFmpeg's first complaint.
pub(crate) fn decode(
    span: &Span,
    request: Request,
) -> Result<(Vec<u8>, Option<String>), ClipError> {
    if request.start > 0.0 {
        // A seek may land between key frames. Decoding from the start is slower, and tells that from damage.
        if let Ok((rgb, None)) = attempt(span, request, true)
            && !rgb.is_empty()
        {
            return Ok((rgb, None));
        }
    }
    attempt(span, request, false)
}

fn attempt(
    span: &Span,
    request: Request,
    seek: bool,
) -> Result<(Vec<u8>, Option<String>), ClipError> {
    let Request {
        size, start, shown, ..
    } = request;
    let [frames, height, width] = size.dims();
    let mut command = ffmpeg();
    let mut filters = vec!["setpts=PTS-STARTPTS".to_owned()];
    if seek {
        command.args(["-ss", &format!("{start:.6}")]);
    } else if start > 0.0 {
        filters.push(format!("trim=start={start:.6},setpts=PTS-STARTPTS"));
    }
    if let Some(decoder) = shown.and_then(Stream::alpha_decoder) {
        command.args(["-c:v", decoder]);
    }
    filters.extend(
        shown
            .is_some_and(Stream::is_interlaced)
            .then(|| "yadif".into()),
    );
    filters.extend(request.fps.map(|fps| format!("fps={fps}")));
    // Cropping comes first, so that a long thin video is never scaled up whole.
    filters.push(format!(
        "crop=w='clip(round(ih*{width}/{height}/sar),1,iw)':h='clip(round(iw*sar*{height}/{width}),1,ih)':exact=1"
    ));
    let matrix = shown.and_then(Stream::assumed_matrix);
    let mut matrix = matrix.map_or(String::new(), |name| format!(":in_color_matrix={name}"));
    let wide = shown.and_then(Stream::wide_colour);
    let format = if wide.is_some() { "rgb48le" } else { "rgb24" };
    if shown.is_some_and(Stream::has_alpha) {
        filters.push(format!("scale=iw:ih{matrix},{ON_BLACK}"));
        matrix = FROM_RGB.into();
    } else if shown.is_some_and(|stream| stream.is_shrunk_far(size)) {
        filters.push(format!(
            "scale=iw:ih:flags=accurate_rnd+full_chroma_int{matrix},format={format}"
        ));
        matrix = FROM_RGB.into();
    }
    filters.push(format!(
        "scale={width}:{height}:flags=bicubic+accurate_rnd+full_chroma_int{matrix},format={format}"
    ));
    let filters = filters.join(",");
    let frames = frames.to_string();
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
    let (rgb, complaint) = read(command, span, &args, request.timeout)?;
    match wide {
        Some(transfer) => Ok((transfer.to_sdr(&rgb), complaint)),
        None => Ok((rgb, complaint)),
    }
}
