//! Decoded video, and the size and frame rate that clips are brought to.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Error;

const MAX_FRAMES: usize = 1024;
const MAX_SIDE: usize = 4096;
const MAX_PIXELS: usize = 1 << 29;
const MAX_FPS: u32 = 100;

/// Frames, height and width in pixels, written `16x256x512`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Size([usize; 3]);

impl Size {
    /// Refuses zero, over 1,024 frames, a side over 4,096 and over 2^29 pixels in all.
    pub fn new(frames: usize, height: usize, width: usize) -> Result<Self, Error> {
        let size = Self([frames, height, width]);
        let problem = if size.0.contains(&0) {
            "frames, height and width must each be at least 1".to_owned()
        } else if frames > MAX_FRAMES || height.max(width) > MAX_SIDE {
            format!("the limits are {MAX_FRAMES} frames and {MAX_SIDE} pixels a side")
        } else if (frames * height).saturating_mul(width) > MAX_PIXELS {
            format!("the limit is {MAX_PIXELS} pixels in a clip; use fewer or smaller frames")
        } else {
            return Ok(size);
        };
        Err(Error::Invalid(format!(
            "size {size} is impossible: {problem}"
        )))
    }

    /// `[frames, height, width]`.
    pub fn dims(self) -> [usize; 3] {
        self.0
    }

    /// `frames` is from 1 to its own number.
    pub(crate) fn with_frames(self, frames: usize) -> Self {
        Self([frames, self.0[1], self.0[2]])
    }

    pub(crate) fn frame_bytes(self) -> usize {
        self.0[1] * self.0[2] * 3
    }

    pub(crate) fn bytes(self) -> usize {
        self.0[0] * self.frame_bytes()
    }
}

impl FromStr for Size {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parts = text.split(['x', 'X', '×']).map(|part| part.trim().parse());
        match parts.collect::<Result<Vec<usize>, _>>().as_deref() {
            Ok(&[frames, height, width]) => Self::new(frames, height, width),
            _ => Err(Error::Invalid(format!(
                "{text:?} is not a size; write FRAMESxHEIGHTxWIDTH, such as 16x256x512"
            ))),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [frames, height, width] = self.0;
        write!(f, "{frames}x{height}x{width}")
    }
}

impl TryFrom<String> for Size {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<Size> for String {
    fn from(size: Size) -> Self {
        size.to_string()
    }
}

/// A size and a frame rate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    pub(crate) size: Size,
    pub(crate) fps: u32,
}

impl Format {
    /// Refuses a frame rate outside 1 to 100.
    pub fn new(size: Size, fps: u32) -> Result<Self, Error> {
        if !(1..=MAX_FPS).contains(&fps) {
            return Err(Error::Invalid(format!(
                "fps is {fps}; use a value from 1 to {MAX_FPS}"
            )));
        }
        Ok(Self { size, fps })
    }
}

/// 8-bit RGB frames, laid out `[frames, height, width, 3]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Video {
    pub(crate) format: Format,
    pub(crate) rgb: Vec<u8>,
}

impl Video {
    /// Refuses pixels that do not fill the size exactly.
    pub fn new(format: Format, rgb: Vec<u8>) -> Result<Self, Error> {
        if rgb.len() != format.size.bytes() {
            let bytes = rgb.len();
            let size = format.size;
            return Err(Error::Invalid(format!(
                "{bytes} bytes are not an RGB video of {size}"
            )));
        }
        Ok(Self { format, rgb })
    }

    /// Frames, height and width.
    pub fn size(&self) -> Size {
        self.format.size
    }

    /// The pixels.
    pub fn rgb(&self) -> &[u8] {
        &self.rgb
    }
}
