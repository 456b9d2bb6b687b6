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

const BACKGROUND: [f32; 3] = [24.0, 24.0, 32.0];
const COLOURS: [(&str, [f32; 3]); 6] = [
    ("red", [235.0, 45.0, 45.0]),
    ("green", [45.0, 215.0, 65.0]),
    ("blue", [55.0, 95.0, 245.0]),
    ("yellow", [245.0, 225.0, 45.0]),
    ("purple", [190.0, 60.0, 225.0]),
    ("white", [240.0, 240.0, 240.0]),
];

/// The shape's colour, the way that its centre moves, and the median error of a pixel as background.
fn judge(frames: &[image::RgbaImage]) -> (&'static str, &'static str, f32) {
    let distance =
        |a: &[f32], b: [f32; 3]| (0..3).map(|at| (a[at] - b[at]).powi(2)).sum::<f32>().sqrt();
    // For each half of the clip, the sums of the shape's red, green, blue, column, row and pixels.
    let (mut halves, mut errors) = ([[0.0; 6]; 2], Vec::new());
    for (index, frame) in frames.iter().enumerate() {
        for (x, y, pixel) in frame.enumerate_pixels() {
            let [r, g, b, _] = pixel.0.map(f32::from);
            let contrast = distance(&[r, g, b], BACKGROUND);
            errors.push(contrast / 3_f32.sqrt());
            let sums = halves[2 * index / frames.len()].iter_mut();
            let terms = sums.zip([r, g, b, x as f32, y as f32, 1.0]);
            terms
                .filter(|_| contrast > 100.0)
                .for_each(|(sum, term)| *sum += term);
        }
    }
    let [early, late] = halves.map(|sums| sums.map(|sum| sum / sums[5]));
    // The shape's edge is darker than its colour, so only the hue is compared.
    let hue = |rgb: &[f32]| [0, 1, 2].map(|at| rgb[at] / rgb[..3].iter().sum::<f32>());
    let off = |colour: &(_, [f32; 3])| distance(&hue(&late), hue(&colour.1));
    let colour = COLOURS.iter().min_by(|a, b| off(a).total_cmp(&off(b)));
    let [right, down] = [3, 4].map(|axis| late[axis] - early[axis]);
    let ways = [
        ("still", 1.6),
        ("left", -right),
        ("right", right),
        ("up", -down),
        ("down", down),
    ];
    let way = ways.into_iter().max_by(|a, b| a.1.total_cmp(&b.1));
    errors.sort_by(f32::total_cmp);
    (colour.unwrap().0, way.unwrap().0, errors[errors.len() / 2])
}

#[test]
fn the_default_run_is_sparse_and_learns_its_captions_without_ffmpeg() {
    let folder = Folder::new();
    let (out, log) = succeed(folder.command("train --device cpu").env("PATH", ""));
    assert_eq!(out, "runs/001\n");
    assert!(log.contains("kernel path"), "{log}");

    let column = |field| folder.column("runs/001", field);
    assert!(column("stage").iter().all(|&stage| stage == 2.0));
    assert!(column("density").iter().all(|&density| density < 1.0));
    let held_out = column("held_out_loss");
    assert!(
        held_out[held_out.len() - 1] < held_out[0] / 5.0,
        "{held_out:?}"
    );
    assert_eq!(gif_frames(&folder.path("runs/001/sample.gif")).len(), 8);

    let evaluation = folder.json("eval runs/001 --device cpu --json");
    assert_eq!(
        evaluation["held_out_loss"].as_f64().as_ref(),
        held_out.last()
    );
    let [recall, density] = ["recall", "density"].map(|field| evaluation[field].as_f64().unwrap());
    assert!(density < recall && recall <= 1.0, "{evaluation}");

    let (mut wrong, mut errors) = (Vec::new(), Vec::new());
    for (colour, _) in COLOURS {
        for way in ["left", "right", "up", "down"] {
            let sample = format!(
                "sample runs/001 --device cpu --out a.gif --seed {} --prompt",
                errors.len()
            );
            succeed(
                folder
                    .command(&sample)
                    .arg(format!("a {colour} square moving {way}")),
            );
            let found = judge(&gif_frames(&folder.path("a.gif")));
            wrong.extend(((found.0, found.1) != (colour, way)).then_some((colour, way, found)));
            errors.push(found.2);
        }
    }
    assert!(wrong.len() <= 2, "{wrong:?}");
    assert!(errors.iter().sum::<f32>() / 24.0 < 10.0, "{errors:?}");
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
    folder.dsv("train short.toml --out run --dense-steps 4 --density 0.25 --set attention.near=0");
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
            {"id": "short", "caption": "clip \"short\"", "path": "clips/short", "size": "3x32x32"},
        ],
        "skipped": [],
    });
    assert_eq!(checked["clips"], expected["clips"]);
    assert_eq!(checked["skipped"], expected["skipped"]);
    assert_eq!(checked["warnings"].as_array().unwrap().len(), 1);
    let (_, log) = succeed(
        folder
            .command("train short.toml --data clips --steps 2")
            .env("PATH", ""),
    );
    assert!(log.contains("2 clips to train on, 1 held out"), "{log}");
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
