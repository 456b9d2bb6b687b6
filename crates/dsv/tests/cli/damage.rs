//! Guards against going on in silence from stored files that have been damaged or changed.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use crate::Folder;

const TRAIN: &str = "train short.toml --data clips --set data.held_out=0";

fn trained(steps: u64) -> Folder {
    let folder = Folder::new();
    folder.frame_folder("clips/a", 4, 10);
    folder.frame_folder("clips/b", 4, 90);
    folder.dsv(&format!(
        "{TRAIN} --out run --steps {steps} --set sample.every=2"
    ));
    folder
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    paths
        .flat_map(|path| {
            if path.is_dir() {
                files(&path)
            } else {
                vec![path]
            }
        })
        .collect()
}

#[test]
fn a_flipped_bit_in_the_cache_changes_no_loss() {
    let folder = trained(3);
    for path in files(&folder.path(".dsv-cache")) {
        let mut bytes = fs::read(&path).unwrap();
        *bytes.last_mut().unwrap() ^= 0x40;
        fs::write(path, bytes).unwrap();
    }
    let (_, log) = folder.dsv(&format!("{TRAIN} --out again --steps 3"));
    assert!(log.contains("encoded 2 clips"), "{log}");
    assert_eq!(folder.column("again", "loss"), folder.column("run", "loss"));
}

#[test]
fn settings_that_break_off_are_restored_by_a_resume_and_refused_by_the_rest() {
    let folder = trained(2);
    let path = folder.path("run/run.toml");
    let whole = fs::read(&path).unwrap();
    for length in [0, 40, whole.len() / 2, whole.len() - 2] {
        fs::write(&path, &whole[..length]).unwrap();
        if length < whole.len() - 2 {
            assert!(
                folder
                    .refusal("sample run --prompt x --out x.gif")
                    .contains("run.toml")
            );
        }
        let (_, log) = folder.dsv("train --out run --resume --device cpu");
        assert!(log.contains("restoring it from the checkpoint"), "{log}");
        assert_eq!(fs::read(&path).unwrap(), whole);
    }
    fs::write(&path, "").unwrap();
    fs::remove_dir_all(folder.path("run/checkpoints")).unwrap();
    assert!(
        folder
            .refusal("train --out run --resume")
            .contains("empty or cut short")
    );
    assert_eq!(fs::read(&path).unwrap(), b"");
}

#[test]
fn a_resume_tells_of_overwritten_clips_and_makes_a_lost_round_of_samples() {
    let folder = trained(2);
    let round = folder.path("run/samples/step-00000002");
    let sample = fs::read(round.join("00.gif")).unwrap();
    for name in ["index.json", "00.gif"] {
        fs::remove_file(round.join(name)).unwrap();
    }
    let (_, log) = folder.dsv("train --out run --resume --device cpu --steps 3");
    assert!(!log.contains("have changed"), "{log}");
    assert_eq!(fs::read(round.join("00.gif")).unwrap(), sample);
    assert_eq!(folder.dsv("report run --out page.html").1, "");

    folder.frame_folder("clips/a", 4, 200);
    fs::write(folder.path("clips/a.txt"), "grey 10").unwrap();
    let (_, log) = folder.dsv("train --out run --resume --device cpu --steps 4");
    assert!(log.contains("the clips have changed"), "{log}");
}

#[test]
fn damaged_metrics_are_named_and_only_their_bad_lines_are_lost() {
    for (from, to, steps) in [
        ("{\"step\":2,", "{\"step\":2;", &[1.0, 3.0, 4.0, 5.0][..]),
        ("{\"step\":2,", "{\"step\":6,", &[1.0, 3.0, 4.0, 5.0]),
        ("{\"step\":3,", "", &[1.0, 2.0, 5.0]),
    ] {
        let folder = trained(4);
        let path = folder.path("run/metrics.jsonl");
        let text = fs::read_to_string(&path).unwrap();
        let cut = &text[..text.find(from).unwrap() + 5];
        fs::write(
            &path,
            if to.is_empty() {
                cut.to_owned()
            } else {
                text.replace(from, to)
            },
        )
        .unwrap();
        for command in [
            "report run --out page.html",
            "train --out run --resume --device cpu --steps 5",
        ] {
            let (_, log) = folder.dsv(command);
            assert!(log.contains("metrics.jsonl is damaged"), "{log}");
        }
        assert_eq!(folder.column("run", "step"), steps);
    }
}

#[test]
fn what_killed_jobs_left_is_swept_unless_a_process_holds_it() {
    let folder = trained(1);
    let entry = files(&folder.path(".dsv-cache/latents-v1")).remove(0);
    let left = [
        entry.with_file_name(".partial-a"),
        folder.path(".unfinished-b"),
        folder.path(".partial-live"),
    ];
    left.iter().for_each(|path| fs::create_dir(path).unwrap());
    let held = File::open(&left[2]).unwrap();
    held.lock_shared().unwrap();
    folder.dsv("prepare short.toml --data clips");
    folder.dsv("export run --out export");
    assert_eq!(left.map(|path| path.exists()), [false, false, true]);
}

#[test]
fn no_earlier_checkpoint_is_promised_when_all_are_damaged() {
    let folder = trained(4);
    for path in files(&folder.path("run/checkpoints")) {
        fs::write(path, "x").unwrap();
    }
    let log = folder.refusal("train --out run --resume");
    assert!(
        log.matches("damaged checkpoint").count() == 2 && !log.contains("using the one"),
        "{log}"
    );
}

#[cfg(unix)]
#[test]
fn a_hangup_saves() {
    let folder = Folder::new();
    let mut running = folder.start("train short.toml --out run --steps 100000");
    running.until(|_| folder.steps_logged("run") > 2);
    running.signal("HUP");
    assert_eq!(running.wait().code(), Some(129));
    assert!(
        running.log().contains("stopped and saved"),
        "{}",
        running.log()
    );
}
