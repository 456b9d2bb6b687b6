//! The built-in clips: one coloured shape crossing a dark background.

use dsv_random::Key;

use crate::clip::Origin;
use crate::{Clip, Size};

const BACKGROUND: [f32; 3] = [24.0, 24.0, 32.0];
const COLOURS: [(&str, [f32; 3]); 6] = [
    ("red", [235.0, 45.0, 45.0]),
    ("green", [45.0, 215.0, 65.0]),
    ("blue", [55.0, 95.0, 245.0]),
    ("yellow", [245.0, 225.0, 45.0]),
    ("purple", [190.0, 60.0, 225.0]),
    ("white", [240.0, 240.0, 240.0]),
];
/// The signed distance from a point to the edge of a shape of radius 1.
type Distance = fn(f32, f32) -> f32;
const SHAPES: [(&str, Distance); 3] = [
    ("circle", |x, y| x.hypot(y) - 1.0),
    ("square", |x, y| x.abs().max(y.abs()) - 0.9),
    ("triangle", |x, y| (0.866 * x.abs() - 0.5 * y).max(y) - 0.65),
];
/// Steps along x and y, with y pointing down.
const DIRECTIONS: [(&str, [f32; 2]); 4] = [
    ("left", [-1.0, 0.0]),
    ("right", [1.0, 0.0]),
    ("up", [0.0, -1.0]),
    ("down", [0.0, 1.0]),
];
/// Clips for each caption, differing in place and size.
const TAKES: usize = 4;

/// The colour, shape and direction of a clip.
fn scene(index: usize) -> [usize; 3] {
    let rest = index / COLOURS.len();
    [
        index % COLOURS.len(),
        rest % SHAPES.len(),
        rest / SHAPES.len() % DIRECTIONS.len(),
    ]
}

pub(crate) fn clips() -> impl Iterator<Item = Clip> {
    (0..COLOURS.len() * SHAPES.len() * DIRECTIONS.len() * TAKES).map(|index| {
        let [colour, shape, direction] = scene(index);
        let colour = COLOURS[colour].0;
        let shape = SHAPES[shape].0;
        let direction = DIRECTIONS[direction].0;
        Clip {
            id: format!("shape-{index:03}"),
            caption: format!("a {colour} {shape} moving {direction}"),
            origin: Origin::Rendered(index),
            part: Default::default(),
        }
    })
}

pub(crate) fn render(index: usize, size: Size) -> Vec<u8> {
    let [colour, shape, direction] = scene(index);
    let (colour, distance, heading) = (COLOURS[colour].1, SHAPES[shape].1, DIRECTIONS[direction].1);
    let [frames, height, width] = size.dims();
    let key = Key::new(0, "rendered clip").with(index as u64);
    let radius = height.min(width) as f32 * (0.24 + 0.06 * key.uniform(2));

    let mut rgb = Vec::with_capacity(size.bytes());
    for frame in 0..frames {
        let progress = (frame as f32 + 0.5) / frames as f32 - 0.5;
        let [centre_x, centre_y] = [(0, width), (1, height)].map(|(axis, side)| {
            let offset = 0.3 * (key.uniform(axis as u64) - 0.5);
            side as f32 / 2.0
                + (side as f32 - 2.0 * radius) * (offset + 0.7 * heading[axis] * progress)
        });
        for row in 0..height {
            for column in 0..width {
                let (x, y) = (column as f32 + 0.5 - centre_x, row as f32 + 0.5 - centre_y);
                let cover = (0.5 - radius * distance(x / radius, y / radius)).clamp(0.0, 1.0);
                let blend = |c: usize| BACKGROUND[c] + cover * (colour[c] - BACKGROUND[c]);
                rgb.extend([0, 1, 2].map(|c| blend(c).round() as u8));
            }
        }
    }
    rgb
}
