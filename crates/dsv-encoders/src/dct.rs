//! A video codec without parameters: the cosine transform of each block of each frame.

use std::f32::consts::PI;

use crate::{Error, VideoCodec};

const MAX_FACTOR: usize = 16;
/// Brightness, red against blue, and green against both: an orthonormal basis of RGB once scaled.
const COLOURS: [[f32; 3]; 3] = [[1.0, 1.0, 1.0], [1.0, 0.0, -1.0], [1.0, -2.0, 1.0]];
/// Puts the mean brightness of a block in -2 to 2, so that it has about unit variance.
const GAIN: f32 = 2.0;
const MID_GREY: f32 = 127.5;

/// Turns each `factor` x `factor` block of pixels into its `channels` coarsest cosine coefficients.
///
/// With all `3 * factor * factor` channels it is exactly invertible. With fewer it drops the finest
/// detail, which a diffusion model needs when a token would hold more values than the model is wide.
#[derive(Clone, Debug)]
pub struct DctCodec {
    factor: usize,
    /// One orthogonal pattern `[factor, factor, 3]` for each channel, with its squared length.
    patterns: Vec<(Vec<f32>, f32)>,
}

impl DctCodec {
    /// `factor` is 1 to 16, and `channels` 1 to `3 * factor * factor`.
    pub fn new(factor: usize, channels: usize) -> Result<Self, Error> {
        if !(1..=MAX_FACTOR).contains(&factor) {
            let problem = format!("codec.factor is {factor}; use 1 to {MAX_FACTOR}");
            return Err(Error::Invalid(problem));
        }
        let all = 3 * factor * factor;
        if !(1..=all).contains(&channels) {
            let problem =
                format!("codec.channels is {channels}; use 1 to {all} at factor {factor}");
            return Err(Error::Invalid(problem));
        }
        let mut waves: Vec<_> = (0..all)
            .map(|at| [at % 3, at / 3 / factor, at / 3 % factor])
            .collect();
        // The eye resolves colour half as finely as brightness, so colour waves count double.
        waves.sort_by_key(|&[colour, u, v]| (u * u + v * v) * if colour == 0 { 1 } else { 4 });
        let patterns = waves[..channels]
            .iter()
            .map(|&wave| pattern(factor, wave))
            .collect();
        Ok(Self { factor, patterns })
    }

    /// Checks the length of an input, and returns the number of blocks.
    fn blocks(&self, size: [usize; 3], len: usize, per_block: usize) -> Result<usize, Error> {
        let blocks = self.latent_shape(size)?[1..].iter().product();
        if len != blocks * per_block {
            let expected = blocks * per_block;
            return Err(Error::Invalid(format!(
                "got {len} values where {size:?} needs {expected}"
            )));
        }
        Ok(blocks)
    }

    /// Where each row of a block lies among the video's bytes.
    fn rows(&self, block: usize, width: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
        let factor = self.factor;
        let across = width / self.factor;
        (0..factor).map(move |row| {
            let start = ((block / across * factor + row) * width + block % across * factor) * 3;
            start..start + factor * 3
        })
    }
}

