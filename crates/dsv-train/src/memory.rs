//! A rough account of what a training step holds in memory.

use dsv_dit::Dit;

use crate::Error;
use crate::config::Config;

const GIB: f64 = (1_u64 << 30) as f64;
/// Blocks are recomputed, unless the config says otherwise, once keeping them would take this much.
const RECOMPUTE_ABOVE: f64 = 4.0 * GIB;

/// Bytes that one block keeps for its backward pass, at least.
fn block_bytes(config: &Config, tokens: usize) -> f64 {
    let dit = config.dit();
    4.0 * (config.train.batch * tokens) as f64 * (24 * dit.width() + 4 * dit.ffn_dim) as f64
}

pub(crate) fn should_recompute(config: &Config, tokens: usize) -> bool {
    let kept = block_bytes(config, tokens) * config.model.layers as f64;
    config.train.recompute.unwrap_or(kept > RECOMPUTE_ABOVE)
}

/// Refuses to train on the CPU what cannot fit, where the system tells how much memory it has.
pub(crate) fn check_host(config: &Config, tokens: usize) -> Result<(), Error> {
    let Some(total) = host_bytes() else {
        return Ok(());
    };
    let blocks = if should_recompute(config, tokens) {
        1
    } else {
        config.model.layers
    };
    // Each parameter has a value, a gradient and two moments.
    let needed = 16.0 * Dit::parameter_count(&config.dit())? as f64
        + block_bytes(config, tokens) * blocks as f64;
    if needed <= total {
        return Ok(());
    }
    Err(Error::Device(format!(
        "this model at {tokens} tokens needs over {:.0} GiB of memory and the machine has {:.0}; \
         choose a smaller --model, --size or train.batch",
        needed / GIB,
        total / GIB
    )))
}

fn host_bytes() -> Option<f64> {
    let info = std::fs::read_to_string("/proc/meminfo").ok()?;
    let kib: f64 = info
        .strip_prefix("MemTotal:")?
        .split_whitespace()
        .next()?
        .parse()
        .ok()?;
    Some(kib * 1024.0)
}
