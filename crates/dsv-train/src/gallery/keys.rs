//! `keys.json`: the keys that a few groups select in one clip, with the frames to draw them on.

use std::cell::RefCell;

use base64::prelude::{BASE64_STANDARD, Engine};
use dsv_data::Example;
use dsv_dit::BlockModel;
use dsv_pipeline::Pipeline;
use dsv_report::records::{Block, Group, Keys, VERSION};
use image::codecs::jpeg::JpegEncoder;
use image::{RgbImage, imageops};

use crate::batch::{Draw, HostBatch};
use crate::config::Config;
use crate::{Error, Ranks};

/// Where the groups lie, as shares of the frames, the height and the width.
const PLACES: [[f32; 3]; 3] = [[0.5, 0.5, 0.5], [0.1, 0.25, 0.25], [0.9, 0.75, 0.75]];
const MOST_BLOCKS: usize = 8;
/// A picture's longer side, at most.
const PICTURE_SIDE: usize = 256;

/// All ranks take part, and rank 0 gets the result, unless every block is dense.
pub(super) fn attended(
    step: u64,
    mut pipeline: Pipeline<impl BlockModel>,
    config: &Config,
    examples: &[Example],
    ranks: &Ranks,
) -> Result<Option<Keys>, Error> {
    let status = pipeline.attention.status();
    let sparse = Vec::from_iter((0..status.len()).filter(|&block| status[block].sparse));
    let shown = sparse.len().min(MOST_BLOCKS);
    let blocks = Vec::from_iter((0..shown).map(|at| sparse[at * sparse.len() / shown]));
    if blocks.is_empty() {
        return Ok(None);
    }
    let draw = Draw::held_out(examples, config.train.eval_samples / 2, config);
    let size = draw.size();
    pipeline.set_size(size)?;
    let encoders = &pipeline.encoders;
    let order = encoders.order(size)?;
    let positions = order.positions();
    let grid = [0, 1, 2].map(|axis| positions.iter().map(|at| at[axis] + 1).max().unwrap_or(1));
    let tokens = PLACES.map(|place| {
        let wanted = [0, 1, 2].map(|axis| (place[axis] * grid[axis] as f32) as u32);
        positions.iter().position(|at| *at == wanted).unwrap_or(0)
    });

    let view = pipeline.view(1)?;
    let batch = HostBatch::new(std::slice::from_ref(&draw), encoders)?
        .upload(&pipeline)
        .own(&view);
    let groups = RefCell::new(PLACES.map(|_| <Group>::default()));
    pipeline.velocity(&view, batch.inputs(), |block, [q, k, _]| {
        if !blocks.contains(&block) {
            return Ok(());
        }
        for (group, &token) in groups.borrow_mut().iter_mut().zip(&tokens) {
            let found = view.attended_keys(block, token, [q, k])?;
            group.queries = [found.queries.start, found.queries.end];
            let heads = found.heads.iter().map(|keys| ranges(keys)).collect();
            group.blocks.push(Block { block, heads });
        }
        Ok(())
    })?;
    if !ranks.leads() {
        return Ok(None);
    }
    let mut groups = Vec::from(groups.into_inner());
    groups.dedup_by_key(|group| group.queries);
    let rgb = pipeline.decode(&draw.latent(encoders)?)?;
    let raster = |at: &[u32; 3]| ((at[0] * grid[1] + at[1]) * grid[2] + at[2]) as usize;
    Ok(Some(Keys {
        version: VERSION,
        step,
        caption: draw.caption.to_owned(),
        grid: grid.map(|side| side as usize),
        order: positions.iter().map(raster).collect(),
        groups,
        frames: pictures(&rgb, size.dims(), grid[0] as usize),
    }))
}

/// Ascending keys as half-open ranges.
fn ranges(keys: &[usize]) -> Vec<[usize; 2]> {
    let runs = keys.chunk_by(|a, b| a + 1 == *b);
    runs.map(|run| [run[0], run[0] + run.len()]).collect()
}

/// `count` evenly spread frames, as JPEG in base 64.
fn pictures(rgb: &[u8], [frames, height, width]: [usize; 3], count: usize) -> Vec<String> {
    let shrink = height.max(width).div_ceil(PICTURE_SIDE);
    let [small_height, small_width] = [height, width].map(|side| side.div_ceil(shrink) as u32);
    let picture = |index: usize| {
        let frame = index * (frames - 1) / (count - 1).max(1);
        let pixels = &rgb[3 * height * width * frame..][..3 * height * width];
        let whole = RgbImage::from_raw(width as u32, height as u32, pixels.to_vec());
        let whole = whole.expect("the pixels fill the frame");
        let mut jpeg = Vec::new();
        JpegEncoder::new(&mut jpeg)
            .encode_image(&imageops::thumbnail(&whole, small_width, small_height))
            .expect("a small picture can be written to memory");
        BASE64_STANDARD.encode(jpeg)
    };
    (0..count).map(picture).collect()
}
