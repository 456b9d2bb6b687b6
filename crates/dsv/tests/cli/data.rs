//! Guards against mixed shapes, bad clips or a kill costing a run or its work.

use std::fs;
use std::process::Stdio;

use crate::Folder;

impl Folder {
    fn write_clip(&self, name: &str, frames: u8, width: u32, height: u32) {
        fs::create_dir_all(self.path(&format!("clips/{name}"))).unwrap();
        fs::write(self.path(&format!("clips/{name}.txt")), name).unwrap();
        for frame in 0..frames {
            let image =
                image::RgbImage::from_fn(width, height, |x, y| [x as u8, y as u8, frame].into());
            image
                .save(self.path(&format!("clips/{name}/{frame}.png")))
                .unwrap();
        }
    }
}

#[test]
fn clips_of_every_shape_train_resume_and_sample() {
    let folder = Folder::new();
    for (name, width, height) in [
        ("a", 64, 36),
        ("b", 60, 30),
        ("c", 66, 33),
        ("square", 40, 40),
        ("tall", 36, 64),
    ] {
        folder.write_clip(name, 4, width, height);
    }
    for mode in ["dsv", "window"] {
        let train = format!(
            "train short.toml --data clips --size 4x24x48 --set train.batch=2 --attention {mode} --dense-steps 2 --density 0.5"
        );
        let (_, log) = folder.dsv(&format!("{train} --out {mode}"));
        assert!(
            log.contains("3 at 4x24x48, 1 at 4x32x32, 1 at 4x48x24"),
            "{log}"
        );
        folder.dsv(&format!("{train} --out halves-{mode} --steps 5"));
        folder.dsv(&format!(
            "train --device cpu --out halves-{mode} --resume --steps 8"
        ));
        assert_eq!(
            folder.column(mode, "loss"),
            folder.column(&format!("halves-{mode}"), "loss")
        );
    }
    for (flag, sides) in [("", (48, 24)), ("--aspect 9:16", (24, 48))] {
        folder.dsv(&format!(
            "sample dsv --device cpu --prompt a --out a.gif {flag}"
        ));
        assert_eq!(
            image::image_dimensions(folder.path("a.gif")).unwrap(),
            sides
        );
    }
}

#[test]
fn samples_take_the_shape_that_was_trained_on() {
    let folder = Folder::new();
    folder.write_clip("tall", 4, 36, 64);
    folder.dsv("train short.toml --data clips --size 4x24x48 --steps 1 --out run");
    folder.dsv("sample run --device cpu --prompt a --out a.gif");
    for file in ["run/sample.gif", "a.gif"] {
        assert_eq!(
            image::image_dimensions(folder.path(file)).unwrap(),
            (24, 48)
        );
    }
}

#[test]
fn bad_clips_stop_a_run_only_past_the_share() {
    let folder = Folder::new();
    for (name, frames) in [("a", 4), ("b", 1), ("c", 1), ("d", 1)] {
        folder.write_clip(name, frames, 8, 8);
    }
    let (_, log) = folder.dsv("prepare short.toml --data clips --set data.max_bad=0.75");
    assert!(log.contains("skipped 3 too short"), "{log}");
    folder.refuses(
        "prepare short.toml --data clips --set data.max_bad=0.7",
        "too many bad clips: 3 of 4",
    );
    let (_, log) = folder.dsv("check clips --size 4x32x32 --set data.max_bad=0.7");
    assert!(log.contains("training would stop"), "{log}");
}

#[test]
#[cfg(unix)]
fn a_decoder_that_hangs_costs_one_clip() {
    use std::os::unix::fs::PermissionsExt;

    let folder = Folder::new();
    folder.write_clip("good", 4, 8, 8);
    for (name, text) in [("clips/stuck.mp4", "video"), ("clips/stuck.txt", "stuck")] {
        fs::write(folder.path(name), text).unwrap();
    }
    for program in ["ffmpeg", "ffprobe"].map(|name| folder.path(name)) {
        fs::write(&program, "#!/bin/sh\nexec sleep 600").unwrap();
        fs::set_permissions(program, fs::Permissions::from_mode(0o755)).unwrap();
    }
    let path = format!(
        "{}:{}",
        folder.path("").display(),
        std::env::var("PATH").unwrap()
    );
    let mut command = folder.command("prepare short.toml --data clips --set data.timeout=1");
    let (out, log) = crate::succeed(command.env("PATH", path));
    assert!(
        log.contains("stuck: cannot be decoded: FFmpeg did not finish within 1 s"),
        "{log}"
    );
    assert!(out.contains("cached 1 clips"), "{out}");
}

#[test]
fn a_killed_prepare_keeps_what_it_had_encoded() {
    let folder = Folder::new();
    let entries = || {
        let shelves = fs::read_dir(folder.path(".dsv-cache/latents-v1"))
            .into_iter()
            .flatten();
        let files = shelves.flat_map(|shelf| fs::read_dir(shelf.unwrap().path()).unwrap());
        files
            .flatten()
            .filter(|file| {
                file.path()
                    .extension()
                    .is_some_and(|own| own == "safetensors")
            })
            .count()
    };
    let mut child = folder
        .command("prepare")
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    while entries() < 10 && child.try_wait().unwrap().is_none() {
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
    child.kill().unwrap();
    child.wait().unwrap();
    let kept = entries();
    let (_, log) = folder.dsv("prepare");
    assert!(
        kept >= 10 && log.contains(&format!("encoded {} clips, and found {kept} ", 288 - kept)),
        "{log}"
    );
}