/// The wave of one colour with `u` half-periods down a block and `v` across it.
fn pattern(factor: usize, [colour, u, v]: [usize; 3]) -> (Vec<f32>, f32) {
    let cosine = |k: usize, at: usize| (PI * k as f32 * (at as f32 + 0.5) / factor as f32).cos();
    let value = |at: usize| {
        COLOURS[colour][at % 3] * cosine(u, at / 3 / factor) * cosine(v, at / 3 % factor)
    };
    let wave: Vec<f32> = (0..3 * factor * factor).map(value).collect();
    let length = GAIN / (wave.len() as f32).sqrt();
    let scale = length / dot(&wave, &wave).sqrt();
    (
        wave.iter().map(|value| value * scale).collect(),
        length * length,
    )
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

impl VideoCodec for DctCodec {
    fn id(&self) -> String {
        format!(
            "dct-v1 factor={} channels={}",
            self.factor,
            self.patterns.len()
        )
    }

    fn latent_shape(&self, [frames, height, width]: [usize; 3]) -> Result<[usize; 4], Error> {
        let factor = self.factor;
        if height % factor != 0 || width % factor != 0 {
            let problem =
                format!("height {height} and width {width} must be multiples of {factor}");
            return Err(Error::Invalid(problem));
        }
        Ok([self.patterns.len(), frames, height / factor, width / factor])
    }

    fn encode(&self, rgb: &[u8], size: [usize; 3]) -> Result<Vec<f32>, Error> {
        let blocks = self.blocks(size, rgb.len(), 3 * self.factor * self.factor)?;
        let mut latent = vec![0.0; self.patterns.len() * blocks];
        let mut pixels = Vec::new();
        for block in 0..blocks {
            pixels.clear();
            for row in self.rows(block, size[2]) {
                pixels.extend(
                    rgb[row]
                        .iter()
                        .map(|&value| f32::from(value) / MID_GREY - 1.0),
                );
            }
            for (channel, (pattern, _)) in self.patterns.iter().enumerate() {
                latent[channel * blocks + block] = dot(pattern, &pixels);
            }
        }
        Ok(latent)
    }

    fn decode(&self, latent: &[f32], size: [usize; 3]) -> Result<Vec<u8>, Error> {
        let blocks = self.blocks(size, latent.len(), self.patterns.len())?;
        let mut pixels = vec![0.0; 3 * self.factor * self.factor];
        let mut rgb = vec![0; blocks * pixels.len()];
        for block in 0..blocks {
            pixels.fill(0.0);
            for (channel, (pattern, squared_length)) in self.patterns.iter().enumerate() {
                let weight = latent[channel * blocks + block] / squared_length;
                pixels
                    .iter_mut()
                    .zip(pattern)
                    .for_each(|(pixel, value)| *pixel += weight * value);
            }
            for (at, pixel) in self.rows(block, size[2]).flatten().zip(&pixels) {
                rgb[at] = ((pixel + 1.0) * MID_GREY).round() as u8;
            }
        }
        Ok(rgb)
    }
}

#[cfg(test)]
mod tests {
    use dsv_random::Key;

    use super::*;

    const SIZE: [usize; 3] = [2, 24, 48];

    fn noise() -> Vec<u8> {
        (0..2 * 24 * 48 * 3)
            .map(|at| Key::new(0, "pixels").bits(at) as u8)
            .collect()
    }

    #[test]
    fn with_every_channel_any_video_comes_back_exactly() {
        for factor in [1, 2, 3, 8] {
            let codec = DctCodec::new(factor, 3 * factor * factor).unwrap();
            assert_eq!(
                codec
                    .decode(&codec.encode(&noise(), SIZE).unwrap(), SIZE)
                    .unwrap(),
                noise()
            );
        }
    }

    #[test]
    fn three_channels_hold_the_mean_colour_of_each_block() {
        let codec = DctCodec::new(4, 3).unwrap();
        let rgb = noise();
        let decoded = codec
            .decode(&codec.encode(&rgb, SIZE).unwrap(), SIZE)
            .unwrap();
        for (at, &value) in decoded.iter().enumerate() {
            let top = at / 3 / 48 / 4 * 4;
            let left = at / 3 % 48 / 4 * 4;
            let block =
                (0..16).map(|i| f32::from(rgb[((top + i / 4) * 48 + left + i % 4) * 3 + at % 3]));
            assert!((block.sum::<f32>() / 16.0 - f32::from(value)).abs() < 0.51);
        }
    }

    #[test]
    fn what_does_not_fit_is_refused() {
        assert!(DctCodec::new(0, 1).is_err() && DctCodec::new(2, 13).is_err());
        let codec = DctCodec::new(8, 48).unwrap();
        assert!(codec.latent_shape([1, 20, 16]).is_err());
        assert!(codec.encode(&[0; 5], SIZE).is_err() && codec.decode(&[0.0; 5], SIZE).is_err());
    }
}
