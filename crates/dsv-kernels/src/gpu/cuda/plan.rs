//! The compile-time shape of one tensor-core kernel, and its map of shared memory.

use super::ptx::Registers;
use crate::problem::Problem;
use crate::{KernelPath, Unit};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pass {
    /// Holds Q and streams K and V.
    Forward,
    /// Holds Q, dO and O, and streams K and V.
    QueryGradient,
    /// Holds K and V, and streams Q and dO.
    KeyGradient,
}

/// A cube *holds* `rows` rows of one side of the attention matrix, 16 for each plane, and *streams*
/// the other side past them, `columns` at a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Plan {
    pub pass: Pass,
    pub hopper: bool,
    /// Whether the selection is of single keys, which are gathered row by row.
    pub gathered: bool,
    /// Whether this is the whole backward pass: a cube that holds tiles of keys also adds to dQ, or
    /// one that gathers keys also adds to dK and dV.
    pub fused: bool,
    pub head_dim: u32,
    pub rows: u32,
    pub columns: u32,
    /// Buffers for the streamed tiles, and for the held ones.
    pub stages: u32,
    pub held_stages: u32,
}

/// Bytes in a row of a tile's panel: 64 values.
pub const PANEL_ROW: u32 = 128;

/// Room for a Hopper kernel's barriers and job descriptions.
const CONTROL_BYTES: u32 = 512;

/// Buffers through which a fused kernel's consumers pass dS to each other, or P and dS.
pub const SCORE_STAGES: u32 = 2;

/// The pass that is the whole backward pass, if one is. It needs two consumers, and the registers
/// of each must hold half of a step's results.
pub fn fused_pass(problem: &Problem) -> Option<Pass> {
    let pass = match (problem.pattern.unit(), problem.pattern.group()) {
        (Unit::Tile128, _) => Pass::KeyGradient,
        (Unit::Key, 128) => Pass::QueryGradient,
        _ => return None,
    };
    (problem.path == KernelPath::Hopper && problem.head_dim == 128).then_some(pass)
}

impl Plan {
    pub fn new(pass: Pass, problem: &Problem, shared_limit: usize) -> Self {
        let group = problem.pattern.group() as u32;
        let head_dim = problem.head_dim as u32;
        let gathered = problem.pattern.unit() == Unit::Key;
        let tile = if gathered {
            128
        } else {
            problem.pattern.unit().keys() as u32
        };
        let hopper = problem.path == KernelPath::Hopper;
        let fused = fused_pass(problem) == Some(pass);
        let (rows, columns, stages, held_stages) = match (hopper, pass) {
            _ if fused => (128, 64, 3, 1),
            (true, Pass::Forward) => (group, tile, 3, 1),
            (true, Pass::QueryGradient) => (group, 64, 4, if head_dim == 64 { 2 } else { 1 }),
            (true, Pass::KeyGradient) => (tile, 64, if gathered { 2 } else { 3 }, 2),
            (false, Pass::Forward) if head_dim <= 128 => (group, 64, 2, 1),
            (false, Pass::KeyGradient) => {
                (64, group.min(if head_dim <= 128 { 64 } else { 32 }), 2, 1)
            }
            (false, _) => (group.min(64), if head_dim <= 128 { 64 } else { 32 }, 2, 1),
        };
        let mut plan = Self {
            pass,
            hopper,
            gathered,
            fused,
            head_dim,
            rows,
            columns,
            stages,
            held_stages,
        };
        // Cards with 99 KiB of shared memory need narrower steps for the widest heads.
        if !hopper && plan.shared_bytes() as usize > shared_limit {
            plan.columns /= 2;
        }
        plan
    }

    /// Whether the cube adds to the dK and dV of the keys that it streams.
    pub fn scatters(self) -> bool {
        self.fused && self.gathered
    }

    /// Units that compute: a plane for each 16 rows.
    pub fn consumers(self) -> u32 {
        2 * self.rows
    }

    /// Columns of the result that one cube computes. dK and dV of a wide head would not fit in
    /// registers together, so two cubes share them.
    pub fn result_dim(self) -> u32 {
        match self.pass {
            Pass::KeyGradient if self.head_dim > 128 => self.head_dim / 2,
            _ => self.head_dim,
        }
    }

    /// Whether Hopper's dQ kernel keeps Q and dO in registers. When dS is of their size, CUDA 13.0's
    /// assembler gives it the same registers as Q, so then they stay in shared memory.
    pub fn holds_in_registers(self) -> bool {
        self.head_dim != self.columns
    }

    /// A plane's f32 sums: 16 rows of `columns`.
    pub fn sums(name: &'static str, columns: u32) -> Registers {
        Registers {
            name,
            len: columns as usize / 2,
        }
    }

    /// A plane's bf16 left operand: 16 rows of `columns`.
    pub fn operand(name: &'static str, columns: u32) -> Registers {
        Registers {
            name,
            len: columns as usize / 4,
        }
    }

    pub fn tile_bytes(self, rows: u32) -> u32 {
        self.head_dim.div_ceil(64) * rows * PANEL_ROW
    }

    /// Tiles in each held stage. The `mma` path passes O through the stream's buffers.
    pub fn held_tiles(self) -> u32 {
        match self.pass {
            Pass::Forward => 1,
            Pass::QueryGradient if self.hopper => 3,
            _ => 2,
        }
    }

    /// Bytes beside each step: a bias for each key, or the queries' statistics and then a byte for
    /// each held row of the tail. A fused kernel adds the queries' place, or that of each key.
    pub fn side_bytes(self) -> u32 {
        if self.pass == Pass::KeyGradient {
            self.statistics_bytes() + self.rows + if self.fused { 16 } else { 0 }
        } else {
            self.columns * if self.fused { 8 } else { 4 }
        }
    }

    /// An exponent and a delta for each streamed query, and in a fused kernel a bf16 scale.
    pub fn statistics_bytes(self) -> u32 {
        self.columns * if self.fused { 10 } else { 8 }
    }

    /// Shared memory holds the held tiles, the two streams, any buffers for dS and dQ, the sides,
    /// and the control words.
    pub fn stream_offset(self, stream: u32) -> u32 {
        self.held_stages * self.held_tiles() * self.tile_bytes(self.rows)
            + stream * self.stages * self.tile_bytes(self.columns)
    }

    pub fn scores_offset(self) -> u32 {
        self.stream_offset(2)
    }

    pub fn outbox_offset(self) -> u32 {
        self.scores_offset() + SCORE_STAGES * self.rows * PANEL_ROW
    }

    pub fn side_offset(self) -> u32 {
        match (self.fused, self.gathered) {
            (true, false) => self.outbox_offset() + 4 * self.columns * self.head_dim,
            (true, true) => self.outbox_offset(),
            (false, _) => self.stream_offset(2),
        }
    }

    pub fn control_offset(self) -> u32 {
        self.side_offset() + self.stages * self.side_bytes()
    }

    pub fn shared_bytes(self) -> u32 {
        self.control_offset() + if self.hopper { CONTROL_BYTES } else { 0 }
    }
}
