//! Pretrained autoencoders, run over a clip a few frames at a time.

mod causal;
mod design;
mod kl;
mod layer;
mod tiny;
mod wan;

use std::ops::Range;

use burn::tensor::Device;
use dsv_weights::Place;

use crate::nn::{Resident, download, require_length, upload, working_values};
use crate::{Error, VideoCodec};
use causal::History;
use design::{Design, Geometry, Halves};

/// An autoencoder of the TAESD family, an `AutoencoderKL` or an `AutoencoderKLWan`. A latent is the
/// mean of the encoder's distribution, shifted and scaled as the model's config says.
pub struct Autoencoder {
    id: String,
    geometry: Geometry,
    piece: Option<usize>,
    model: Resident<Halves>,
}

impl Autoencoder {
    /// Opens a model, or the `vae` of a pipeline. The files are fetched and checked now; the
    /// weights are loaded by the first `encode` or `decode`.
    pub fn open(place: &Place, device: &Device) -> Result<Self, Error> {
        let Design {
            id,
            geometry,
            build,
        } = Design::open(place)?;
        Ok(Self {
            id,
            geometry,
            piece: None,
            model: Resident::new(device, build)?,
        })
    }

    /// Works on this many latent frames at a time, rather than as many as suit the device.
    pub fn with_piece(self, latent_frames: usize) -> Self {
        Self {
            piece: Some(latent_frames.max(1)),
            ..self
        }
    }

    /// The latent's channels.
    pub fn channels(&self) -> usize {
        self.geometry.scaling.len()
    }

    /// Pixels down and across a latent cell.
    pub fn factor(&self) -> usize {
        self.geometry.factor
    }

    /// Frames to each latent frame after the first. A clip has a multiple of this, plus one.
    pub fn frame_factor(&self) -> usize {
        self.geometry.frame_factor
    }

    /// As [`decode`](VideoCodec::decode), before rounding and clipping: 0 is black and 1 is white.
    pub fn decode_floats(&self, latent: &[f32], size: [usize; 3]) -> Result<Vec<f32>, Error> {
        self.decode_as(latent, size, |value| value)
    }

    fn decode_as<T: Send + 'static>(
        &self,
        latent: &[f32],
        size: [usize; 3],
        convert: fn(f32) -> T,
    ) -> Result<Vec<T>, Error> {
        let shape @ [channels, frames, down, across] = self.latent_shape(size)?;
        require_length(latent.len(), &shape)?;
        let latent = latent.to_vec();
        let geometry = self.geometry.clone();
        let piece = self.piece;
        self.model.run(move |model, device| {
            let cells = down * across;
            let area = size[1] * size[2];
            let mut rgb = Vec::with_capacity(size[0] * area * 3);
            let mut history = History::default();
            for piece in pieces(&geometry, piece, frames, area, device) {
                let mut values = Vec::new();
                for frame in piece.clone() {
                    for (channel, (mean, scale)) in geometry.scaling.iter().enumerate() {
                        let plane = &latent[(channel * frames + frame) * cells..][..cells];
                        values.extend(plane.iter().map(|value| value / scale + mean));
                    }
                }
                let x = upload(values, [piece.len(), channels, down, across], device);
                for planes in
                    download(layer::run(&model.decoder, x, &mut history))?.chunks(3 * area)
                {
                    rgb.extend((0..3 * area).map(|at| convert(planes[at % 3 * area + at / 3])));
                }
                history.started = true;
            }
            Ok(rgb)
        })
    }
}

/// Runs of latent frames, by default as long as keeps the widest layer within the working memory.
fn pieces(
    geometry: &Geometry,
    piece: Option<usize>,
    frames: usize,
    area: usize,
    device: &Device,
) -> impl Iterator<Item = Range<usize>> + use<> {
    let widest = geometry.width * geometry.frame_factor * area;
    let step = piece
        .unwrap_or(working_values(device) / widest)
        .clamp(1, frames);
    (0..frames)
        .step_by(step)
        .map(move |first| first..frames.min(first + step))
}

impl VideoCodec for Autoencoder {
    fn id(&self) -> String {
        self.id.clone()
    }

    fn latent_shape(
        &self,
        size @ [frames, height, width]: [usize; 3],
    ) -> Result<[usize; 4], Error> {
        let factor = self.factor();
        let step = self.frame_factor();
        if size.contains(&0) {
            return Err(Error::Invalid(format!(
                "a clip of {frames}x{height}x{width} is empty"
            )));
        }
        if height % factor != 0 || width % factor != 0 {
            return Err(Error::Invalid(format!(
                "height {height} and width {width} must be multiples of {factor}"
            )));
        }
        let whole = (frames - 1) / step;
        if whole * step + 1 != frames {
            let fewer = whole * step + 1;
            return Err(Error::Invalid(format!(
                "this autoencoder takes {step}n + 1 frames, not {frames}; use {fewer} or {}",
                fewer + step
            )));
        }
        Ok([self.channels(), whole + 1, height / factor, width / factor])
    }

    fn encode(&self, rgb: &[u8], size: [usize; 3]) -> Result<Vec<f32>, Error> {
        let [channels, frames, down, across] = self.latent_shape(size)?;
        require_length(rgb.len(), &[size[0], size[1], size[2], 3])?;
        let rgb = rgb.to_vec();
        let geometry = self.geometry.clone();
        let piece = self.piece;
        self.model.run(move |model, device| {
            let cells = down * across;
            let area = size[1] * size[2];
            let (mut latent, mut history) =
                (vec![0.0; channels * frames * cells], History::default());
            let frames_before = |frame: usize| {
                frame
                    .checked_sub(1)
                    .map_or(0, |whole| 1 + whole * geometry.frame_factor)
            };
            for piece in pieces(&geometry, piece, frames, area, device) {
                let (first, end) = (frames_before(piece.start), frames_before(piece.end));
                let mut values = Vec::with_capacity((end - first) * 3 * area);
                for frame in rgb[first * 3 * area..end * 3 * area].chunks(3 * area) {
                    for colour in 0..3 {
                        values.extend(
                            frame
                                .chunks_exact(3)
                                .map(|pixel| f32::from(pixel[colour]) / 255.0),
                        );
                    }
                }
                let x = upload(values, [end - first, 3, size[1], size[2]], device);
                let planes = download(layer::run(&model.encoder, x, &mut history))?;
                for (at, plane) in planes.chunks(cells).enumerate() {
                    let frame = piece.start + at / channels;
                    let channel = at % channels;
                    let (mean, scale) = geometry.scaling[channel];
                    let slots = &mut latent[(channel * frames + frame) * cells..];
                    slots
                        .iter_mut()
                        .zip(plane)
                        .for_each(|(slot, value)| *slot = (value - mean) * scale);
                }
                history.started = true;
            }
            Ok(latent)
        })
    }

    fn decode(&self, latent: &[f32], size: [usize; 3]) -> Result<Vec<u8>, Error> {
        self.decode_as(latent, size, |value| (value * 255.0).round() as u8)
    }

    fn unload(&self) {
        self.model.unload();
    }
}
