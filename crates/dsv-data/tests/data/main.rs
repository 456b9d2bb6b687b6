//! Data sets as users hold them, through the crate's public interface.

mod cache;
mod decoding;
mod layouts;
#[path = "../../../../tests/support.rs"]
mod support;

use std::path::Path;

use dsv_data::{Clip, Error, Event, Format, Source, check};

fn format(size: &str, fps: u32) -> Format {
    Format::new(size.parse().unwrap(), fps).unwrap()
}

/// The usable clips, and a line `id: reason` for each other one.
fn survey(path: &Path, format: Format) -> Result<(Vec<Clip>, Vec<String>), Error> {
    let mut skipped = Vec::new();
    let clips = check(&Source::open(path, None)?, format, &mut |event| {
        if let Event::Skipped { id, reason } = event {
            skipped.push(format!("{id}: {reason}"));
        }
    })?;
    Ok((clips, skipped))
}

/// A frame folder with its caption. Frame `n`, from 1, is grey at `level + 10 n`.
fn write_frames(root: &Path, name: &str, count: u8, level: u8) {
    std::fs::create_dir_all(root.join(name)).unwrap();
    for n in 1..=count {
        let frame = image::RgbImage::from_pixel(24, 16, [level + 10 * n; 3].into());
        frame
            .save(root.join(name).join(format!("take2_{n}.png")))
            .unwrap();
    }
    std::fs::write(
        root.join(format!("{name}.txt")),
        format!("about {name}\r\n"),
    )
    .unwrap();
}
