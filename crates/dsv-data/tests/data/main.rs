//! Data sets as users hold them, through the crate's public interface.

mod buckets;
mod cache;
mod counted;
mod decoding;
mod layouts;
mod manifests;
mod playing;
mod stills;
mod subsets;
#[path = "../../../../tests/support.rs"]
mod support;

use std::path::Path;

use dsv_data::{
    Clip, Columns, Decoder, Error, Event, Format, Rules, Source, Video, VideoFile, check,
};

fn format(size: &str, fps: u32) -> Format {
    Format::new(size.parse().unwrap(), fps).unwrap()
}

fn decoder(size: &str, fps: u32) -> Decoder {
    Decoder::new(format(size, fps))
}

/// The usable clips, and a line `id: reason` for each other one.
type Survey = Result<(Vec<Clip>, Vec<String>), Error>;

fn survey(path: &Path, decoder: &Decoder) -> Survey {
    survey_source(&Source::open(path, None, &Columns::default())?, decoder)
}

fn survey_source(source: &Source, decoder: &Decoder) -> Survey {
    let mut skipped = Vec::new();
    let clips = check(source, decoder, &mut |event| {
        if let Event::Skipped { id, reason, .. } = event {
            skipped.push(format!("{id}: {reason}"));
        }
    })?;
    Ok((clips.into_iter().map(|(clip, _)| clip).collect(), skipped))
}

/// A line `id size` for each clip, and `id: reason` for each skip and for each warning.
fn account(path: &Path, decoder: &Decoder, rules: Rules) -> [Vec<String>; 3] {
    let source = Source::open_with(path, None, &Columns::default(), rules).unwrap();
    let (mut skipped, mut warned) = (Vec::new(), Vec::new());
    let decoder = decoder.clone().with_rules(rules);
    let clips = check(&source, &decoder, &mut |event| match event {
        Event::Skipped { id, reason, .. } => skipped.push(format!("{id}: {reason}")),
        Event::Warning { id, reason, .. } => warned.push(format!("{id}: {reason}")),
        _ => {}
    });
    let clips = clips.unwrap_or_default().into_iter();
    [
        clips
            .map(|(clip, size)| format!("{} {size}", clip.id))
            .collect(),
        skipped,
        warned,
    ]
}

#[track_caller]
fn assert_lines(lines: &[String], parts: &[&str]) {
    let each = lines
        .iter()
        .zip(parts)
        .all(|(line, part)| line.contains(part));
    assert!(each && lines.len() == parts.len(), "{lines:#?}");
}

fn pairs(clips: &[Clip]) -> Vec<(&str, &str)> {
    clips
        .iter()
        .map(|clip| (&*clip.id, &*clip.caption))
        .collect()
}

fn write(root: &Path, name: &str, bytes: impl AsRef<[u8]>) {
    let path = root.join(name);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, bytes).unwrap();
}

/// An MP4 of four grey frames, at 12 a second.
fn grey_video(level: u8) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("grey.mp4");
    let video = Video::new(format("4x16x16", 12), vec![level; 4 * 16 * 16 * 3]).unwrap();
    VideoFile::new(&path).unwrap().write(&video).unwrap();
    std::fs::read(path).unwrap()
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
