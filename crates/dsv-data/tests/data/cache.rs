//! Guards against stale or damaged latents, repeated work, and a held-out set that drifts.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use dsv_data::{Cache, Columns, Dataset, Encoder, Example, Size, Source, Video};
use tempfile::tempdir;

use crate::{decoder, write_frames};

/// Keeps a video's first byte, and counts those calls. A text is its first two bytes.
/// With the id "offline", it has the text encoder's id but cannot run it.
struct FirstByte(&'static str, AtomicUsize);

impl Encoder for FirstByte {
    fn video_id(&self) -> String {
        self.0.to_owned()
    }

    fn latent_shape(&self, _: Size) -> Result<[usize; 4], String> {
        Ok([1; 4])
    }

    fn text_id(&self) -> String {
        self.0.replace("offline", "one")
    }

    fn text_shape(&self) -> [usize; 2] {
        [3, 1]
    }

    fn encode_text(&self, text: &str) -> Result<Vec<f32>, String> {
        if self.0 == "offline" {
            return Err("no weights".into());
        }
        let bytes = text.bytes().take(2).chain([0; 3]);
        Ok(bytes.take(3).map(f32::from).collect())
    }

    fn encode_video(&self, video: &Video) -> Result<Vec<f32>, String> {
        self.1.fetch_add(1, Ordering::Relaxed);
        Ok(vec![video.rgb()[0].into()])
    }
}

/// The examples, and how many had to be encoded.
fn prepare(cache: &Path, source: &Source, size: &str, id: &'static str) -> (Vec<Example>, usize) {
    let encoder = FirstByte(id, AtomicUsize::new(0));
    let examples = Cache::new(cache).prepare(source, &decoder(size, 12), &encoder, &mut |_| {});
    (examples.unwrap(), encoder.1.into_inner())
}

#[test]
fn a_clip_is_encoded_again_only_when_something_changed() {
    let (data, cache) = (tempdir().unwrap(), tempdir().unwrap());
    let source = Source::open(data.path(), None, &Columns::default()).unwrap();
    let run = |size, id| {
        let (examples, encoded) = prepare(cache.path(), &source, size, id);
        (
            examples
                .iter()
                .flat_map(|example| example.latent().unwrap())
                .collect::<Vec<_>>(),
            encoded,
        )
    };
    write_frames(data.path(), "a", 2, 0);
    assert_eq!(run("2x4x4", "one"), (vec![10.0], 1));

    let only = |folder: &Path| {
        fs::read_dir(folder)
            .unwrap()
            .next()
            .unwrap()
            .unwrap()
            .path()
    };
    let entry = only(&only(&cache.path().join("latents-v1")));
    let whole = fs::read(&entry).unwrap();
    fs::write(&entry, &whole[..whole.len() - 1]).unwrap();
    assert_eq!(run("2x4x4", "one"), (vec![10.0], 1), "a truncated entry");
    assert_eq!(run("2x4x4", "one"), (vec![10.0], 0), "no change");

    write_frames(data.path(), "b", 2, 50);
    assert_eq!(run("2x4x4", "one"), (vec![10.0, 60.0], 1), "a new clip");
    write_frames(data.path(), "a", 2, 5);
    assert_eq!(run("2x4x4", "one"), (vec![15.0, 60.0], 1), "new content");
    assert_eq!(run("2x4x8", "one").1, 2, "another size");
    assert_eq!(run("2x4x4", "two").1, 2, "another encoder");
}

#[test]
fn a_moved_cache_serves_captions_and_prompts_without_the_text_encoder() {
    let (data, root) = (tempdir().unwrap(), tempdir().unwrap());
    let (here, there) = (root.path().join("here"), root.path().join("there"));
    write_frames(data.path(), "a", 2, 0);
    let source = Source::open(data.path(), None, &Columns::default()).unwrap();
    prepare(&here, &source, "2x4x4", "one");
    let [one, offline] = ["one", "offline"].map(|id| FirstByte(id, AtomicUsize::new(0)));
    for prompt in ["XYZ", ""] {
        Cache::new(&here).keep_text(prompt, &one).unwrap();
    }
    fs::write(data.path().join("a.txt"), "BC").unwrap();
    assert_eq!(
        prepare(&here, &source, "2x4x4", "one").1,
        0,
        "a new caption"
    );

    fs::rename(here, &there).unwrap();
    prepare(&there, &source, "2x4x4", "offline");
    let text = |text| Cache::new(&there).text(text, &offline);
    assert_eq!(text("BC").unwrap(), [66.0, 67.0, 0.0]);
    assert_eq!(text("XYZ").unwrap(), [88.0, 89.0, 0.0]);
    assert_eq!(text("").unwrap(), [0.0; 3]);
    assert!(text("new").unwrap_err().to_string().contains("no weights"));
}

#[test]
fn whether_a_clip_is_held_out_depends_on_its_id_alone() {
    let cache = tempdir().unwrap();
    let (all, _) = prepare(cache.path(), &Source::rendered(), "1x4x4", "one");
    let whole = Dataset::split(all.clone(), 0.25);
    assert!(
        (50..95).contains(&whole.held_out.len()),
        "about a quarter of {}",
        all.len()
    );
    assert_eq!(whole.train.len() + whole.held_out.len(), all.len());

    let part = Dataset::split(all.iter().rev().step_by(2).cloned().collect(), 0.25);
    let is_held_out = |example: &Example| whole.held_out.iter().any(|other| other.id == example.id);
    assert!(part.held_out.iter().all(is_held_out));
    assert!(!part.train.iter().any(is_held_out));

    for (count, share, held_out) in [(1, 0.5, 0), (2, 0.001, 1), (2, 0.999, 1), (9, 0.0, 0)] {
        assert_eq!(
            Dataset::split(all[..count].to_vec(), share).held_out.len(),
            held_out
        );
    }
}
