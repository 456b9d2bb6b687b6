//! The keys that a few groups attend to, from `keys.json`, moved from the sequence to the grid.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;

use super::files::json;
use crate::Error;
use crate::picture::data_url;
use crate::records::{Block, Group, Keys as File, Span};

/// One bit for each token in raster order, the lowest first, in base64. Unlike spans, its size
/// does not grow when single keys are selected.
#[derive(Serialize)]
struct Mask(String);

#[derive(Serialize)]
pub struct Keys {
    step: u64,
    caption: String,
    grid: [usize; 3],
    groups: Vec<Group<Mask, Mask>>,
    /// `data:` URLs.
    frames: Vec<String>,
}

impl Keys {
    pub fn read(path: &Path) -> Result<Self, Error> {
        json::<File>(path)?
            .into_keys()
            .map_err(|cause| Error::file(path, cause))
    }
}

impl File {
    fn into_keys(self) -> Result<Keys, String> {
        self.check()?;
        let groups = self.groups.iter().map(|group| self.masks(group));
        let frames = self.frames.iter().enumerate().map(|(index, frame)| {
            let url = BASE64_STANDARD
                .decode(frame)
                .ok()
                .and_then(|bytes| data_url(&bytes));
            url.ok_or(format!("frame {index} is not a PNG or JPEG in base64"))
        });
        Ok(Keys {
            groups: groups.collect::<Result<_, _>>()?,
            frames: frames.collect::<Result<_, _>>()?,
            step: self.step,
            caption: self.caption,
            grid: self.grid,
        })
    }

    fn check(&self) -> Result<(), String> {
        let [frames, height, width] = self.grid;
        let tokens = frames.saturating_mul(height).saturating_mul(width);
        let mut sorted = self.order.clone();
        sorted.sort_unstable();
        if tokens == 0 || !sorted.into_iter().eq(0..tokens) {
            return Err(format!(
                "`order` does not name each token of a {frames}x{height}x{width} grid once"
            ));
        }
        if self.frames.len() != frames {
            return Err(format!(
                "it has {} frames for a grid of {frames}",
                self.frames.len()
            ));
        }
        let has_heads = |group: &Group| {
            !group.blocks.is_empty() && group.blocks.iter().all(|block| !block.heads.is_empty())
        };
        if self.groups.is_empty() || !self.groups.iter().all(has_heads) {
            return Err("a list of groups, blocks or heads is empty".into());
        }
        Ok(())
    }

    fn masks(&self, group: &Group) -> Result<Group<Mask, Mask>, String> {
        let blocks = group.blocks.iter().map(|block| {
            let heads = block.heads.iter().map(|spans| self.mask(spans));
            Ok(Block {
                block: block.block,
                heads: heads.collect::<Result<_, String>>()?,
            })
        });
        Ok(Group {
            queries: self.mask(&[group.queries])?,
            blocks: blocks.collect::<Result<_, String>>()?,
        })
    }

    fn mask(&self, spans: &[Span]) -> Result<Mask, String> {
        let tokens = self.order.len();
        let mut bits = vec![0u8; tokens.div_ceil(8)];
        for &[start, end] in spans {
            let outside = || format!("[{start}, {end}] is not a range of {tokens} tokens");
            for token in self.order.get(start..end).ok_or_else(outside)? {
                bits[token / 8] |= 1 << (token % 8);
            }
        }
        Ok(Mask(BASE64_STANDARD.encode(bits)))
    }
}
