//! Expands a selection's bitmap into lists for one kernel to walk. A *line* is a group and lists
//! its units, or, transposed, a unit and lists the groups that selected it.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use dsv_compute::launch::{CUBE, buffer, cubes_for, empty, launch};

use super::dims::{Dims, dims};
use super::inputs::Inputs;
use super::scan::scan;

/// Lines are few, so small cubes spread them over more multiprocessors.
const LINE_CUBE: u32 = 32;

#[derive(CubeType, CubeLaunch)]
pub struct Lists {
    /// The lines in the order to work on them: long ones first, so that none is left running alone
    /// at the end, and otherwise head by head, so that a head's tensors stay in cache.
    order: Box<[u32]>,
    /// Where each line starts in `entries`, and where the last ends.
    offsets: Box<[u32]>,
    entries: Box<[u32]>,
    /// When not 0, the buffers are unused and every line lists `0..everything`.
    everything: u32,
}

#[cube]
impl Lists {
    pub fn line_in_turn(&self, turn: u32) -> u32 {
        let mut line = turn;
        if self.everything == 0 {
            line = self.order[turn as usize];
        }
        line
    }

    pub fn offset(&self, line: u32) -> u32 {
        let mut offset = 0u32;
        if self.everything == 0 {
            offset = self.offsets[line as usize];
        }
        offset
    }

    pub fn count(&self, line: u32) -> u32 {
        let mut count = self.everything;
        if self.everything == 0 {
            count = self.offsets[line as usize + 1] - self.offsets[line as usize];
        }
        count
    }

    /// The entry at a line's [`offset`](Self::offset) plus an index.
    pub fn entry(&self, position: u32) -> u32 {
        let mut entry = position;
        if self.everything == 0 {
            entry = self.entries[position as usize];
        }
        entry
    }
}

/// [`Lists`] on the host's side.
pub struct Expanded {
    buffers: [CubeTensor; 3],
    everything: usize,
}

impl Expanded {
    pub fn by_group(inputs: &Inputs) -> Self {
        Self::new(inputs, false)
    }

    pub fn by_unit(inputs: &Inputs) -> Self {
        Self::new(inputs, true)
    }

    fn new(inputs: &Inputs, transposed: bool) -> Self {
        let Inputs { bits, problem, .. } = inputs;
        let groups = problem.pattern.groups(problem.queries);
        let units = problem.pattern.units(problem.keys);
        let (per_head, everything) = if transposed {
            (units, groups)
        } else {
            (groups, units)
        };
        let Some(totals) = problem.selected else {
            return Self {
                buffers: [(); 3].map(|()| bits.clone()),
                everything,
            };
        };
        let (client, lines) = (&bits.client, problem.heads * per_head);
        // Budgets change from step to step, so the size is rounded up to let the allocator reuse
        // buffers.
        let room = totals.entries.max(1);
        let room = room.next_multiple_of((room / 32).next_power_of_two());
        let [counts, mut order, offsets, entries] =
            [lines, lines, lines + 1, room].map(|len| empty(bits, [len], DType::U32));
        let walk = |starts: &CubeTensor, out: &CubeTensor, write: bool| {
            if transposed {
                launch!(
                    walk_unit,
                    client,
                    cubes_for(client, lines, LINE_CUBE),
                    LINE_CUBE,
                    buffer(bits),
                    buffer(starts),
                    buffer(out),
                    dims(problem),
                    write
                );
            } else {
                launch!(
                    walk_group,
                    client,
                    cubes_for(client, lines, 1),
                    CUBE,
                    buffer(bits),
                    buffer(starts),
                    buffer(out),
                    dims(problem),
                    write
                );
            }
        };
        walk(&offsets, &counts, false);
        let long = (2 * totals.entries / lines) as u32;
        let one = CubeCount::new_single();
        launch!(
            arrange,
            client,
            one,
            CUBE,
            buffer(&counts),
            buffer(&offsets),
            buffer(&order),
            lines as u32,
            long
        );
        walk(&offsets, &entries, true);
        if transposed {
            let sorted = empty(bits, [lines], DType::U32);
            launch!(
                sort_stretches,
                client,
                cubes_for(client, lines, LINE_CUBE),
                LINE_CUBE,
                buffer(&counts),
                buffer(&order),
                buffer(&sorted),
                dims(problem)
            );
            order = sorted;
        }
        Self {
            buffers: [order, offsets, entries],
            everything: 0,
        }
    }

    pub fn arg(&self) -> ListsLaunch {
        let [order, offsets, entries] = self.buffers.each_ref().map(buffer);
        ListsLaunch::new(order, offsets, entries, self.everything as u32)
    }
}

