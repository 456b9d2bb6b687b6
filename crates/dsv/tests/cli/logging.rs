//! Guards against a log that is lost, or that says more or less than was asked for.

use std::fs;

use crate::Folder;

#[test]
fn the_runs_log_keeps_every_start_whatever_standard_error_shows() {
    let folder = Folder::new();
    let (out, quiet) = folder.dsv("train short.toml --out run --steps 4 -q");
    assert_eq!((out.as_str(), quiet.as_str()), ("run\n", ""));
    let (_, verbose) = folder.dsv("-v train --out run --resume --steps 8 --device cpu");
    for step in 5..=8 {
        assert!(verbose.contains(&format!("step {step}/8, ")), "{verbose}");
    }

    let log = fs::read_to_string(folder.path("run/dsv.log")).unwrap();
    // The device is named before the run has a folder.
    assert_eq!(log.matches("device cpu").count(), 2, "{log}");
    assert!(log.contains("step 4/4, ") && !log.contains("step 3/4, "));
    assert!(!log.contains('\x1b'), "{log:?}");
    assert!(verbose.lines().all(|line| log.contains(line)));
    folder.refuses("train short.toml --out run -q", "already holds a run");
}
