//! The licences of the crates that are linked into the program.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::process::Stdio;

use crate::{about, cargo, root};

const LINKED: &str = "tree --locked --package dsv --edges normal,no-proc-macro --prefix none \
                      --format {p}|{l}|{r}";
const MANIFESTS: &str = "metadata --locked --format-version 1 --filter-platform host-tuple";
/// How the name of a licence file begins.
const NAMES: [&str; 4] = ["LICENSE", "LICENCE", "COPYING", "NOTICE"];

/// A line for each crate, and then each distinct licence text under the crates that ship it.
pub fn gather() -> Result<String, String> {
    let (linked, metadata) = (ask(LINKED)?, ask(MANIFESTS)?);
    let manifests = metadata.split("\"manifest_path\":\"").skip(1);
    let folders = manifests.filter_map(|rest| Path::new(rest.split('"').next()?).parent());
    let folders: Vec<_> = folders.collect();

    let mut all = "dsv holds these crates, under their own licences.\n\n".to_owned();
    let mut texts = BTreeMap::<_, Vec<_>>::new();
    for line in BTreeSet::from_iter(linked.lines().map(|it| it.trim_end_matches(" (*)"))) {
        let (package, terms) = line.split_once('|').unwrap_or((line, ""));
        // The checkout's own crates are followed by their folder.
        if package.ends_with(')') {
            continue;
        }
        let name = package.replace(" v", "-");
        let folder = folders.iter().find(|folder| folder.ends_with(&name));
        let folder = folder.ok_or_else(|| format!("the source of {name} was not found"))?;
        all += &format!("{name}: {}\n", terms.replace('|', "  ").trim_end());
        for text in licences(folder)? {
            texts.entry(text).or_default().push(name.clone());
        }
    }
    for (text, names) in texts {
        all += &format!("\n======== {}\n\n{text}\n", names.join(", "));
    }
    Ok(all)
}

fn licences(folder: &Path) -> Result<Vec<String>, String> {
    let mut texts = Vec::new();
    for entry in fs::read_dir(folder).map_err(about(folder))?.flatten() {
        let path = entry.path();
        let name = entry.file_name().to_ascii_uppercase();
        if path.is_file()
            && NAMES
                .iter()
                .any(|it| name.to_string_lossy().starts_with(it))
        {
            let bytes = fs::read(&path).map_err(about(&path))?;
            texts.push(String::from_utf8_lossy(&bytes).trim_end().to_owned());
        }
    }
    Ok(texts)
}

fn ask(line: &str) -> Result<String, String> {
    let mut command = cargo(&Vec::from_iter(line.split(' ')));
    let output = command
        .current_dir(root())
        .stderr(Stdio::inherit())
        .output();
    match output {
        Ok(output) if output.status.success() => Ok(String::from_utf8_lossy(&output.stdout).into()),
        _ => Err(format!("`cargo {line}` failed")),
    }
}
