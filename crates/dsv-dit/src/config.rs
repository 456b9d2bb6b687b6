//! The sizes of a model, and the named ones.

use serde::{Deserialize, Serialize};

use crate::Error;

/// A token covers this many latent cells down and across, in one frame.
pub const PATCH: usize = 2;

/// A named model size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Preset {
    /// Trains in minutes on a CPU.
    #[default]
    #[serde(rename = "tiny")]
    Tiny,
    /// 8 layers of 6 heads of 128.
    #[serde(rename = "small")]
    Small,
    /// The shape of Wan 2.1's 1.3B model.
    #[serde(rename = "wan-1.3b")]
    Wan1_3B,
    /// The DSV paper's smallest model.
    #[serde(rename = "0.8b")]
    Dsv0_8B,
    /// The DSV paper's middle model.
    #[serde(rename = "2.7b")]
    Dsv2_7B,
    /// The DSV paper's largest model.
    #[serde(rename = "30b")]
    Dsv30B,
    /// The shape of Wan 2.1's 14B model.
    #[serde(rename = "wan-14b")]
    Wan14B,
}

/// The sizes that fix a model's parameters.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DitConfig {
    /// Transformer blocks.
    pub layers: usize,
    /// Attention heads.
    pub heads: usize,
    /// Values in a head.
    pub head_dim: usize,
    /// Width of the feed-forward layer.
    pub ffn_dim: usize,
    /// Channels of the latent.
    pub channels: usize,
    /// Values in a token of the caption embedding.
    pub text_dim: usize,
    /// Whether random weights make self-attention start out on neighbouring tokens, which a run of a
    /// few hundred steps has no time to learn.
    pub local_init: bool,
    /// Whether the blocks multiply the video's tokens in FP8, on a device that can.
    pub fp8: bool,
}

impl DitConfig {
    /// A preset's sizes, for latents of `channels` and caption tokens of `text_dim` values.
    pub fn new(preset: Preset, channels: usize, text_dim: usize) -> Self {
        let (layers, heads, head_dim, ffn_dim) = match preset {
            Preset::Tiny => (2, 2, 32, 128),
            Preset::Small => (8, 6, 128, 3072),
            Preset::Wan1_3B => (30, 12, 128, 8960),
            Preset::Wan14B => (40, 40, 128, 13824),
            Preset::Dsv0_8B => (28, 12, 96, 7168),
            Preset::Dsv2_7B => (32, 16, 128, 12288),
            Preset::Dsv30B => (42, 24, 256, 32768),
        };
        Self {
            layers,
            heads,
            head_dim,
            ffn_dim,
            channels,
            text_dim,
            local_init: preset == Preset::Tiny,
            fp8: false,
        }
    }

    /// Values in a token between blocks.
    pub fn width(&self) -> usize {
        self.heads * self.head_dim
    }

    /// Values in a token going in or coming out.
    pub fn token_dim(&self) -> usize {
        self.channels * PATCH * PATCH
    }

    /// Refuses sizes that are zero or past their limits.
    pub fn validate(&self) -> Result<(), Error> {
        for (name, value, limit) in [
            ("layers", self.layers, 256),
            ("heads", self.heads, 256),
            ("head_dim", self.head_dim, 256),
            ("ffn_dim", self.ffn_dim, 1 << 17),
            ("channels", self.channels, 1024),
            ("text_dim", self.text_dim, 1 << 14),
        ] {
            if !(1..=limit).contains(&value) {
                return Err(Error::Invalid(format!(
                    "the model's {name} is {value}; use 1 to {limit}"
                )));
            }
        }
        if !self.head_dim.is_multiple_of(2) {
            let problem = format!(
                "the model's head_dim is {}; use an even number",
                self.head_dim
            );
            return Err(Error::Invalid(problem));
        }
        Ok(())
    }
}
