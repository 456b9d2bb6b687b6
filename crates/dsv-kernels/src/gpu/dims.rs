//! A problem's sizes as the kernels see them. They are run-time values, so that one compiled kernel
//! serves every length and budget.

use cubecl::prelude::*;

use crate::problem::Problem;

/// Stands for "no such row".
pub const NONE: u32 = u32::MAX;

/// Starts a running maximum. It is finite, so that a row with no key yet gives 0 and not NaN.
pub const LOWEST: f32 = -1.0e30;

#[derive(CubeType, CubeLaunch)]
pub struct Dims {
    /// Heads of all batch items together.
    pub heads: u32,
    pub queries: u32,
    pub keys: u32,
    /// Queries in a group, and groups in a head.
    pub group: u32,
    pub groups: u32,
    /// Keys in a unit, and units in a head.
    pub unit: u32,
    pub units: u32,
    /// Words in a group's bitmap.
    pub words: u32,
    /// Runs in the tail; 0 without it.
    pub runs: u32,
    /// The most units that a group selected.
    pub widest: u32,
    pub scale: f32,
    /// Passed in because WGSL has no way to write it.
    pub minus_infinity: f32,
}

pub fn dims(problem: &Problem) -> DimsLaunch {
    let Problem {
        heads,
        queries,
        keys,
        pattern,
        scale,
        selected,
        ..
    } = *problem;
    DimsLaunch::new(
        heads as u32,
        queries as u32,
        keys as u32,
        pattern.group() as u32,
        pattern.groups(queries) as u32,
        pattern.unit().keys() as u32,
        pattern.units(keys) as u32,
        pattern.words(keys) as u32,
        pattern.runs(keys) as u32,
        selected.map_or(pattern.units(keys), |totals| totals.widest) as u32,
        scale,
        f32::NEG_INFINITY,
    )
}
