//! Compares the libraries' public interface with that of the last release.
//!
//! `cargo semver-checks` would build each crate outside the workspace, where the patch of
//! `cubecl-llvm` does not apply. So both sides are documented here, and it is given their JSON.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::{Outcome, about, cargo, root};

/// The last release.
const RELEASE: &str = "e09f18c";
const JSON: &str =
    "-Zunstable-options --output-format=json --document-private-items --document-hidden-items";

pub fn run(args: &[String]) -> Outcome {
    let release = match args {
        [] => RELEASE,
        [revision] if !revision.starts_with('-') => revision,
        _ => return Err("semver takes at most one revision to compare with".to_owned()),
    };
    crate::run(&mut cargo(&["semver-checks", "--version"]))
        .map_err(|_| "this needs `cargo install --locked cargo-semver-checks`")?;
    let work = root().join("target/semver");
    let [checkout, old, new] = ["checkout", "old", "new"].map(|name| work.join(name));
    for folder in [&checkout, &old, &new] {
        let _ = fs::remove_dir_all(folder);
    }
    let git = |folder: &Path| {
        let mut git = Command::new("git");
        git.arg("-C").arg(folder);
        git
    };
    crate::run(git(root()).args(["clone", "--quiet", "."]).arg(&checkout))?;
    crate::run(git(&checkout).args(["checkout", "--quiet", "--detach", release]))?;
    document(&checkout, &work, &old)?;
    document(root(), &work, &new)?;

    let mut broken = Vec::new();
    for entry in fs::read_dir(&old).map_err(about(&old))?.flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if !name.starts_with("dsv_") {
            continue;
        }
        let mut check = cargo(&["semver-checks", "--release-type=minor"]);
        check.arg("--baseline-rustdoc").arg(old.join(&name));
        check.arg("--current-rustdoc").arg(new.join(&name));
        if crate::run(&mut check).is_err() {
            broken.push(name.trim_end_matches(".json").to_owned());
        }
    }
    match broken.is_empty() {
        true => Ok(()),
        false => Err(format!(
            "programs written for {release} break in {}",
            broken.join(", ")
        )),
    }
}

/// Writes the JSON of each library of `workspace` to the folder `out`.
fn document(workspace: &Path, target: &Path, out: &Path) -> Outcome {
    let mut doc = cargo(&["doc", "--locked", "--workspace", "--lib", "--no-deps"]);
    doc.arg("--target-dir").arg(target).current_dir(workspace);
    // The JSON format is unstable.
    crate::run(doc.env("RUSTC_BOOTSTRAP", "1").env("RUSTDOCFLAGS", JSON))?;
    fs::rename(target.join("doc"), out).map_err(about(out))
}