/// One cube a group: counts its units into `out`, or with `write`, lists them there.
#[cube(launch_unchecked)]
fn walk_group(
    bits: &[u32],
    offsets: &[u32],
    out: &mut [u32],
    dims: &Dims,
    #[comptime] write: bool,
) {
    let line = CUBE_POS as u32;
    if line < dims.heads * dims.groups {
        let mut total = 0u32;
        for round in 0..dims.words.div_ceil(CUBE) {
            let word = round * CUBE + UNIT_POS;
            let found = select(
                word < dims.words,
                bits[(line * dims.words + min(word, dims.words - 1)) as usize],
                0u32,
            );
            let sums = scan(found.count_ones());
            if write {
                list_bits(
                    found,
                    32 * word,
                    out,
                    offsets[line as usize] + total + sums.before,
                );
            }
            total += sums.total;
        }
        if comptime!(!write) {
            if UNIT_POS == 0 {
                out[line as usize] = total;
            }
        }
    }
}

/// The same for the groups that selected a unit of keys, with one unit of the cube a line.
#[cube(launch_unchecked)]
fn walk_unit(bits: &[u32], offsets: &[u32], out: &mut [u32], dims: &Dims, #[comptime] write: bool) {
    let line = ABSOLUTE_POS as u32;
    if line < dims.heads * dims.units {
        let head = line / dims.units;
        let unit = line % dims.units;
        let mut next = 0u32;
        if write {
            next = offsets[line as usize];
        }
        for round in 0..dims.groups.div_ceil(32) {
            let mut found = 0u32;
            #[unroll]
            for i in 0..32u32 {
                let group = round * 32 + i;
                let word = bits[((head * dims.groups + min(group, dims.groups - 1)) * dims.words
                    + unit / 32) as usize];
                found |= select(group < dims.groups, (word >> (unit % 32)) & 1, 0u32) << i;
            }
            if write {
                list_bits(found, 32 * round, out, next);
            }
            next += found.count_ones();
        }
        if comptime!(!write) {
            out[line as usize] = next;
        }
    }
}

/// Writes the positions of the ones in `found`, counted from `first`, to `out[start..]`.
#[cube]
fn list_bits(found: u32, first: u32, out: &mut [u32], start: u32) {
    let mut rest = found;
    for i in 0..found.count_ones() {
        out[(start + i) as usize] = first + rest.trailing_zeros();
        rest &= rest - 1;
    }
}

/// The most lines that are sorted together; otherwise a stretch is as long as a head.
const LONGEST_STRETCH: u32 = 4096;

/// Sorts each stretch of `order` by head and then by falling length. Cubes that take lines of one
/// length stay in step, and so share their loads.
#[cube(launch_unchecked)]
fn sort_stretches(counts: &[u32], order: &[u32], sorted: &mut [u32], dims: &Dims) {
    let place = ABSOLUTE_POS as u32;
    let lines = dims.heads * dims.units;
    if place < lines {
        let stretch = min(dims.units, LONGEST_STRETCH);
        let line = order[place as usize];
        let first = place - place % stretch;
        let start = line - line % dims.units;
        let own = counts[line as usize];
        let mut turn = first;
        for at in first..min(first + stretch, lines) {
            let other = order[at as usize];
            let count = counts[other as usize];
            let longer = count > own || (count == own && other < line);
            turn += u32::cast_from(other < start || (other < start + dims.units && longer));
        }
        sorted[turn as usize] = line;
    }
}

/// One cube: sums the counts into offsets, and moves lines of more than `long` entries to the front.
#[cube(launch_unchecked)]
fn arrange(counts: &[u32], offsets: &mut [u32], order: &mut [u32], lines: u32, long: u32) {
    let share = lines.div_ceil(CUBE_DIM);
    let first = min(UNIT_POS * share, lines);
    let end = min((UNIT_POS + 1) * share, lines);
    let mut own_entries = 0u32;
    let mut own_long = 0u32;
    for line in first..end {
        own_entries += counts[line as usize];
        own_long += u32::cast_from(counts[line as usize] > long);
    }
    let (entries, long_lines) = (scan(own_entries), scan(own_long));
    let mut offset = entries.before;
    let mut long_before = long_lines.before;
    for line in first..end {
        let count = counts[line as usize];
        let turn = select(
            count > long,
            long_before,
            long_lines.total + line - long_before,
        );
        order[turn as usize] = line;
        offsets[line as usize] = offset;
        offset += count;
        long_before += u32::cast_from(count > long);
    }
    if UNIT_POS == 0 {
        offsets[lines as usize] = entries.total;
    }
}
