//! Guards against a draw that is biased, unrepeatable or short, and against filters that leak.

use std::path::Path;

use dsv_data::{Columns, Source, Subset};
use tempfile::tempdir;

use crate::support::has_ffmpeg;
use crate::{decoder, grey_video, survey_source, write, write_frames};

fn choose(path: &Path, adjust: impl FnOnce(&mut Subset)) -> Result<Vec<usize>, String> {
    let mut subset = Subset::default();
    adjust(&mut subset);
    let source = Source::open(path, None, &Columns::default()).unwrap();
    let (clips, _) = survey_source(&source.with_subset(subset), &decoder("1x4x4", 12))
        .map_err(|error| error.to_string())?;
    Ok(clips.iter().map(|clip| clip.id.parse().unwrap()).collect())
}

/// Clip `n` lasts `n` seconds and shows a cat if 3 divides `n`. Only even ones are present.
fn write_rows(root: &Path, ids: impl Iterator<Item = usize>) {
    let mut text = "videoid,duration,name\n".to_owned();
    for id in ids {
        let animal = if id % 3 == 0 { "Cat" } else { "dog" };
        text += &format!("{id},PT00H{:02}M{:02}S,a {animal}\n", id / 60, id % 60);
        if id % 2 == 0 {
            write_frames(root, &id.to_string(), 1, 0);
        }
    }
    write(root, "rows.csv", text);
}

#[test]
fn a_draw_is_even_repeatable_and_among_the_clips_present() {
    let root = tempdir().unwrap();
    write_rows(root.path(), 0..80);
    let draw =
        |limit, seed| choose(root.path(), |it| (it.limit, it.seed) = (Some(limit), seed)).unwrap();
    let mut counts = [0; 80];
    for seed in 0..200 {
        let ids = draw(10, seed);
        assert_eq!(ids.len(), 10);
        ids.into_iter().for_each(|id| counts[id] += 1);
    }
    // Each is binomial, with a mean of 50 and a deviation of 6.1.
    assert!(
        counts
            .iter()
            .step_by(2)
            .all(|count| (25..=75).contains(count)),
        "{counts:?}"
    );

    let (mut few, more) = (draw(10, 1), draw(20, 1));
    assert!(few.iter().all(|id| more.contains(id)));
    assert_eq!(draw(1000, 1).len(), 40);
    write_rows(root.path(), (0..80).rev());
    few.reverse();
    assert_eq!(draw(10, 1), few);
}

#[test]
fn filters_apply_before_the_draw() {
    let root = tempdir().unwrap();
    write_rows(root.path(), 0..80);
    let cats = choose(root.path(), |it| {
        (it.filter, it.limit) = (Some(r"\bcat|bird".into()), Some(4));
        (it.min_seconds, it.max_seconds) = (Some(48.0), Some(66.0));
    });
    assert_eq!(cats.unwrap(), [48, 54, 60, 66]);
    for (filter, cause) in [
        ("bird", "left out all 80"),
        ("cat(", "not a regular expression"),
    ] {
        let message = choose(root.path(), |it| it.filter = Some(filter.into())).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_duration_that_is_not_stated_is_measured() {
    if !has_ffmpeg() {
        return;
    }
    let root = tempdir().unwrap();
    write(root.path(), "4.mp4", grey_video(50));
    write(root.path(), "4.txt", "four frames");
    write_frames(root.path(), "12", 12, 0);
    assert_eq!(
        choose(root.path(), |it| it.min_seconds = Some(0.4)).unwrap(),
        [12]
    );
    assert_eq!(
        choose(root.path(), |it| it.max_seconds = Some(0.4)).unwrap(),
        [4]
    );
}
