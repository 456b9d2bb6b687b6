//! Validated sizes, as every path receives them.

use crate::{KernelPath, Pattern};

/// The widest head, or low-rank row, that the kernels take.
pub(crate) const HEAD_DIM_LIMIT: u64 = 256;

/// What the host knows of a selection without reading it back. For a part of one, they are bounds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Totals {
    /// Units selected, over all groups.
    pub entries: usize,
    /// The most that one group selected.
    pub widest: usize,
}

/// One call of attention.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Problem {
    pub path: KernelPath,
    /// Heads of all batch items together.
    pub heads: usize,
    pub queries: usize,
    pub keys: usize,
    /// After padding.
    pub head_dim: usize,
    /// Multiplies Q·K.
    pub scale: f32,
    pub pattern: Pattern,
    /// `None` when every key is selected and there is no bitmap.
    pub selected: Option<Totals>,
    /// Left to other work.
    pub spare_multiprocessors: usize,
}

/// One call of a scoring kernel. A *line* is `proxies` consecutive query rows; its score for a unit
/// is their mean softmax mass on that unit's key rows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scoring {
    /// Heads of all batch items together.
    pub heads: usize,
    pub query_rows: usize,
    pub proxies: usize,
    pub key_rows: usize,
    pub rows_per_unit: usize,
    /// The last key row's weight, below 1 when it stands for a short run.
    pub last_weight: f32,
    /// Columns of a row, after padding.
    pub rank: usize,
    pub scale: f32,
}

/// What a top-k selects in each line.
#[derive(Clone, Debug)]
pub(crate) struct Quota {
    /// Units for each head of each batch item.
    pub counts: Vec<u32>,
    /// For each line of a head, `each` units that rank above all others, the first highest.
    pub required: Vec<u32>,
    pub each: usize,
}

/// Some heads and some units of a bitmap.
#[derive(Clone, Debug)]
pub(crate) struct Part {
    /// A batch item's lines, the first that is kept, and how many are.
    pub item_lines: usize,
    pub first_line: usize,
    pub kept_lines: usize,
    /// Lines in the result.
    pub lines: usize,
    /// Words in a line of the bitmap, and in one of the result.
    pub words: [usize; 2],
    /// For each unit of the result, that of the bitmap.
    pub units: Vec<u32>,
}

impl Scoring {
    /// Lines in each head.
    pub fn lines(&self) -> usize {
        self.query_rows.div_ceil(self.proxies)
    }

    pub fn units(&self) -> usize {
        self.key_rows.div_ceil(self.rows_per_unit)
    }
}
