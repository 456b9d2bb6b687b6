//! The planner against brute force, hand-worked cases and the measured kernels.

mod choice;
mod clusters;
mod placement;
mod traffic;

use dsv_random::Key;

/// `count` numbers from `low` to `high`.
fn draws(seed: u64, count: usize, low: f64, high: f64) -> Vec<f64> {
    let share = |at| Key::new(seed, "test").below(at as u64, 10_001) as f64 / 10_000.0;
    (0..count)
        .map(|at| low + (high - low) * share(at))
        .collect()
}
