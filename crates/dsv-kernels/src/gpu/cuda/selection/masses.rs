//! The scores themselves, for the profiler and the predictors' targets.

use burn::tensor::DType;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use dsv_compute::launch::{CUBE, buffer, empty, launch};

use super::scores::{LINES, Rows, cubes, own_line, rows};
use crate::gpu::cuda::tile::{lane, plane};
use crate::problem::Scoring;

/// Every line's scores, flat.
pub fn scores_on_tensor_cores(queries: CubeTensor, keys: CubeTensor, sizes: Scoring) -> CubeTensor {
    let tensors = [queries, keys].map(into_contiguous);
    let len = sizes.heads * sizes.lines() * sizes.units();
    let out = empty(&tensors[0], [len], DType::F32);
    launch!(
        score_eight_lines,
        &out.client,
        CubeCount::new_1d(cubes(&sizes) as u32),
        CUBE,
        rows(&tensors, &sizes, 0),
        buffer(&out)
    );
    out
}

#[cube(launch_unchecked)]
fn score_eight_lines(rows: &Rows, out: &mut [f32]) {
    let proxies = rows.load_proxies();
    let exponents = rows.exponents(&proxies);
    for word in range_stepped(plane(), rows.units.div_ceil(32), LINES) {
        let scores = rows.scores(word, &proxies, &exponents);
        #[unroll]
        for i in 0..8usize {
            let line = rows.line(own_line(comptime!(i % 2)));
            let unit = 32 * word + lane() / 4 + comptime!(i as u32 / 2 * 8);
            if line < rows.lines && unit < rows.units {
                out[((rows.head() * rows.lines + line) * rows.units + unit) as usize] = scores[i];
            }
        }
    }
}
