//! Bicubic resampling, in the two forms that DINOv2 meets. Its features move by more than their
//! tolerance when a pixel is rounded differently, so each follows its library exactly.

/// Pillow's weights are integers with this many bits after the point.
const FRACTION_BITS: u32 = 22;

/// Keys' cubic kernel, with the slope `a` at one.
fn cubic(x: f64, a: f64) -> f64 {
    match x.abs() {
        x @ ..1.0 => ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0,
        x @ ..2.0 => (((x - 5.0) * x + 8.0) * x - 4.0) * a,
        _ => 0.0,
    }
}

/// The `[to, from]` matrix of PyTorch's `interpolate`: four taps, with the border repeated.
pub(super) fn interpolation(from: usize, to: usize) -> Vec<f32> {
    let mut matrix = vec![0.0; to * from];
    for (at, row) in matrix.chunks_mut(from).enumerate() {
        let centre = (at as f64 + 0.5) * from as f64 / to as f64 - 0.5;
        for tap in [-1.0, 0.0, 1.0, 2.0].map(|offset| centre.floor() + offset) {
            row[(tap as usize).min(from - 1)] += cubic(tap - centre, -0.75) as f32;
        }
    }
    matrix
}

/// One axis of Pillow's `resize` followed by a centre crop: each kept pixel's first source and weights.
pub(super) struct Axis(Vec<(usize, Vec<i64>)>);

impl Axis {
    pub fn new(from: usize, to: usize, kept: usize) -> Self {
        let scale = from as f64 / to as f64;
        let spread = scale.max(1.0);
        let taps = |at: usize| {
            let centre = ((at + (to - kept) / 2) as f64 + 0.5) * scale;
            let [first, end] =
                [-2.0, 2.0].map(|reach| ((centre + reach * spread + 0.5) as usize).min(from));
            let weights =
                (first..end).map(|source| cubic((source as f64 + 0.5 - centre) / spread, -0.5));
            let unit = f64::from(1 << FRACTION_BITS) / weights.clone().sum::<f64>();
            (
                first,
                weights
                    .map(|weight| (weight * unit).round() as i64)
                    .collect(),
            )
        };
        Self((0..kept).map(taps).collect())
    }

    /// Resamples the middle axis of `[outer, length, inner]`.
    pub fn apply(&self, values: &[u8], length: usize, inner: usize) -> Vec<u8> {
        let mut resized = Vec::new();
        for line in values.chunks(length * inner) {
            for (first, weights) in &self.0 {
                resized.extend((0..inner).map(|at| {
                    let sources = line[first * inner + at..].iter().step_by(inner);
                    let sum: i64 = sources
                        .zip(weights)
                        .map(|(&value, weight)| i64::from(value) * weight)
                        .sum();
                    ((sum + (1 << (FRACTION_BITS - 1))) >> FRACTION_BITS).clamp(0, 255) as u8
                }));
            }
        }
        resized
    }
}
