//! Guards the main job: that it learns, goes sparse, and agrees with dense attention when it should.

use std::fs;

use image::AnimationDecoder;
use image::codecs::gif::GifDecoder;

use crate::support::real_videos;
use crate::{Folder, succeed};

fn gif_frames(path: &std::path::Path) -> Vec<image::RgbaImage> {
    let decoder = GifDecoder::new(std::io::Cursor::new(fs::read(path).unwrap())).unwrap();
    decoder
        .into_frames()
        .map(|frame| frame.unwrap().into_buffer())
        .collect()
}

#[test]
fn the_default_run_goes_sparse_and_learns_its_captions_without_ffmpeg() {
    let folder = Folder::new();
    let (out, log) = succeed(folder.command("train --device cpu").env("PATH", ""));
    assert_eq!(out, "runs/001\n");
    assert!(log.contains("kernel path"), "{log}");

    let column = |field| folder.column("runs/001", field);
    let stages = column("stage");
    assert!(stages.is_sorted() && stages[0] == 1.0 && stages.last() == Some(&2.0));
    assert!(
        column("sparse_blocks").last().unwrap() >= &1.0 && column("density").last().unwrap() < &1.0
    );
    let held_out = column("held_out_loss");
    assert!(
        held_out[held_out.len() - 1] < held_out[0] / 5.0,
        "{held_out:?}"
    );
    assert_eq!(gif_frames(&folder.path("runs/001/sample.gif")).len(), 16);

    let evaluation = folder.json("eval runs/001 --device cpu --json");
    assert_eq!(
        evaluation["held_out_loss"].as_f64().as_ref(),
        held_out.last()
    );
    let [recall, density] = ["recall", "density"].map(|field| evaluation[field].as_f64().unwrap());
    assert!(density < recall && recall <= 1.0, "{evaluation}");

    for (channel, colour) in ["red", "green", "blue"].into_iter().enumerate() {
        let mut sample = folder.command("sample runs/001 --device cpu --out colour.gif --prompt");
        succeed(sample.arg(format!("a {colour} square moving left")));
        let frames = gif_frames(&folder.path("colour.gif"));
        let pixels = || frames.iter().flat_map(|frame| frame.pixels());
        let bright = |channel: &usize| pixels().filter(|pixel| pixel[*channel] > 150).count();
        assert_eq!((0..3).max_by_key(bright), Some(channel), "{colour}");
    }
}

#[test]
fn stage_1_and_full_density_give_the_losses_of_dense_attention() {
    let folder = Folder::new();
    let losses = |flags: &str| {
        let run = folder.dsv(&format!("train short.toml --seed 5 {flags}")).0;
        folder.column(run.trim(), "loss")
    };
    let gap = |a: &[f64], b: &[f64]| {
        a.iter()
            .zip(b)
            .map(|(a, b)| (a / b - 1.0).abs())
            .fold(0.0, f64::max)
    };
    let dense = losses("--attention dense");
    let full = losses("--dense-steps 4 --density 1");
    let sparse = losses("--dense-steps 4 --density 0.25");
    assert_eq!(
        folder.column("runs/002", "stage"),
        [1.0, 1.0, 1.0, 1.0, 2.0, 2.0, 2.0, 2.0]
    );
    assert_eq!((&full[..4], &sparse[..4]), (&dense[..4], &dense[..4]));
    assert!(gap(&full, &dense) < 1e-5, "{full:?} {dense:?}");
    assert!(gap(&sparse, &dense) > 1e-4, "{sparse:?} {dense:?}");
}

#[test]
fn sampling_follows_its_seed_and_its_attention() {
    let folder = Folder::new();
    folder.dsv("train short.toml --out run --dense-steps 4 --density 0.25");
    let sample = |flags: &str| {
        folder.dsv(&format!(
            "sample run --device cpu --prompt -red --out out.gif {flags}"
        ));
        gif_frames(&folder.path("out.gif"))
    };
    let first = sample("--seed 1");
    assert!(first == sample("--seed 1"));
    for flags in [
        "--seed 2",
        "--seed 1 --attention dense",
        "--seed 1 --attention window",
    ] {
        assert!(first != sample(flags), "{flags}");
    }
}

#[test]
fn frame_folders_train_without_ffmpeg() {
    let folder = Folder::new();
    for (clip, frames) in [("a", 4), ("b", 5), ("short", 3)] {
        fs::create_dir_all(folder.path("clips").join(clip)).unwrap();
        fs::write(
            folder.path(&format!("clips/{clip}.txt")),
            format!("clip \"{clip}\""),
        )
        .unwrap();
        for frame in 0..frames {
            let image = image::RgbImage::from_fn(50, 40, |x, y| [x as u8, y as u8, frame].into());
            image
                .save(folder.path(&format!("clips/{clip}/{frame}.jpg")))
                .unwrap();
        }
    }
    let checked = folder.json("check clips --size 4x32x32 --json");
    let expected = serde_json::json!({
        "clips": [
            {"id": "a", "caption": "clip \"a\"", "path": "clips/a", "size": "4x32x32"},
            {"id": "b", "caption": "clip \"b\"", "path": "clips/b", "size": "4x32x32"},
        ],
        "skipped": [{"id": "short", "reason": "too short: 3 of the 4 frames needed"}],
    });
    assert_eq!(checked, expected);
    let (_, log) = succeed(
        folder
            .command("train short.toml --data clips --steps 2")
            .env("PATH", ""),
    );
    assert!(
        log.contains("skipped short") && log.contains("1 clips to train on, 1 held out"),
        "{log}"
    );
}

#[test]
fn real_clips_train_and_sample() {
    let Some(clips) = real_videos("clips") else {
        return;
    };
    let folder = Folder::new();
    succeed(
        folder
            .command("train short.toml --out run --steps 40 --dense-steps 20 --density 0.5 --data")
            .arg(clips),
    );
    let held_out = folder.column("run", "held_out_loss");
    assert!(held_out[1] < 0.8 * held_out[0], "{held_out:?}");

    folder.dsv("sample run --device cpu --prompt waves --out made/waves.mp4");
    fs::write(folder.path("made/waves.txt"), "waves").unwrap();
    assert_eq!(
        folder.json("check made --size 4x32x32 --json")["clips"][0]["id"],
        "waves"
    );
}

#[test]
fn doctor_checks_the_cpu() {
    let (out, _) = Folder::new().dsv("doctor --device cpu --quick");
    assert!(
        out.contains("device cpu") && out.contains("  ok ") && out.ends_with(" 0 failed\n"),
        "{out}"
    );
}
