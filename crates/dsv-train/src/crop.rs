//! Random crops. Clips are cached at a larger size, and each draw takes another part of the latent.

use dsv_data::Size;
use dsv_encoders::VideoCodec;
use dsv_random::Key;

use crate::Error;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Crop {
    /// In pixels: the cached size, then the trained one.
    sizes: [Size; 2],
    /// The same as latents, `[channels, frames, height, width]`.
    shapes: [[usize; 4]; 2],
}

impl Crop {
    pub fn new(from: Size, to: Size, codec: &dyn VideoCodec) -> Result<Self, Error> {
        let refuse = |problem: String| Err(Error::Config(format!("data.crop_from {problem}")));
        if (0..3).any(|axis| from.dims()[axis] < to.dims()[axis]) {
            return refuse(format!("is {from}, which cannot hold a crop of {to}"));
        }
        let shapes = [
            codec.latent_shape(from.dims())?,
            codec.latent_shape(to.dims())?,
        ];
        // A causal autoencoder's first latent frame is unlike the others, so it must stay first.
        let frames = to.dims()[0];
        if shapes[0][1] != from.dims()[0] && from.dims()[0] != frames {
            return refuse(format!(
                "must have {frames} frames, like data.size, since the autoencoder compresses time"
            ));
        }
        Ok(Self {
            sizes: [from, to],
            shapes,
        })
    }

    /// The first latent frame, row and column.
    fn corner(&self, key: Key) -> [usize; 3] {
        let [from, to] = self.shapes;
        [1, 2, 3].map(|axis| key.below(axis as u64, from[axis] - to[axis] + 1))
    }

    pub fn of_latent(&self, latent: &[f32], key: Key) -> Vec<f32> {
        let [frame, row, column] = self.corner(key);
        cut(latent, self.shapes, [0, frame, row, column])
    }

    /// The pixels that [`of_latent`](Self::of_latent) keeps with the same key.
    pub fn of_pixels(&self, rgb: &[u8], key: Key) -> Vec<u8> {
        let [frame, row, column] = self.corner(key);
        let factor = self.sizes[0].dims()[1] / self.shapes[0][2];
        let shapes = self.sizes.map(Size::dims).map(|[f, h, w]| [1, f, h, 3 * w]);
        cut(rgb, shapes, [0, frame, factor * row, 3 * factor * column])
    }
}

/// The box of shape `to` at `corner` of a row-major array of shape `from`.
fn cut<T: Copy>(values: &[T], [from, to]: [[usize; 4]; 2], corner: [usize; 4]) -> Vec<T> {
    let mut kept = Vec::with_capacity(to.iter().product());
    for line in 0..to[0] * to[1] * to[2] {
        let at = [line / to[2] / to[1], line / to[2] % to[1], line % to[2], 0];
        let start = (0..4).fold(0, |start, axis| {
            start * from[axis] + corner[axis] + at[axis]
        });
        kept.extend_from_slice(&values[start..start + to[3]]);
    }
    kept
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use dsv_encoders::DctCodec;

    use super::*;

    #[test]
    fn a_latents_crop_is_the_latent_of_the_pixels_crop_and_every_place_is_drawn() {
        let codec = DctCodec::new(2, 12).unwrap();
        let [from, to] = ["3x12x18", "2x8x12"].map(|size| size.parse().unwrap());
        let crop = Crop::new(from, to, &codec).unwrap();
        let rgb = Vec::from_iter((0..3 * 12 * 18 * 3).map(|at| Key::new(0, "rgb").bits(at) as u8));
        let latent = codec.encode(&rgb, [3, 12, 18]).unwrap();

        let mut seen = BTreeSet::new();
        for key in (0..300).map(|seed| Key::new(seed, "crop")) {
            let pixels = crop.of_pixels(&rgb, key);
            let expected = codec.encode(&pixels, [2, 8, 12]).unwrap();
            assert_eq!(crop.of_latent(&latent, key), expected);
            seen.insert(pixels);
        }
        assert_eq!(seen.len(), 2 * 3 * 4);
    }
}
