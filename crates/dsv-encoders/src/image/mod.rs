//! Features of single frames, for comparing samples with real clips.

mod dinov2;
mod resize;

use burn::tensor::Device;
use dsv_weights::Place;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Error;
use crate::nn::{
    Loader, Resident, download, identify, parse_config, require_length, unsupported, upload,
};
use dinov2::{Config, Dinov2};
use resize::Axis;

const FRAMES_AT_ONCE: usize = 16;
const MAX_EDGE: usize = 2048;

/// `preprocessor_config.json`.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Preparation {
    size: Edge,
    crop_size: Crop,
    image_mean: [f32; 3],
    image_std: [f32; 3],
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Edge {
    shortest_edge: usize,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Crop {
    height: usize,
    width: usize,
}

impl Preparation {
    /// Resizes, crops and normalises frames into `[frames, 3, crop height, crop width]`.
    fn apply(&self, rgb: &[u8], height: usize, width: usize) -> Vec<f32> {
        let scaled = |edge: usize| edge * self.size.shortest_edge / height.min(width);
        let crop = self.crop_size;
        let rgb = Axis::new(width, scaled(width), crop.width).apply(rgb, width, 3);
        let rgb =
            Axis::new(height, scaled(height), crop.height).apply(&rgb, height, 3 * crop.width);
        let mut values = Vec::with_capacity(rgb.len());
        for frame in rgb.chunks(3 * crop.height * crop.width) {
            for (colour, (mean, deviation)) in
                self.image_mean.iter().zip(self.image_std).enumerate()
            {
                values.extend(
                    frame
                        .chunks(3)
                        .map(|pixel| (f32::from(pixel[colour]) / 255.0 - mean) / deviation),
                );
            }
        }
        values
    }
}

/// DINOv2, such as `facebook/dinov2-small`.
pub struct ImageModel {
    id: String,
    dim: usize,
    preparation: Preparation,
    model: Resident<Dinov2>,
}

impl ImageModel {
    /// The files are fetched and checked now; the weights are loaded when they are first used.
    pub fn open(place: &Place, device: &Device) -> Result<Self, Error> {
        let json: Value = place.json("config.json")?;
        if json["model_type"] != "dinov2" || json["use_swiglu_ffn"] == true {
            return Err(unsupported(
                place,
                "image features need DINOv2 small, base or large, without registers",
            ));
        }
        let config: Config = parse_config(place, &json)?;
        let preparation: Preparation = place.json("preprocessor_config.json")?;
        let Crop { height, width } = preparation.crop_size;
        let edge = preparation.size.shortest_edge;
        let smallest = height.min(width).min(config.image_size);
        if !(1..=smallest).contains(&config.patch_size)
            || !(height.max(width)..=MAX_EDGE).contains(&edge)
        {
            return Err(unsupported(
                place,
                format!(
                    "a patch must fit in its crop, and the crop in a shortest_edge of at most {MAX_EDGE}"
                ),
            ));
        }
        let weights = place.weights()?;
        let values = Loader::check(
            &weights,
            |name| name == "embeddings.mask_token",
            |from| Dinov2::new(from, &config),
        )?;
        Ok(Self {
            id: identify("dinov2", &(&config, preparation, values)),
            dim: config.hidden_size,
            preparation,
            model: Resident::new(device, move |device| {
                Dinov2::new(&Loader::new(&weights, device), &config)
            })?,
        })
    }

    /// Differs between any two models that give different features.
    pub fn id(&self) -> String {
        self.id.clone()
    }

    /// Values in a frame's features.
    pub fn dim(&self) -> usize {
        self.dim
    }

    /// Maps 8-bit RGB `[frames, height, width, 3]` of any size to `[frames, dim]`: the class token
    /// of each frame's centre, resized and cropped as the model's preprocessor says.
    pub fn features(
        &self,
        rgb: &[u8],
        [frames, height, width]: [usize; 3],
    ) -> Result<Vec<f32>, Error> {
        require_length(rgb.len(), &[frames, height, width, 3])?;
        if height == 0 || width == 0 {
            return Err(Error::Invalid(format!(
                "a frame of {height}x{width} is empty"
            )));
        }
        let frame = 3 * height * width;
        let crop = self.preparation.crop_size;
        let mut features = Vec::with_capacity(frames * self.dim);
        for piece in rgb.chunks(FRAMES_AT_ONCE * frame) {
            let values = self.preparation.apply(piece, height, width);
            let shape = [piece.len() / frame, 3, crop.height, crop.width];
            features.extend(self.model.run(move |model, device| {
                download(model.forward(upload(values, shape, device)))
            })?);
        }
        Ok(features)
    }

    /// Frees the memory of the weights. They are loaded again when they are next needed.
    pub fn unload(&self) {
        self.model.unload();
    }
}
