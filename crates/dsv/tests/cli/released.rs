//! Guards against a change that strands what users have stored.
//!
//! `fixtures/v1` holds two runs of 8 steps, an export and a cache in version 1 of each format, and
//! in `losses.json` the 12 losses that their writer reached by resuming. Never write it again: a
//! new version gets a folder beside it.

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::Folder;

const RUNS: [&str; 2] = ["full", "lora"];

fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let to = to.join(entry.file_name());
        if entry.path().is_dir() {
            copy(&entry.path(), &to);
        } else {
            fs::copy(entry.path(), to).unwrap();
        }
    }
}

fn stored() -> Folder {
    let folder = Folder::new();
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/v1");
    copy(&fixtures, folder.0.path());
    let root = folder.0.path().to_str().unwrap().replace('\\', "/");
    for config in RUNS.map(|run| folder.path(run).join("run.toml")) {
        let text = fs::read_to_string(&config).unwrap();
        fs::write(config, text.replace("/project", &root)).unwrap();
    }
    folder
}

/// Leaves room for another CPU's rounding.
#[track_caller]
fn assert_near(ours: f64, theirs: f64) {
    assert!((ours - theirs).abs() < 1e-3, "{ours} is not {theirs}");
}

#[test]
fn stored_runs_go_on_as_their_writer_did() {
    let folder = stored();
    let losses: Value =
        serde_json::from_slice(&fs::read(folder.path("losses.json")).unwrap()).unwrap();
    for run in RUNS {
        let held_out = *folder.column(run, "held_out_loss").last().unwrap();
        let found = folder.json(&format!("eval {run} --json --device cpu"));
        assert_near(found["held_out_loss"].as_f64().unwrap(), held_out);

        let (_, log) = folder.dsv(&format!(
            "train --out {run} --resume --steps 12 --device cpu"
        ));
        assert!(log.contains("from step 8"), "{log}");
        assert!(log.contains("found 3 in the cache"), "{log}");
        let ours = folder.column(run, "loss");
        assert_eq!(ours.len(), 12);
        for (at, ours) in ours.into_iter().enumerate() {
            assert_near(ours, losses[run][at].as_f64().unwrap());
        }
    }
}

#[test]
fn a_stored_export_starts_a_run() {
    let folder = stored();
    let (_, log) = folder.dsv(
        "train short.toml --model export --data clips --set data.held_out=0.34 --steps 1 --out next",
    );
    assert!(log.contains("with its predictors"), "{log}");
    // New adapters change nothing, so the stored LoRA run began with the export's own loss.
    let [ours, theirs] = ["next", "lora"].map(|run| folder.column(run, "loss")[0]);
    assert_near(ours, theirs);
}

#[test]
fn stored_runs_make_a_report_with_no_warning() {
    let folder = stored();
    let (_, log) = folder.dsv("report full lora --out report.html");
    assert_eq!(log, "");
    let page = fs::read_to_string(folder.path("report.html")).unwrap();
    for part in ["a red square", "data:image/gif", "data:image/jpeg"] {
        assert!(page.contains(part), "{part}");
    }
}
