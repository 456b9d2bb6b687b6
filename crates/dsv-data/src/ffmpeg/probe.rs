//! Asks `ffprobe` how a video is to be shown.

use std::time::Duration;

use serde_json::Value;

use super::colour::Transfer;
use super::input::read;
use super::quiet;
use crate::clip::Span;
use crate::{ClipError, Size};

/// The first video stream that is not cover art.
pub(crate) struct Stream(Value);

fn probe(span: &Span, show: [&str; 2], timeout: Duration) -> Result<Value, ClipError> {
    let args = [&["-select_streams", "V:0", "-of", "json"], &show[..]].concat();
    let (json, _) = read(quiet("ffprobe"), span, &args, timeout)?;
    // Tags may be in any encoding.
    let json = String::from_utf8_lossy(&json);
    let found: Value = serde_json::from_str(&json).map_err(ClipError::undecodable)?;
    if found["streams"][0].is_null() {
        return Err(ClipError::NoVideoStream);
    }
    Ok(found)
}

fn number(value: &Value) -> Option<f64> {
    value.as_str()?.parse().ok()
}

impl Stream {
    /// Whole sections are asked for, because the names of their parts differ between versions.
    pub fn probe(span: &Span, timeout: Duration) -> Result<Self, ClipError> {
        probe(span, ["-show_streams", "-show_format"], timeout).map(Self)
    }

    fn field(&self, name: &str) -> &Value {
        &self.0["streams"][0][name]
    }

    fn text(&self, name: &str) -> &str {
        self.field(name).as_str().unwrap_or_default()
    }

    fn ratio(&self, name: &str) -> Option<f64> {
        let (above, below) = self.text(name).split_once([':', '/'])?;
        Some(above.parse::<f64>().ok()? / below.parse::<f64>().ok()?).filter(|it| it.is_normal())
    }

    fn sides(&self) -> [f64; 2] {
        ["width", "height"].map(|side| self.field(side).as_f64().unwrap_or(1.0).max(1.0))
    }

    /// Whether swscale may shrink it to `size` in two passes, which assume BT.601 in older versions.
    pub(super) fn is_shrunk_far(&self, size: Size) -> bool {
        let [width, height] = self.sides();
        let [_, to_height, to_width] = size.dims();
        width.min(height) > 32.0 * to_height.min(to_width) as f64
    }

    /// Width over height as a player shows it: with the pixels' own aspect, and rotated.
    pub fn aspect_ratio(&self) -> f64 {
        let [width, height] = self.sides();
        let ratio = width / height * self.ratio("sample_aspect_ratio").unwrap_or(1.0);
        let sides = self
            .field("side_data_list")
            .as_array()
            .into_iter()
            .flatten();
        let mut angles = sides.filter_map(|side| side["rotation"].as_i64());
        let turned = angles.any(|degrees| degrees.rem_euclid(180) == 90);
        if turned { ratio.recip() } else { ratio }
    }

    /// Frames a second, on average.
    pub fn rate(&self) -> Option<f64> {
        self.ratio("avg_frame_rate").or(self.ratio("r_frame_rate"))
    }

    /// The duration that the file states.
    pub fn seconds(&self) -> Option<f64> {
        number(self.field("duration")).or(number(&self.0["format"]["duration"]))
    }

    pub(super) fn is_interlaced(&self) -> bool {
        matches!(self.text("field_order"), "tt" | "bb" | "tb" | "bt")
    }

    /// WebM keeps transparency beside the stream, where only these decoders look.
    pub(super) fn alpha_decoder(&self) -> Option<&'static str> {
        let tags = self.field("tags");
        let has_alpha = tags["alpha_mode"] == "1" || tags["ALPHA_MODE"] == "1";
        match self.text("codec_name") {
            "vp8" if has_alpha => Some("libvpx"),
            "vp9" if has_alpha => Some("libvpx-vp9"),
            _ => None,
        }
    }

    pub(super) fn has_alpha(&self) -> bool {
        let starts = [
            "yuva", "gbrap", "ya", "rgba", "bgra", "argb", "abgr", "pal8",
        ];
        let format = self.text("pix_fmt");
        starts.iter().any(|it| format.starts_with(it)) || self.alpha_decoder().is_some()
    }

    /// The transfer function of a video in BT.2020's colours, which needs converting.
    pub(super) fn wide_colour(&self) -> Option<Transfer> {
        match self.text("color_transfer") {
            "smpte2084" => Some(Transfer::Pq),
            "arib-std-b67" => Some(Transfer::Hlg),
            _ => (self.text("color_primaries") == "bt2020").then_some(Transfer::Gamma),
        }
    }

    /// The matrix that players assume where the file names none and FFmpeg would take BT.601's.
    pub(super) fn assumed_matrix(&self) -> Option<&'static str> {
        let [width, height] = self.sides();
        let is_named = !matches!(self.text("color_space"), "" | "unknown");
        match self.wide_colour() {
            _ if is_named || !self.text("pix_fmt").starts_with("yuv") => None,
            Some(_) => Some("bt2020"),
            None => (width >= 1280.0 || height > 576.0).then_some("bt709"),
        }
    }

    /// Whether a player shows other pixels than a plain decoding to `size` gives.
    pub fn needs_rendering(&self, size: Size) -> bool {
        self.is_interlaced()
            || self.is_shrunk_far(size)
            || self.has_alpha()
            || self.wide_colour().is_some()
            || self.assumed_matrix().is_some()
    }
}

/// The whole video's duration.
pub(crate) fn seconds(span: &Span, timeout: Duration) -> Result<f64, ClipError> {
    if let Some(stated) = Stream::probe(span, timeout)?.seconds() {
        return Ok(stated);
    }
    // A recording that was streamed to disk has no duration in its header.
    let found = probe(
        span,
        ["-show_entries", "stream=index:packet=pts_time"],
        timeout,
    )?;
    let packets = found["packets"].as_array().into_iter().flatten();
    let times = packets.filter_map(|packet| number(&packet["pts_time"]));
    let (first, last) = times.fold((f64::MAX, f64::MIN), |(first, last), time| {
        (first.min(time), last.max(time))
    });
    Ok((last - first).max(0.0))
}
