//! Counter-based random numbers. A value depends on its [`Key`] and its index and on nothing else,
//! so it is the same whichever thread or rank asks for it, and whatever was drawn before.
//!
//! ```
//! use dsv_random::Key;
//!
//! let (step, sample) = (12, 3);
//! let noise = Key::new(7, "noise").with(step).with(sample);
//! assert_eq!(noise.normal(1000), noise.normal(1000));
//! assert_ne!(noise.normal(1000), noise.normal(1001));
//! ```

/// Names one endless sequence of random values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(u64);

/// SplitMix64's increment: 2^64 over the golden ratio.
const GOLDEN: u64 = 0x9E37_79B9_7F4A_7C15;

/// SplitMix64's finaliser (Steele, Lea and Flood, 2014). Saved runs rest on its exact values.
fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    x ^ (x >> 31)
}

impl Key {
    /// The sequence that `seed` gives for one purpose, such as `"noise"` or a parameter's name.
    pub fn new(seed: u64, purpose: &str) -> Self {
        let root = Self(seed).with(purpose.len() as u64);
        purpose
            .bytes()
            .fold(root, |key, byte| key.with(byte.into()))
    }

    /// An independent sequence for one step, sample or block.
    #[must_use]
    pub fn with(self, part: u64) -> Self {
        Self(mix(self.bits(part) ^ GOLDEN))
    }

    /// 64 random bits.
    pub fn bits(self, index: u64) -> u64 {
        mix(self
            .0
            .wrapping_add(index.wrapping_add(1).wrapping_mul(GOLDEN)))
    }

    /// A value in `[0, 1)`.
    pub fn uniform(self, index: u64) -> f32 {
        (self.bits(index) >> 40) as f32 / (1 << 24) as f32
    }

    /// A standard normal value, by the Box-Muller transform.
    pub fn normal(self, index: u64) -> f32 {
        let bits = self.bits(index);
        let radius = ((bits >> 40) + 1) as f32 / (1 << 24) as f32;
        let turn = (bits & 0xFF_FFFF) as f32 / (1 << 24) as f32;
        (-2.0 * radius.ln()).sqrt() * (std::f32::consts::TAU * turn).cos()
    }

    /// A value in `0..bound`, or 0 when `bound` is 0.
    pub fn below(self, index: u64, bound: usize) -> usize {
        ((u128::from(self.bits(index)) * bound as u128) >> 64) as usize
    }

    /// The numbers `0..len` in random order.
    pub fn permutation(self, len: usize) -> Vec<usize> {
        let mut order: Vec<usize> = (0..len).collect();
        for last in (1..len).rev() {
            order.swap(last, self.below(last as u64, last + 1));
        }
        order
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bits_are_the_published_splitmix64_sequence() {
        let expected = [
            6457827717110365317,
            3203168211198807973,
            9817491932198370423,
        ];
        assert_eq!([0, 1, 2].map(|i| Key(1234567).bits(i)), expected);
    }

    #[test]
    fn normals_have_unit_variance_and_keys_are_uncorrelated() {
        let n = 200_000;
        let mean = |f: &dyn Fn(u64) -> f32| (0..n).map(|i| f64::from(f(i))).sum::<f64>() / n as f64;
        let (a, b) = (Key::new(0, "a").with(0), Key::new(0, "a").with(1));
        assert!(mean(&|i| a.normal(i)).abs() < 0.01);
        assert!((mean(&|i| a.normal(i).powi(2)) - 1.0).abs() < 0.02);
        assert!(mean(&|i| a.normal(i) * b.normal(i)).abs() < 0.01);
        assert!((mean(&|i| a.uniform(i)) - 0.5).abs() < 0.005);
    }

    #[test]
    fn a_permutation_holds_each_number_once() {
        let mut order = Key::new(3, "order").permutation(100);
        assert!(!order.is_sorted());
        order.sort_unstable();
        assert_eq!(order, (0..100).collect::<Vec<_>>());
    }
}
