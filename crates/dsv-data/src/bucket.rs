//! Aspect-ratio buckets: the few sizes that clips of different shapes are brought to.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, Size};

/// Each size costs a GPU another round of kernel compilation.
const MAX_ASPECTS: usize = 8;
/// Aspect ratios within this factor of each other share a bucket.
const ALIKE: f64 = 1.15;

/// Width to height, written `16:9`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Aspect([u16; 2]);

impl Aspect {
    /// The shape of a size's frames.
    pub fn of(size: Size) -> Self {
        let [_, height, width] = size.dims().map(|side| side as u16);
        Self([width, height])
    }

    /// The size turned on its side, and a square.
    pub fn usual(size: Size) -> Vec<Self> {
        let Self([width, height]) = Self::of(size);
        vec![Self([height, width]), Self([1, 1])]
    }

    pub(crate) fn ratio(self) -> f64 {
        f64::from(self.0[0]) / f64::from(self.0[1])
    }
}

impl FromStr for Aspect {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let side = |side: &str| side.trim().parse().ok().filter(|&side: &u16| side > 0);
        let sides = text
            .split_once(':')
            .and_then(|(width, height)| Some([side(width)?, side(height)?]));
        sides.map(Self).ok_or_else(|| {
            Error::Invalid(format!(
                "{text:?} is not an aspect ratio; write WIDTH:HEIGHT, such as 9:16"
            ))
        })
    }
}

impl TryFrom<String> for Aspect {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<Aspect> for String {
    fn from(Aspect([width, height]): Aspect) -> Self {
        format!("{width}:{height}")
    }
}

/// The logarithm of the factor between a size's aspect ratio and `ratio`.
fn distance(size: Size, ratio: f64) -> f64 {
    let [_, height, width] = size.dims();
    (width as f64 / height as f64 / ratio).ln().abs()
}

/// `size`, then for each aspect a size of at most its area, with sides that are multiples of `unit`.
pub(crate) fn sizes(size: Size, aspects: &[Aspect], unit: usize) -> Result<Vec<Size>, Error> {
    if aspects.len() > MAX_ASPECTS {
        let count = aspects.len();
        return Err(Error::Invalid(format!(
            "{count} aspect ratios are over the limit of {MAX_ASPECTS}"
        )));
    }
    let [frames, height, width] = size.dims();
    let unit = unit.max(1);
    let cells = ((height / unit) * (width / unit)).max(1);
    let mut sizes = vec![size];
    for ratio in aspects.iter().map(|aspect| aspect.ratio()) {
        // The small addend keeps an exact root from rounding down.
        let rows = (((cells as f64 / ratio).sqrt() + 1e-6) as usize).clamp(1, cells);
        let columns = ((rows as f64 * ratio).round() as usize).clamp(1, cells / rows);
        if sizes
            .iter()
            .all(|&other| distance(other, ratio) > ALIKE.ln())
        {
            let bucket = Size::new(frames, rows * unit, columns * unit)?;
            if !sizes.contains(&bucket) {
                sizes.push(bucket);
            }
        }
    }
    Ok(sizes)
}

/// The size that crops least from a clip of this aspect ratio. `sizes` must not be empty.
pub(crate) fn nearest(sizes: &[Size], ratio: f64) -> Size {
    let closer = |best: Size, &size: &Size| {
        if distance(size, ratio) < distance(best, ratio) {
            size
        } else {
            best
        }
    };
    sizes.iter().fold(sizes[0], closer)
}
