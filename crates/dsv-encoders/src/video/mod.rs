//! Pretrained autoencoders, run over a clip a few frames at a time, and over a large one in strips.

mod causal;
mod design;
mod kl;
mod layer;
mod strips;
mod tiny;
mod wan;
mod wan_file;

use std::ops::Range;
use std::path::Path;

use burn::tensor::{Device, Tensor};
use dsv_weights::Place;

use crate::nn::{Resident, download, join, on_gpu, require_length, upload, working_values};
use crate::{Error, VideoCodec};
use causal::History;
use design::{Design, Geometry, Halves};

/// An autoencoder of the TAESD family, an `AutoencoderKL` or an `AutoencoderKLWan`. A latent is the
/// mean of the encoder's distribution, shifted and scaled as the model's config says.
pub struct Autoencoder {
    id: String,
    geometry: Geometry,
    piece: Option<usize>,
    strip: Option<usize>,
    model: Resident<Halves>,
}

impl Autoencoder {
    /// Opens a model, or the `vae` of a pipeline. The files are fetched and checked now; the
    /// weights are loaded by the first `encode` or `decode`.
    pub fn open(place: &Place, device: &Device) -> Result<Self, Error> {
        Self::new(Design::open(place)?, device)
    }

    /// Opens Wan 2.1's autoencoder from one file, as ComfyUI keeps it.
    pub fn open_file(path: &Path, device: &Device) -> Result<Self, Error> {
        Self::new(Design::open_file(path)?, device)
    }

    fn new(design: Design, device: &Device) -> Result<Self, Error> {
        let Design {
            id,
            geometry,
            build,
        } = design;
        Ok(Self {
            id,
            geometry,
            piece: None,
            strip: None,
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

    /// Works on this many columns of latent cells at a time, rather than on the whole picture unless
    /// it is large. An `AutoencoderKL` always takes the whole.
    pub fn with_strip(self, cells: usize) -> Self {
        Self {
            strip: Some(cells.max(1)),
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

    fn decode_as<T: Clone + Send + 'static>(
        &self,
        latent: &[f32],
        size: [usize; 3],
        convert: impl Fn(f32) -> T + Send + 'static,
    ) -> Result<Vec<T>, Error> {
        let shape @ [channels, frames, down, across] = self.latent_shape(size)?;
        require_length(latent.len(), &shape)?;
        let latent = latent.to_vec();
        let geometry = self.geometry.clone();
        let Self { piece, strip, .. } = *self;
        self.model.run(move |model, device| {
            let cells = down * across;
            let [_, height, width] = size;
            let factor = geometry.factor;
            let split = strips::of_decoder(&model.decoder, factor);
            let (coarse, fine) = model.decoder.split_at(split.map_or(0, |it| it.0));
            let mut rgb = vec![convert(0.0); size[0] * height * width * 3];
            // The coarse layers are a small part of the work, and run again for each strip.
            for strip in strips::strips(&geometry, [down, across], split.map(|it| it.1), strip) {
                let mut history = History::default();
                let mut pictures = rgb.chunks_mut(height * width * 3);
                let columns = strip.own.len() * factor;
                for piece in pieces(
                    &geometry,
                    piece,
                    frames,
                    height * strip.seen.len() * factor,
                    device,
                ) {
                    let mut values = Vec::new();
                    for frame in piece.clone() {
                        for (channel, (mean, scale)) in geometry.scaling.iter().enumerate() {
                            let plane = &latent[(channel * frames + frame) * cells..][..cells];
                            values.extend(plane.iter().map(|value| value / scale + mean));
                        }
                    }
                    let x = upload(values, [piece.len(), channels, down, across], device);
                    let x = layer::run(coarse, x, &mut history).narrow(
                        3,
                        strip.seen.start,
                        strip.seen.len(),
                    );
                    let x =
                        layer::run(fine, x, &mut history).narrow(3, strip.lead() * factor, columns);
                    let pixels = download(x.permute([0, 2, 3, 1]))?;
                    for (part, picture) in pixels.chunks(height * columns * 3).zip(&mut pictures) {
                        for (part, row) in
                            part.chunks(columns * 3).zip(picture.chunks_mut(width * 3))
                        {
                            let slots = row[strip.own.start * factor * 3..].iter_mut();
                            slots
                                .zip(part)
                                .for_each(|(slot, &value)| *slot = convert(value));
                        }
                    }
                    history.started = true;
                }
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
    // A GPU's pool has pages of the largest size so far, and keeps the smaller ones that it has
    // outgrown until the card is full. So it is shown the largest first.
    if on_gpu(device) && widest > working_values(device) {
        drop(Tensor::<1>::empty([widest / 3 * 4], device));
    }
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
        let Self { piece, strip, .. } = *self;
        self.model.run(move |model, device| {
            let cells = down * across;
            let factor = geometry.factor;
            let split = strips::of_encoder(&model.encoder, factor);
            let (fine, coarse) = model
                .encoder
                .split_at(split.map_or(model.encoder.len(), |it| it.0));
            let strips = strips::strips(&geometry, [down, across], split.map(|it| it.1), strip);
            let widest = strips
                .iter()
                .map(|it| it.seen.len())
                .max()
                .unwrap_or(across);
            let pieces = Vec::from_iter(pieces(
                &geometry,
                piece,
                frames,
                size[1] * widest * factor,
                device,
            ));
            let frames_before = |frame: usize| {
                frame
                    .checked_sub(1)
                    .map_or(0, |whole| 1 + whole * geometry.frame_factor)
            };
            let mut parts = vec![Vec::new(); pieces.len()];
            for strip in strips {
                let mut history = History::default();
                for (piece, parts) in pieces.iter().zip(&mut parts) {
                    let [first, end] = [piece.start, piece.end].map(frames_before);
                    let columns = strip.seen.len() * factor;
                    let rows = rgb
                        .chunks(size[2] * 3)
                        .take(end * size[1])
                        .skip(first * size[1]);
                    let values =
                        rows.flat_map(|row| &row[strip.seen.start * factor * 3..][..columns * 3]);
                    let values = values.map(|&value| f32::from(value) / 255.0).collect();
                    let x = upload(values, [end - first, size[1], columns, 3], device)
                        .permute([0, 3, 1, 2]);
                    parts.push(layer::run(fine, x, &mut history).narrow(
                        3,
                        strip.lead(),
                        strip.own.len(),
                    ));
                    history.started = true;
                }
            }
            let mut latent = vec![0.0; channels * frames * cells];
            let mut history = History::default();
            for (piece, parts) in pieces.into_iter().zip(parts) {
                let planes = download(layer::run(coarse, join(parts, 3), &mut history))?;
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
        // The same as `round`, which is a call for each value.
        let half = 0.5_f32.next_down();
        self.decode_as(latent, size, move |value| (value * 255.0 + half) as u8)
    }

    fn unload(&self) {
        self.model.unload();
    }
}
