//! Several ranks against one, and what happens when one of them fails.

mod attention;
mod collectives;
mod failures;
mod launchers;
mod learning;
mod model;
mod processes;
mod saving;

use std::io::Write;

use burn::tensor::{Device, Int, Tensor, TensorData};
use dsv_comm::{Timeouts, World};
use dsv_kernels::{Pattern, Selection};
use dsv_planner::Grain;
use dsv_random::Key;

/// Runs `work` on each of `ranks` threads.
fn on_ranks<T: Send>(ranks: usize, work: impl Fn(World) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let worlds = World::threads(ranks, Timeouts::default()).unwrap();
        let spawn = |world| scope.spawn(|| work(world));
        let threads: Vec<_> = worlds.into_iter().map(spawn).collect();
        threads.into_iter().map(|it| it.join().unwrap()).collect()
    })
}

fn normal<const D: usize>(seed: u64, shape: [usize; D], device: &Device) -> Tensor<D> {
    let (key, len) = (Key::new(seed, "test"), shape.iter().product::<usize>());
    let values = (0..len as u64).map(|at| key.normal(at)).collect();
    Tensor::from_data(TensorData::new::<f32, _>(values, shape), device)
}

fn read<const D: usize>(x: Tensor<D>) -> Vec<f32> {
    x.try_into_vec_as().unwrap()
}

fn rows<const D: usize>(x: &Tensor<D>, axis: usize, rows: &[usize]) -> Tensor<D> {
    let rows = TensorData::new(rows.iter().map(|&it| it as i32).collect(), [rows.len()]);
    x.clone()
        .select(axis, Tensor::<1, Int>::from_data(rows, &x.device()))
}

/// Every value is within `tolerance` times the largest that was expected.
#[track_caller]
fn assert_close(found: &[f32], expected: &[f32], tolerance: f32, what: &str) {
    let largest = expected.iter().fold(0.0_f32, |most, it| most.max(it.abs()));
    assert!(found.len() == expected.len() && largest > 0.0, "{what}");
    for (at, (found, expected)) in found.iter().zip(expected).enumerate() {
        let near = (found - expected).abs() <= tolerance * largest;
        assert!(near, "{what}: value {at} is {found}, not {expected}");
    }
}

/// Each token's place in a video of frames of 15 x 15.
fn positions(tokens: usize) -> Vec<[u32; 3]> {
    let place = |at| [at / 225, at / 15 % 15, at % 15];
    (0..tokens as u32).map(place).collect()
}

fn grain(pattern: Pattern) -> Grain {
    Grain::new(pattern.group(), pattern.unit().keys(), pattern.tail())
}

/// Heads grow denser from the first to the last, and some groups of the first select nothing.
fn pinned(pattern: Pattern, [batch, heads, tokens]: [usize; 3], device: &Device) -> Selection {
    let list = |item: usize, head: usize, group: usize| {
        let key = Key::new((item * 100 + head) as u64, "selection").with(group as u64);
        let density = 0.08 * (head + group % 2) as f32;
        let units = 0..pattern.units(tokens);
        units
            .filter(|&it| key.uniform(it as u64) < density)
            .collect()
    };
    Selection::from_lists(pattern, [batch, heads, tokens, tokens], device, list).unwrap()
}

/// Whether a test can go on. Otherwise it says that it skips, or fails if `required` is set.
fn has(present: bool, what: &str, required: &str) -> bool {
    if !present {
        assert!(std::env::var_os(required).is_none(), "{what} is required");
        // `eprintln!` would be captured.
        let _ = writeln!(std::io::stderr(), "SKIPPED: this test needs {what}");
    }
    present
}
