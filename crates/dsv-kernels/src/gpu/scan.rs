//! A prefix sum over one cube of 256 units, without plane operations.

use cubecl::prelude::*;

#[derive(CubeType)]
pub struct Sums {
    /// Over the units before this one.
    pub before: u32,
    pub total: u32,
}

/// Every unit of the cube must call this together.
#[cube]
pub fn scan(value: u32) -> Sums {
    let mut values = Shared::<[u32]>::new_slice(256usize);
    let mut sixteens = Shared::<[u32]>::new_slice(16usize);
    let position = UNIT_POS as usize;
    values[position] = value;
    sync_cube();
    let mut before = 0u32;
    #[unroll]
    for i in 0..16usize {
        before += select(i < position % 16, values[position / 16 * 16 + i], 0u32);
    }
    if position % 16 == 15 {
        sixteens[position / 16] = before + value;
    }
    sync_cube();
    let mut total = 0u32;
    #[unroll]
    for i in 0..16usize {
        before += select(i < position / 16, sixteens[i], 0u32);
        total += sixteens[i];
    }
    Sums { before, total }
}
