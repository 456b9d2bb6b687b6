//! The weights that training starts from.

use dsv_random::Key;
use rayon::prelude::*;

use crate::{DitConfig, rope};

/// Radians a token above which a rotated pair tells neighbours apart.
const FAST_RATE: f64 = 0.1;
const LOCAL_BIAS: f32 = 1.5;
const LOCAL_GAIN: f32 = 1.0;
const LOCAL_GATE: f32 = 0.5;

/// `name` is diffusers' and `shape` the model's own.
pub(crate) fn initial_values(
    name: &str,
    shape: &[usize],
    config: &DitConfig,
    seed: u64,
) -> Vec<f32> {
    let zero = ["proj_out", "time_proj", "bias"]
        .iter()
        .any(|part| name.contains(part));
    let mut values = scaled_normal(name, shape, zero, seed);
    if config.local_init {
        favour_neighbours(name, &mut values, config);
    }
    values
}

/// Unless `zero`, a vector is 1 and any other tensor is normal with variance 1 / inputs.
pub(crate) fn scaled_normal(name: &str, shape: &[usize], zero: bool, seed: u64) -> Vec<f32> {
    let (mean, deviation) = match *shape {
        _ if zero => (0.0, 0.0),
        [inputs, _] | [_, _, .., inputs] => (0.0, (inputs as f32).sqrt().recip()),
        _ => (1.0, 0.0),
    };
    if deviation == 0.0 {
        return vec![mean; shape.iter().product()];
    }
    let key = Key::new(seed, name);
    let indices = (0..shape.iter().product()).into_par_iter();
    indices
        .map(|at: usize| mean + deviation * key.normal(at as u64))
        .collect()
}

/// A vector that queries and keys share scores `cos(rate * distance)` once rotated, which is highest
/// for neighbours. This adds one to the pairs that turn fast, and opens the blocks' gates.
fn favour_neighbours(name: &str, values: &mut [f32], config: &DitConfig) {
    let rates = rope::rates(config.head_dim);
    let fast = |at: usize| rates[at % config.head_dim / 2].1 >= FAST_RATE;
    let is_gate = |at: usize| at / config.width() % 3 == 2;
    let (applies, added): (&dyn Fn(usize) -> bool, _) = match name.splitn(3, '.').nth(2) {
        Some("attn1.to_q.bias" | "attn1.to_k.bias") => (&fast, LOCAL_BIAS),
        Some("attn1.norm_q.weight" | "attn1.norm_k.weight") => (&fast, LOCAL_GAIN),
        Some("scale_shift_table") => (&is_gate, LOCAL_GATE),
        _ => return,
    };
    let chosen = values.iter_mut().enumerate().filter(|(at, _)| applies(*at));
    chosen.for_each(|(_, value)| *value += added);
}
