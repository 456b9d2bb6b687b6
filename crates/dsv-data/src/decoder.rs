//! The frame rate and the sizes that clips are brought to.

use std::time::Duration;

use crate::{Aspect, Error, Format, Rules, Size, bucket};

const MAX_WINDOWS: usize = 10_000;

/// How clips are decoded.
#[derive(Clone, Debug)]
pub struct Decoder {
    pub(crate) fps: u32,
    pub(crate) sizes: Vec<Size>,
    /// Fewer frames that a clip may have, in falling order.
    pub(crate) lengths: Vec<usize>,
    pub(crate) stills: bool,
    pub(crate) windows: usize,
    pub(crate) rules: Rules,
    pub(crate) timeout: Duration,
}

impl Decoder {
    /// Crops every clip to the one size, and allows FFmpeg two minutes for each.
    pub fn new(format: Format) -> Self {
        Self {
            fps: format.fps,
            sizes: vec![format.size],
            lengths: Vec::new(),
            stills: false,
            windows: 1,
            rules: Rules::default(),
            timeout: Duration::from_secs(120),
        }
    }

    /// Adds a bucket for each of up to 8 aspect ratios that differs from those before it. Its area
    /// is at most the size's, and its sides are multiples of `unit`.
    pub fn with_aspects(self, aspects: &[Aspect], unit: usize) -> Result<Self, Error> {
        let sizes = bucket::sizes(self.sizes[0], aspects, unit)?;
        Ok(Self { sizes, ..self })
    }

    /// A clip with too few frames takes the longest of up to 8 `lengths` that it fills.
    pub fn with_lengths(self, lengths: &[usize]) -> Result<Self, Error> {
        if lengths.len() > 8 || lengths.contains(&0) {
            return Err(Error::Invalid(
                "data.lengths takes up to 8 numbers of frames, each at least 1".into(),
            ));
        }
        let mut lengths = lengths.to_vec();
        lengths.retain(|&length| length < self.full());
        lengths.sort_by(|a, b| b.cmp(a));
        lengths.dedup();
        Ok(Self { lengths, ..self })
    }

    /// Whether stills become clips of one frame. At first they do only if the size has one.
    #[must_use]
    pub fn with_stills(self, stills: bool) -> Self {
        Self { stills, ..self }
    }

    /// A long clip gives up to so many windows, evenly spread and without overlap.
    pub fn with_windows(self, windows: usize) -> Result<Self, Error> {
        if !(1..=MAX_WINDOWS).contains(&windows) {
            return Err(Error::Invalid(format!(
                "data.windows is {windows}; use 1 to {MAX_WINDOWS}"
            )));
        }
        Ok(Self { windows, ..self })
    }

    /// With [`Rules::version_1`], pixels are as that version decoded them, and damage inside a clip passes.
    #[must_use]
    pub fn with_rules(self, rules: Rules) -> Self {
        Self { rules, ..self }
    }

    /// Skips a clip on which one call of FFmpeg takes longer.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The buckets of full length. The first is the format's own size.
    pub fn sizes(&self) -> &[Size] {
        &self.sizes
    }

    /// The bucket of a clip of this shape.
    pub fn size_for(&self, aspect: Aspect) -> Size {
        bucket::nearest(&self.sizes, aspect.ratio())
    }

    pub(crate) fn full(&self) -> usize {
        self.sizes[0].dims()[0]
    }
}
