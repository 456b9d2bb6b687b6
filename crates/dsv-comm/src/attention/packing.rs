//! The lists of rows by which a parcel is packed and unpacked. The host counts a mask's bits, which
//! gives the parcel's size, and one kernel makes the lists of the mask.

use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use cubecl::prelude::*;
use dsv_common::TAIL_RUN;
use dsv_compute::launch::{CUBE, buffer, cubes_for, empty_on, launch, upload};
use dsv_compute::{cube_device, from_primitive, integers_from_primitive};
use dsv_kernels::Pattern;

use crate::tensors::indices;

/// Indices count the rows of all batch items and heads together.
pub(super) struct Lists {
    pub asked: Option<Tensor<1, Int>>,
    /// For each stand-in, the first row that it stands for.
    pub replaced: Option<Tensor<1, Int>>,
    /// For each stand-in, its run.
    pub runs: Option<Tensor<1, Int>>,
    /// Where runs are sent in part, the factor on each row that makes a run's mean its stand-in.
    pub weights: Option<Tensor<1>>,
    /// For each row, its place in the parcel, or the place after the last.
    pub source: Tensor<1, Int>,
}

/// A run's entry in a mask: a bit for each row in two words, then the rows asked for and the
/// stand-ins of the runs before it.
const ENTRY: usize = 4;
const _: () = assert!(TAIL_RUN == u64::BITS as usize);

impl Lists {
    /// `wanted` has a flag for each unit of the owner's `tokens`, for each head of each batch item.
    pub fn new(wanted: &[&[bool]], tokens: usize, pattern: Pattern, device: &Device) -> Self {
        let (unit, tail) = (pattern.unit().keys(), pattern.tail());
        let mut mask = Vec::new();
        let (mut asked, mut stand_ins) = (0, 0);
        for flags in wanted {
            for first in (0..tokens).step_by(TAIL_RUN) {
                let len = TAIL_RUN.min(tokens - first);
                let bits = match unit {
                    1 => (flags[first..][..len].iter()).rfold(0, |it, &on| it << 1 | u64::from(on)),
                    _ => u64::from(flags[first / unit]) * (u64::MAX >> (TAIL_RUN - len)),
                };
                mask.extend([bits as u32, (bits >> 32) as u32, asked, stand_ins]);
                asked += bits.count_ones();
                stand_ins += u32::from(tail && bits.count_ones() < len as u32);
            }
        }

        let rows = wanted.len() * tokens;
        let weighted = tail && unit == 1;
        let lens = [rows, asked as usize, stand_ins as usize, stand_ins as usize];
        let ([source, asked, replaced, runs], weights) = match cube_device(device) {
            Some(cube) => on_gpu(&mask, lens, tokens, [tail, weighted], cube),
            None => on_cpu(&mask, lens, tokens, [tail, weighted], device),
        };
        Self {
            asked,
            replaced,
            runs,
            weights,
            source: source.expect("every rank has tokens"),
        }
    }
}

/// `source`, `asked`, `replaced` and `runs`, and the weights.
type Listed = ([Option<Tensor<1, Int>>; 4], Option<Tensor<1>>);

fn on_cpu(
    mask: &[u32],
    lens: [usize; 4],
    tokens: usize,
    [tail, weighted]: [bool; 2],
    device: &Device,
) -> Listed {
    let [rows, sent, ..] = lens;
    let mut lists = lens.map(|len| vec![0; len]);
    let mut weights = vec![0.0; rows];
    let [source, asked, replaced, runs] = &mut lists;
    for (row, weight) in weights.iter_mut().enumerate() {
        *weight = list_row(mask, source, asked, replaced, runs, row, tokens, sent, tail);
    }
    let upload = || Tensor::from_data(TensorData::new(weights, [rows]), (device, DType::F32));
    (lists.map(|it| indices(it, device)), weighted.then(upload))
}

fn on_gpu(
    mask: &[u32],
    lens: [usize; 4],
    tokens: usize,
    [tail, weighted]: [bool; 2],
    device: cubecl::Device,
) -> Listed {
    let [rows, sent, ..] = lens;
    let client = &device.client();
    // A kernel's argument cannot be empty.
    let empty = |len: usize, dtype| empty_on(&device, [len.max(1)], dtype);
    let lists = lens.map(|len| empty(len, DType::I32));
    let weights = empty(if weighted { rows } else { 0 }, DType::F32);
    let [source, asked, replaced, runs] = lists.each_ref().map(buffer);
    launch!(
        list_rows,
        client,
        cubes_for(client, rows, CUBE),
        CUBE,
        upload(client, mask),
        source,
        asked,
        replaced,
        runs,
        buffer(&weights),
        rows,
        tokens,
        sent,
        tail,
        weighted
    );
    let tensor = |at: usize| integers_from_primitive(lists[at].clone());
    let lists = std::array::from_fn(|at| (lens[at] > 0).then(|| tensor(at)));
    (lists, weighted.then(|| from_primitive(weights)))
}

#[cube(launch_unchecked)]
fn list_rows(
    mask: &[u32],
    source: &mut [i32],
    asked: &mut [i32],
    replaced: &mut [i32],
    runs: &mut [i32],
    weights: &mut [f32],
    rows: usize,
    tokens: usize,
    sent: usize,
    #[comptime] tail: bool,
    #[comptime] weighted: bool,
) {
    let row = ABSOLUTE_POS;
    if row < rows {
        let weight = list_row(mask, source, asked, replaced, runs, row, tokens, sent, tail);
        if weighted {
            weights[row] = weight;
        }
    }
}

/// Enters one row in the lists, and returns its weight. `sent` rows precede the stand-ins.
#[cube]
#[allow(clippy::too_many_arguments)]
fn list_row(
    mask: &[u32],
    source: &mut [i32],
    asked: &mut [i32],
    replaced: &mut [i32],
    runs: &mut [i32],
    row: usize,
    tokens: usize,
    sent: usize,
    #[comptime] tail: bool,
) -> f32 {
    let token = row % tokens;
    let at = token % TAIL_RUN;
    let run = row / tokens * tokens.div_ceil(TAIL_RUN) + token / TAIL_RUN;
    let entry = run * ENTRY;
    let word = mask[entry + at / 32];
    let bit = 1u32 << (at % 32) as u32;
    let mut before = (word & (bit - 1)).count_ones() as usize;
    if at >= 32 {
        before += mask[entry].count_ones() as usize;
    }

    let mut weight = 0.0f32;
    if word & bit != 0 {
        let place = mask[entry + 2] as usize + before;
        source[row] = place as i32;
        asked[place] = row as i32;
    } else {
        let stand_in = mask[entry + 3] as usize;
        source[row] = (sent + stand_in) as i32;
        if tail {
            if before == at {
                replaced[stand_in] = row as i32;
                runs[stand_in] = run as i32;
            }
            let len = (tokens - (token - at)).min(TAIL_RUN) as u32;
            let left = len - mask[entry].count_ones() - mask[entry + 1].count_ones();
            weight = len as f32 / left as f32;
        }
    }
    weight
}
