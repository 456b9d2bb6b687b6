//! Parts and unions of a selection's bitmap, so that ranks route by it without reading it back.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use dsv_compute::launch::{CUBE, buffer, cubes_for, empty, launch, len, upload};

use crate::problem::Part;

pub fn part_of(bits: &CubeTensor, part: &Part) -> CubeTensor {
    let out = empty(bits, [part.lines * part.words[1]], DType::I32);
    launch!(
        gather_bits,
        &out.client,
        cubes_for(&out.client, len(&out), CUBE),
        CUBE,
        buffer(bits),
        upload(&out.client, &part.units),
        buffer(&out),
        part.units.len(),
        part.item_lines,
        part.first_line,
        part.kept_lines,
        part.words[0],
        part.words[1]
    );
    out
}

#[cube(launch_unchecked)]
fn gather_bits(
    bits: &[u32],
    units: &[u32],
    out: &mut [u32],
    count: usize,
    item_lines: usize,
    first_line: usize,
    kept_lines: usize,
    old_words: usize,
    words: usize,
) {
    if ABSOLUTE_POS < out.len() {
        let line = ABSOLUTE_POS / words;
        let start = (line / kept_lines * item_lines + first_line + line % kept_lines) * old_words;
        let first = ABSOLUTE_POS % words * 32;
        let mut word = 0u32;
        for bit in 0..min(count - min(count, first), 32usize) {
            let unit = units[first + bit];
            word |= ((bits[start + unit as usize / 32] >> (unit % 32)) & 1) << bit as u32;
        }
        out[ABSOLUTE_POS] = word;
    }
}

pub fn unions(bits: &CubeTensor, heads: usize, words: usize) -> CubeTensor {
    let out = empty(bits, [heads * words], DType::I32);
    launch!(
        unite_lines,
        &out.client,
        cubes_for(&out.client, len(&out), CUBE),
        CUBE,
        buffer(bits),
        buffer(&out),
        len(bits) / len(&out),
        words
    );
    out
}

#[cube(launch_unchecked)]
fn unite_lines(bits: &[u32], out: &mut [u32], groups: usize, words: usize) {
    if ABSOLUTE_POS < out.len() {
        let start = ABSOLUTE_POS / words * groups * words + ABSOLUTE_POS % words;
        let mut word = 0u32;
        for group in 0..groups {
            word |= bits[start + group * words];
        }
        out[ABSOLUTE_POS] = word;
    }
}
