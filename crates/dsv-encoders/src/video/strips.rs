//! Cuts large pictures into upright strips for the layers that work near full size. A strip has a
//! margin as wide as those layers can see, so the result is that of the whole picture.

use std::ops::Range;

use super::design::Geometry;
use super::layer::Layer;

/// The most values of the widest layer, for one latent frame of a strip. With what the causal
/// layers keep, Wan's autoencoder then takes about 6 GiB.
const STRIP_VALUES: usize = 200 << 20;

/// Columns of latent cells.
pub(super) struct Strip {
    /// Those that it gives.
    pub own: Range<usize>,
    /// Those that it needs.
    pub seen: Range<usize>,
}

impl Strip {
    /// The cells of margin before its own.
    pub fn lead(&self) -> usize {
        self.own.start - self.seen.start
    }
}

/// How far `layers` see to either side, in pixels of their input, and how many of those lie between
/// two of their output. `None` if they see the whole picture.
fn reach(layers: &[Layer]) -> Option<[f32; 2]> {
    layers.iter().try_fold([0.0, 1.0], |[far, step], layer| {
        let [further, stride] = match layer {
            Layer::Conv(conv) => conv.reach(),
            Layer::Temporal(layer) => layer.conv().reach(),
            Layer::List(layers) => reach(layers)?,
            Layer::Sum(first, second) => [reach(first)?[0].max(reach(second)?[0]), 1.0],
            Layer::GroupNorm { .. } | Layer::Attention | Layer::Stack(_) => return None,
            _ => [0.0, 1.0],
        };
        Some([far + further * step, step * stride])
    })
}

/// The number of an encoder's first layers that can work in strips, and their margin in cells.
pub(super) fn of_encoder(layers: &[Layer], factor: usize) -> Option<(usize, usize)> {
    (1..=layers.len()).find_map(|count| {
        let [far, step] = reach(&layers[..count])?;
        (step == factor as f32).then_some((count, (far / step).ceil() as usize))
    })
}

/// The first of a decoder's layers from which on it can work in strips, and their margin in cells.
pub(super) fn of_decoder(layers: &[Layer], factor: usize) -> Option<(usize, usize)> {
    (0..layers.len()).rev().find_map(|first| {
        let [far, step] = reach(&layers[first..])?;
        (step * factor as f32 == 1.0).then_some((first, far.ceil() as usize))
    })
}

/// Strips of at most `widest` cells, by default as many as keep to the limit on memory. Without a
/// `margin` there is one.
pub(super) fn strips(
    geometry: &Geometry,
    [down, across]: [usize; 2],
    margin: Option<usize>,
    widest: Option<usize>,
) -> Vec<Strip> {
    let column = geometry.width * geometry.frame_factor * down * geometry.factor.pow(2);
    let fitting = STRIP_VALUES / column;
    let (widest, margin) = match margin {
        Some(margin) if fitting < across || widest.is_some() => (
            widest.unwrap_or(fitting.saturating_sub(2 * margin).max(margin).max(1)),
            margin,
        ),
        _ => (across, 0),
    };
    let count = across.div_ceil(widest);
    let strip = |at: usize| {
        let own = across * at / count..across * (at + 1) / count;
        let seen = own.start.saturating_sub(margin)..across.min(own.end + margin);
        Strip { own, seen }
    };
    (0..count).map(strip).collect()
}
