//! Turns videos into latents and captions into embeddings. The built-in [`DctCodec`] and
//! [`WordEmbedding`] have no parameters, so they need no download. [`Autoencoder`], [`TextModel`]
//! and [`ImageModel`] run pretrained models in Burn.
//!
//! ```
//! use dsv_encoders::{DctCodec, VideoCodec};
//!
//! let size = [1, 4, 4];
//! let rgb: Vec<u8> = (0..48).map(|value| value * 5).collect();
//! let codec = DctCodec::new(2, 12)?;
//! assert_eq!(codec.latent_shape(size)?, [12, 1, 2, 2]);
//! assert_eq!(codec.decode(&codec.encode(&rgb, size)?, size)?, rgb);
//! # Ok::<(), dsv_encoders::Error>(())
//! ```

mod dct;
#[cfg(all(test, feature = "kernels"))]
#[path = "../../../tests/devices.rs"]
mod devices;
mod image;
mod nn;
mod text;
mod video;
mod words;

pub use dct::DctCodec;
pub use image::ImageModel;
pub use text::RecordedText;
pub use text::{TextModel, cut_captions};
pub use video::Autoencoder;
pub use words::WordEmbedding;

/// Why an encoder cannot be opened or run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The message names the value and what would fit.
    #[error("{0}")]
    Invalid(String),
    /// A model's files are missing, damaged or do not fit its config.
    #[error(transparent)]
    Weights(#[from] dsv_weights::Error),
    /// The device failed, for instance for lack of memory.
    #[error("{0}")]
    Device(String),
}

/// Maps 8-bit RGB `[frames, height, width, 3]` to a latent `[channels, frames, height, width]` and
/// back. `size` is always the video's `[frames, height, width]`, in pixels.
pub trait VideoCodec: Send + Sync {
    /// Differs between any two codecs that give different latents.
    fn id(&self) -> String;
    /// The latent's shape, or why this size cannot be encoded.
    fn latent_shape(&self, size: [usize; 3]) -> Result<[usize; 4], Error>;
    /// Pixels to latent.
    fn encode(&self, rgb: &[u8], size: [usize; 3]) -> Result<Vec<f32>, Error>;
    /// Latent to pixels.
    fn decode(&self, latent: &[f32], size: [usize; 3]) -> Result<Vec<u8>, Error>;
    /// Frees the memory of any weights. They are loaded again when they are next needed.
    fn unload(&self) {}
}

/// Maps a caption to a fixed number of vectors.
pub trait TextEncoder: Send + Sync {
    /// Differs between any two encoders that give different embeddings of one shape.
    fn id(&self) -> String;
    /// `[tokens, dim]` of every embedding.
    fn shape(&self) -> [usize; 2];
    /// The embedding, cut or padded with zeros to the shape.
    fn encode(&self, caption: &str) -> Result<Vec<f32>, Error>;
    /// Gives `each` the captions' embeddings in turn. A model that is read a layer at a time takes
    /// hardly longer for many than for one.
    fn encode_all(&self, captions: &[&str], each: &mut dyn FnMut(Vec<f32>)) -> Result<(), Error> {
        captions
            .iter()
            .try_for_each(|caption| self.encode(caption).map(&mut *each))
    }
    /// For each caption, the tokens that it is cut to, if it is. Empty where the encoder cannot tell.
    fn cuts(&self, _captions: &[&str]) -> Result<Vec<Option<usize>>, Error> {
        Ok(Vec::new())
    }
    /// Frees the memory of any weights. They are loaded again when they are next needed.
    fn unload(&self) {}
}
