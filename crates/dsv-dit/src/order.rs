//! Cuts a latent into tokens, ordered so that neighbours in the sequence are neighbours in the video.

use rayon::prelude::*;

use crate::{Error, PATCH};

const MAX_TOKENS: usize = 1 << 21;

/// The place of each token of a latent in the sequence.
///
/// Whole voxels of `group` tokens come first, and within one every aligned run of a power of two
/// is a box. The tokens left over follow along a curve, so only the last group can be ragged.
#[derive(Clone, Debug)]
pub struct TokenOrder {
    shape: [usize; 4],
    positions: Vec<[u32; 3]>,
}

impl TokenOrder {
    /// `shape` is the latent's `[channels, frames, height, width]`; `group` is a power of two.
    pub fn new(shape: [usize; 4], group: usize) -> Result<Self, Error> {
        let [_, frames, height, width] = shape;
        if shape.contains(&0) || height % PATCH != 0 || width % PATCH != 0 {
            return Err(Error::Invalid(format!(
                "a latent of {shape:?} cannot be cut into {PATCH}x{PATCH} patches"
            )));
        }
        if !group.is_power_of_two() {
            return Err(Error::Invalid(format!(
                "a group of {group} tokens is no power of two"
            )));
        }
        let grid = [frames, height / PATCH, width / PATCH];
        let tokens = grid.into_iter().fold(1, usize::saturating_mul);
        if tokens > MAX_TOKENS {
            return Err(Error::Invalid(format!(
                "{tokens} tokens are over the limit of {MAX_TOKENS}"
            )));
        }
        Ok(Self {
            shape,
            positions: order(grid.map(|side| side as u32), group),
        })
    }

    /// The (frame, row, column) of each token, in sequence order.
    pub fn positions(&self) -> &[[u32; 3]] {
        &self.positions
    }

    /// `[tokens, values in a token]`.
    pub fn token_shape(&self) -> [usize; 2] {
        [self.positions.len(), self.shape[0] * PATCH * PATCH]
    }

    /// For each value of one token, in (row, column, channel) order, its index in the latent.
    pub(crate) fn sources(&self, position: [u32; 3]) -> impl Iterator<Item = usize> + use<> {
        let [channels, frames, height, width] = self.shape;
        let [frame, row, column] = position.map(|at| at as usize);
        (0..PATCH * PATCH).flat_map(move |cell| {
            let at = (frame * height + row * PATCH + cell / PATCH) * width
                + column * PATCH
                + cell % PATCH;
            (0..channels).map(move |channel| channel * frames * height * width + at)
        })
    }

    pub(crate) fn check_len(&self, values: &[f32]) -> Result<(), Error> {
        if values.len() == self.shape.iter().product::<usize>() {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "{} values are not a latent of {:?}",
            values.len(),
            self.shape
        )))
    }

    /// Latent to tokens.
    pub fn to_tokens(&self, latent: &[f32]) -> Result<Vec<f32>, Error> {
        self.check_len(latent)?;
        Ok(self
            .positions
            .par_iter()
            .flat_map_iter(|&at| self.sources(at))
            .map(|at| latent[at])
            .collect())
    }

    /// Tokens to latent.
    pub fn to_latent(&self, tokens: &[f32]) -> Result<Vec<f32>, Error> {
        self.check_len(tokens)?;
        let mut latent = vec![0.0; tokens.len()];
        for (at, &value) in self
            .positions
            .iter()
            .flat_map(|&at| self.sources(at))
            .zip(tokens)
        {
            latent[at] = value;
        }
        Ok(latent)
    }
}

fn cells([frames, rows, columns]: [u32; 3]) -> Vec<[u32; 3]> {
    (0..frames * rows * columns)
        .map(|at| [at / columns / rows, at / columns % rows, at % columns])
        .collect()
}

fn order(grid: [u32; 3], group: usize) -> Vec<[u32; 3]> {
    let mut whole = Vec::new();
    let mut rest = cells(grid);
    if let Some(voxel) = voxel_shape(grid, group) {
        let counts = [0, 1, 2].map(|axis| grid[axis] / voxel[axis]);
        let mut corners: Vec<_> = cells(counts)
            .iter()
            .map(|at| [0, 1, 2].map(|axis| at[axis] * voxel[axis]))
            .collect();
        let mut offsets = cells(voxel);
        bisect(&mut corners, group);
        bisect(&mut offsets, group);
        for corner in corners {
            whole.extend(
                offsets
                    .iter()
                    .map(|offset| [0, 1, 2].map(|axis| corner[axis] + offset[axis])),
            );
        }
        rest.retain(|at| (0..3).any(|axis| at[axis] >= counts[axis] * voxel[axis]));
    }
    bisect(&mut rest, group);
    whole.append(&mut rest);
    whole
}

/// Of the boxes of `group` tokens that are about as compact as the grid allows, the one that tiles
/// most of it. `None` when no box fits.
fn voxel_shape(grid: [u32; 3], group: usize) -> Option<[u32; 3]> {
    // This tolerance admits a voxel of 2x8x8 beside 4x4x8, but not 2x4x16.
    const SLACK: u32 = 2;
    let bits = group.ilog2();
    let powers = cells([bits + 1; 3])
        .into_iter()
        .filter(|powers| powers.iter().sum::<u32>() == bits);
    let boxes = powers.map(|powers| powers.map(|power| 1_u32 << power));
    let boxes: Vec<_> = boxes
        .filter(|sides| (0..3).all(|axis| sides[axis] <= grid[axis]))
        .collect();
    let girth = |sides: &[u32; 3]| sides.iter().sum::<u32>();
    let least = boxes.iter().map(girth).min()?;
    boxes
        .into_iter()
        .filter(|sides| girth(sides) <= least + SLACK)
        .min_by_key(|sides| {
            let count: u32 = (0..3).map(|axis| grid[axis] / sides[axis]).product();
            (std::cmp::Reverse(count), girth(sides))
        })
}

/// Orders points along a Z curve fitted to their outline: halves them across their longest extent,
/// again and again. Cuts fall on multiples of `group`, or below that of a power of two.
fn bisect(points: &mut [[u32; 3]], group: usize) {
    if points.len() < 2 {
        return;
    }
    let extent = |axis: &usize| {
        let along = || points.iter().map(|point| point[*axis]);
        along().max().unwrap_or(0) - along().min().unwrap_or(0)
    };
    let axis = (0..3).max_by_key(extent).unwrap_or(0);
    points.sort_unstable_by_key(|point| (point[axis], *point));
    let unit = group.min(points.len().next_power_of_two() / 2);
    let (near, far) = points.split_at_mut(points.len().div_ceil(unit).div_ceil(2) * unit);
    bisect(near, group);
    bisect(far, group);
}
