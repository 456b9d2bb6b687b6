//! The adaptive group size: the largest whose queries share enough of their critical keys.
//!
//! A smaller group is a part of a larger one, so the order of the tokens stays as it is.

use serde::{Deserialize, Serialize};

use crate::AttentionConfig;

/// The sizes that must earn their place, largest first.
pub(crate) const SIZES: [usize; 2] = [128, 64];

/// What is left when none does.
const SMALLEST: usize = 32;

/// The weight of the past in the moving average.
const SMOOTHING: f32 = 0.9;

/// The overlap at each of [`SIZES`], averaged through stage 1 and fixed after it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Overlap(Option<[f32; 2]>);

impl Overlap {
    pub fn update(&mut self, new: [f32; 2]) {
        if new.iter().all(|share| share.is_finite()) {
            let blend =
                |old: [f32; 2]| [0, 1].map(|i| SMOOTHING * old[i] + (1.0 - SMOOTHING) * new[i]);
            self.0 = Some(self.0.map_or(new, blend));
        }
    }

    /// The group size for stage 2.
    pub fn group(self, config: &AttentionConfig) -> usize {
        let (Some(wanted), Some(found)) = (config.group_overlap, self.0) else {
            return config.group;
        };
        let mut sizes = SIZES.into_iter().zip(found);
        sizes
            .find(|&(size, overlap)| size <= config.group && f64::from(overlap) >= wanted)
            .map_or(SMALLEST, |(size, _)| size)
    }
}
