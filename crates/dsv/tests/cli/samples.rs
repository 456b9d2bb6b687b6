//! Guards folders of samples, their distance to real clips, and random crops.

use std::fs;

use crate::{Folder, succeed};

const TRAIN: &str = "train short.toml --limit 30 --dense-steps 4 --density 0.25";

#[test]
fn a_file_of_prompts_fills_a_folder_with_videos_alone_and_resumes() {
    let folder = Folder::new();
    folder.dsv(&format!("{TRAIN} --out run"));
    let long = "é".repeat(200);
    let prompts = format!("\u{feff}A dog, running.\r\n\r\n../up\r\n A dog, running. \r\n{long}");
    fs::write(folder.path("prompts.txt"), prompts).unwrap();
    let sample = "sample run --device cpu --prompts prompts.txt --takes 2 --gif --out videos/";
    folder.dsv(sample);

    let (names, index) = (folder.names("videos"), folder.read_json("videos.json"));
    assert_eq!(names.len(), 6);
    assert_eq!(
        names[..2],
        ["A dog, running.-0.gif", "A dog, running.-1.gif"]
    );
    let video = &index["videos"][3];
    assert_eq!(
        (&video["prompt"], &video["seed"]),
        (&"../up".into(), &3.into())
    );
    let path = folder.path("videos").join(video["file"].as_str().unwrap());
    folder.dsv("sample run --device cpu --prompt ../up --seed 3 --out single.gif");
    let single = fs::read(folder.path("single.gif")).unwrap();
    assert!(fs::read(&path).unwrap() == single);

    let kept = folder.path("videos").join(&names[0]);
    fs::write(&kept, "done before").unwrap();
    fs::remove_file(&path).unwrap();
    folder.dsv(sample);
    assert!(fs::read(&path).unwrap() == single);

    fs::write(folder.path("blank.txt"), "\n \n").unwrap();
    for (from, to, cause) in [
        (
            "--gif",
            "--gif --seed 1",
            "other prompts, weights or settings",
        ),
        ("videos/", "run", "new or empty folder"),
        ("prompts.txt", "blank.txt", "one prompt a line"),
        ("--takes 2", "--takes 0", "ask for 1 to"),
        ("--gif", "", "FFmpeg"),
    ] {
        folder.refuses(&sample.replace(from, to), cause);
    }
    assert_eq!(fs::read(kept).unwrap(), b"done before");
    assert_eq!(folder.names("videos"), names);
}

#[test]
fn eval_compares_sparse_and_dense_samples_from_the_same_noise() {
    let folder = Folder::new();
    folder.dsv(&format!("{TRAIN} --out run"));
    let features = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/dinov2");
    let samples = |flags: &str| {
        let mut eval = folder.command(&format!("eval run --device cpu --json --samples 3 {flags}"));
        let out = succeed(eval.arg(format!("--set=eval.features={features}"))).0;
        serde_json::from_str::<serde_json::Value>(&out).unwrap()["samples"].take()
    };
    let (sparse, dense, full) = (
        samples(""),
        samples("--attention dense"),
        samples("--set attention.density=1"),
    );
    for name in ["frechet_frames", "frechet_changes"] {
        assert!(sparse["own"][name].as_f64() > Some(0.0), "{sparse}");
        assert_ne!(sparse["own"][name], dense["own"][name]);
        assert_eq!(sparse["dense"][name], dense["own"][name]);
    }
    assert!(dense["psnr"].is_null() && dense["dense"].is_null());
    let [sparse, full] = [sparse, full].map(|it| it["psnr"].as_f64().unwrap());
    assert!(10.0 < sparse && sparse + 20.0 < full, "{sparse} {full}");
    folder.refuses("eval run --device cpu --samples 1", "use 2 to");
    folder.refuses(
        "eval run --device cpu --samples 2 --set eval.features=no/such",
        "no/such",
    );
}

#[test]
fn crops_train_at_the_smaller_size_and_resume_exactly() {
    let folder = Folder::new();
    let train = format!("{TRAIN} --crop-from 6x40x64");
    let (_, log) = folder.dsv(&format!("{train} --out whole"));
    assert!(log.contains("size 4x32x32, 256 tokens"), "{log}");
    let sample = image::open(folder.path("whole/sample.gif")).unwrap();
    assert_eq!((sample.width(), sample.height()), (32, 32));
    folder.dsv(&format!("{train} --out pieces --steps 5"));
    folder.dsv("train --device cpu --out pieces --resume --steps 8");
    folder.assert_same("whole", "pieces");

    folder.refuses(&format!("{TRAIN} --crop-from 6x40x16"), "cannot hold");
    folder.refuses(
        &format!("{train} --set data.aspects=['2:1']"),
        "data.aspects",
    );
    folder.refuses(
        "train --out whole --resume --crop-from 6x40x40",
        "data.crop_from",
    );
}
