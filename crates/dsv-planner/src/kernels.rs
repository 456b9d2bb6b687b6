//! The time of work on one GPU. The rates of attention and selection are fitted to the figures at
//! 131,072 tokens in `docs/performance.md`; the other two are assumed.

/// Multiplications and additions a second, counting seven products.
const DENSE_FLOPS: f64 = 602e12;
const TILE_FLOPS: f64 = 539e12;
const SINGLE_KEY_FLOPS: f64 = 400e12;

/// Selection's seconds for each pair of a query and a key in one head.
const TILE_SELECTION: f64 = 4.9e-15;
const SINGLE_KEY_SELECTION: f64 = 8.2e-14;

/// The fixed cost of one pass of attention, and of one selection.
pub(crate) const CALL_SECONDS: f64 = 0.15e-3;
const SELECTION_SECONDS: f64 = 0.33e-3;

const LINEAR_FLOPS: f64 = 500e12;
const MEMORY_BYTES_A_SECOND: f64 = 2.5e12;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernels {
    /// Relative to an H100.
    pub speed: f64,
    /// Keys in a unit of selection; `None` for dense attention.
    pub unit: Option<usize>,
}

impl Kernels {
    /// The forward and the backward pass over `pairs` of a query and a key, without the fixed cost.
    /// They are taken to share the time as they share the products: two and five.
    pub fn attention(self, pairs: f64, head_dim: f64) -> [f64; 2] {
        let rate = match self.unit {
            None => DENSE_FLOPS,
            Some(1) => SINGLE_KEY_FLOPS,
            Some(_) => TILE_FLOPS,
        };
        [2.0, 5.0].map(|products| products * 2.0 * pairs * head_dim / (rate * self.speed))
    }

    /// Choosing among `pairs`.
    pub fn selection(self, pairs: f64) -> f64 {
        match self.unit {
            None => 0.0,
            Some(1) => SELECTION_SECONDS + pairs * SINGLE_KEY_SELECTION / self.speed,
            Some(_) => SELECTION_SECONDS + pairs * TILE_SELECTION / self.speed,
        }
    }

    pub fn linear(self, flops: f64) -> f64 {
        flops / (LINEAR_FLOPS * self.speed)
    }

    /// Reading `bytes` and writing them elsewhere.
    pub fn copy(self, bytes: f64) -> f64 {
        2.0 * bytes / (MEMORY_BYTES_A_SECOND * self.speed)
    }
}
