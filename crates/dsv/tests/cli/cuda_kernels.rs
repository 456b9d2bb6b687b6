//! Guards which kernels a run launches, and that it compiles them once. A stand-in driver lists them.

use std::fs;
use std::process::Command;

use crate::stand_in::StandIn;
use crate::{Folder, succeed};

const TRAIN: &str = "train short.toml --limit 4 --steps 1 --attention dense --set sample.steps=1";

/// The names of the kernels that `command` loads on an Ada card, after `change`.
fn kernels(
    folder: &Folder,
    driver: &StandIn,
    command: &str,
    change: impl FnOnce(&mut Command),
) -> Vec<String> {
    let ptx = tempfile::tempdir().unwrap();
    let mut command = folder.command(command);
    change(driver.serve(&mut command, "89 99", ptx.path()));
    succeed(&mut command);
    let name = |file: std::io::Result<fs::DirEntry>| {
        let text = fs::read_to_string(file.unwrap().path()).unwrap();
        let (_, entry) = text.split_once(".entry ").unwrap();
        entry.split('(').next().unwrap().to_owned()
    };
    let mut names = Vec::from_iter(fs::read_dir(ptx.path()).unwrap().map(name));
    names.sort();
    names
}

#[test]
fn precision_sets_the_layers_kernels_and_a_second_start_compiles_none() {
    let folder = Folder::new();
    let Some(driver) = StandIn::build(&folder.path("driver")) else {
        return;
    };
    // Without the toolkit's other headers, no kernel in bf16 compiles.
    fs::create_dir_all(folder.path("bare/include")).unwrap();
    fs::write(folder.path("bare/include/cuda_runtime.h"), "").unwrap();
    for (setting, layers_in_f32, self_attention_in_f32, fp8) in [
        ("precision=mixed", false, false, false),
        ("precision=fp8", false, false, true),
        ("precision=f32", true, false, false),
        ("attention.tensor_cores=false", true, true, false),
    ] {
        let command = format!("{TRAIN} --device cuda --set {setting}");
        let first = kernels(&folder, &driver, &command, |_| {});
        let has = |start| first.iter().any(|name| name.starts_with(start));
        let found = (
            has("normalise_f_f32"),
            !has("mma_forward"),
            has("write_codes"),
        );
        assert_eq!(
            found,
            (layers_in_f32, self_attention_in_f32, fp8),
            "{setting}: {first:?}"
        );
        let second = kernels(&folder, &driver, &command, |command| {
            command.env("CUDA_PATH", folder.path("bare"));
        });
        assert_eq!(second, first, "{setting}");
    }
}

#[test]
fn a_device_without_fp8_says_so_and_trains_as_it_would_otherwise() {
    let folder = Folder::new();
    let (_, log) = folder.dsv(&format!("{TRAIN} --out fp8 --set precision=fp8"));
    assert!(log.contains("not in FP8"), "{log}");
    folder.dsv(&format!("{TRAIN} --out usual"));
    assert_eq!(folder.column("fp8", "loss"), folder.column("usual", "loss"));
}
