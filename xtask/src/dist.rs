//! The release archive: the program, its manual and its ready configs.

use std::env::consts::{ARCH, EXE_SUFFIX, OS};
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::{env, fs, io};

use crate::{Outcome, about, cargo, notices, root};

/// Only the files that git tracks go in, so clips that were put under `datasets/` stay out.
const CONTENTS: [&str; 6] = [
    "LICENSE-APACHE",
    "LICENSE-MIT",
    "README.md",
    "clusters",
    "datasets",
    "docs",
];

/// What the unpacked program must be able to do. The last command writes `trial.gif`.
const TRIAL: [&str; 2] = [
    "train --device cpu --size 2x16x16 --steps 4 --dense-steps 2 --out run",
    "sample run --device cpu --prompt circle --out trial.gif",
];

pub fn run(args: &[String]) -> Outcome {
    if let Some(arg) = args.first() {
        return Err(format!("dist takes no arguments, not {arg:?}"));
    }
    let files = tracked_files()?;
    crate::run(&mut cargo(&[
        "build",
        "--locked",
        "--release",
        "--package",
        "dsv",
    ]))?;

    let target = target_folder()?;
    let program = format!("dsv{EXE_SUFFIX}");
    let name = format!("dsv-{}-{ARCH}-{OS}", env!("CARGO_PKG_VERSION"));
    let out = target.join("dist");
    let archive = format!("{name}.tar.gz");
    let staged = out.join(&name);
    if staged.exists() {
        fs::remove_dir_all(&staged).map_err(about(&staged))?;
    }
    copy(
        &target.join("release").join(&program),
        &staged.join(&program),
    )?;
    for file in files {
        copy(&root().join(&file), &staged.join(&file))?;
    }
    let notice = staged.join("THIRD-PARTY.txt");
    fs::write(&notice, notices::gather()?).map_err(about(&notice))?;
    crate::run(
        Command::new("tar")
            .args(["-czf", &archive, &name])
            .current_dir(&out),
    )?;
    fs::remove_dir_all(&staged).map_err(about(&staged))?;

    let archive = out.join(archive);
    let scratch = env::temp_dir().join(format!("dsv-dist-{}", process::id()));
    fs::create_dir(&scratch).map_err(about(&scratch))?;
    let tried = try_out(&archive, &scratch, &scratch.join(name).join(program));
    fs::remove_dir_all(&scratch).map_err(about(&scratch))?;
    tried.map(|()| println!("{}", archive.display()))
}

/// Unpacks the archive into `scratch`, then trains and samples in an empty folder there.
fn try_out(archive: &Path, scratch: &Path, program: &Path) -> Outcome {
    crate::run(
        Command::new("tar")
            .arg("-xzf")
            .arg(archive)
            .current_dir(scratch),
    )?;
    let empty = scratch.join("empty");
    fs::create_dir(&empty).map_err(about(&empty))?;
    for line in TRIAL {
        let mut command = Command::new(program);
        crate::run(
            command
                .args(line.split(' '))
                .current_dir(&empty)
                .stdout(io::stderr()),
        )?;
    }
    let sample = empty.join("trial.gif");
    fs::metadata(&sample).map(drop).map_err(about(&sample))
}

fn tracked_files() -> Result<Vec<String>, String> {
    let mut git = Command::new("git");
    git.args(["ls-files", "-z", "--"])
        .args(CONTENTS)
        .current_dir(root());
    match git.output() {
        Ok(listed) if listed.status.success() && !listed.stdout.is_empty() => {
            let names = String::from_utf8_lossy(&listed.stdout);
            Ok(names.split_terminator('\0').map(str::to_owned).collect())
        }
        _ => Err("dist needs git, and a checkout made with it".to_owned()),
    }
}

/// Wherever cargo's settings put it, this program is `TARGET/PROFILE/xtask`.
fn target_folder() -> Result<PathBuf, String> {
    let xtask = env::current_exe().map_err(|error| format!("xtask cannot find itself: {error}"))?;
    let target = xtask.ancestors().nth(2).map(Path::to_owned);
    target.ok_or_else(|| format!("{} is in no target folder", xtask.display()))
}

fn copy(from: &Path, to: &Path) -> Outcome {
    let folder = to.parent().expect("a file lies in a folder");
    fs::create_dir_all(folder).map_err(about(folder))?;
    fs::copy(from, to).map(drop).map_err(about(from))
}
