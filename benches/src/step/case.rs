//! Which steps are timed.

use std::fmt;

use dsv_dit::{DitConfig, Preset};
use serde::{Deserialize, Serialize};

/// Wan's latent channels, and its text encoder's tokens and width.
pub const CHANNELS: usize = 16;
pub const TEXT: [usize; 2] = [512, 4096];
/// A latent frame's height and width, which give 1,024 tokens.
pub const SIDE: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    /// A training step with the defaults for a new model: pooled selection and Muon.
    Default,
    /// A training step of stage 2, with predictors, the tail and AdamW.
    Sparse,
    /// The same with `precision = "fp8"`.
    Fp8,
    /// A training step of stage 1.
    Dense,
    /// A training step with the paper's baseline, a fixed window.
    Window,
    /// One Euler step without guidance.
    Sample,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Case {
    pub kind: Kind,
    pub preset: Preset,
    pub frames: usize,
    pub density: f32,
    /// In place of the preset's number.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blocks: Option<usize>,
}

impl Case {
    /// The GiB that both sides may use. A short sequence has the whole card.
    pub fn memory_gib(&self) -> Option<f64> {
        (self.frames > 32).then_some(60.0)
    }

    pub fn dit(&self) -> DitConfig {
        let mut dit = DitConfig::new(self.preset, CHANNELS, TEXT[1]);
        dit.layers = self.blocks.unwrap_or(dit.layers);
        dit
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let preset = serde_json::to_string(&self.preset).map_err(|_| fmt::Error)?;
        let (preset, tokens) = (preset.trim_matches('"'), self.frames * SIDE * SIDE / 4);
        f.pad(&format!("{preset}/{:?}/{tokens}/{}", self.kind, self.density).to_lowercase())
    }
}

pub fn cases(blocks: Option<usize>) -> Vec<Case> {
    let rows = [
        (Kind::Default, Preset::Wan1_3B, 32, 0.12),
        (Kind::Sparse, Preset::Wan1_3B, 128, 0.1),
        (Kind::Sparse, Preset::Wan1_3B, 32, 0.1),
        (Kind::Fp8, Preset::Wan1_3B, 32, 0.1),
        (Kind::Dense, Preset::Wan1_3B, 32, 1.0),
        (Kind::Sample, Preset::Wan1_3B, 128, 0.1),
        (Kind::Window, Preset::Wan1_3B, 128, 0.3),
        (Kind::Sparse, Preset::Dsv2_7B, 32, 0.1),
    ];
    let case = |(kind, preset, frames, density)| Case {
        kind,
        preset,
        frames,
        density,
        blocks,
    };
    rows.map(case).into()
}
