//! Tells the layouts of data sets apart.

mod folder;
mod shard;
mod sidecar;

use std::path::{Path, PathBuf};

use crate::clip::Part;
use crate::files::{ARCHIVES, entries, has_extension};
use crate::manifest::{Columns, Manifest};
use crate::subset::{Chooser, Description};
use crate::{Error, Rules, rendered};

const TABLES: [&str; 4] = ["csv", "tsv", "jsonl", "ndjson"];

#[derive(Clone, Debug)]
pub(crate) enum Layout {
    Rendered,
    Manifest(Box<Manifest>),
    Shard(PathBuf),
    Folder {
        root: PathBuf,
        /// Why a file there that looks like a manifest is not one.
        passed_over: Option<String>,
    },
}

impl Layout {
    pub fn recognise(
        path: &Path,
        videos: Option<&Path>,
        columns: &Columns,
        rules: Rules,
    ) -> Result<Self, Error> {
        let metadata = path.metadata().map_err(Error::io(path))?;
        if let Some(videos) = videos {
            videos.read_dir().map_err(Error::io(videos))?;
        }
        let layout = if metadata.is_dir() {
            Self::of_folder(path, videos, columns, rules)?
        } else if !metadata.is_file() {
            return Err(Error::file(path, "not a regular file; save it as one"));
        } else if has_extension(path, &["tar"]) {
            Self::Shard(path.to_owned())
        } else if rules.media(path).is_some() {
            return Err(Error::file(
                path,
                "a single video or picture; name its folder",
            ));
        } else if has_extension(path, &ARCHIVES) {
            return Err(Error::file(path, "a compressed file; unpack it first"));
        } else if has_extension(path, &["xlsx", "xls", "ods"]) {
            return Err(Error::file(path, "not a text table; save it as CSV"));
        } else {
            Self::Manifest(Manifest::open(path, videos, columns, rules)?.into())
        };
        if videos.is_some() && !matches!(layout, Self::Manifest(_)) {
            let problem = "no manifest here, and only a manifest takes a videos folder";
            return Err(Error::file(
                path,
                format!("{problem}{}", layout.hint(false)),
            ));
        }
        Ok(layout)
    }

    fn of_folder(
        root: &Path,
        videos: Option<&Path>,
        columns: &Columns,
        rules: Rules,
    ) -> Result<Self, Error> {
        let files = entries(root)?;
        // The list that shards were downloaded from often lies beside them.
        let of_shard = |file: &PathBuf| {
            [".tar", "_stats.json"]
                .iter()
                .any(|ending| shard::is_numbered(file, ending))
        };
        let sharded = videos.is_none() && files.iter().any(of_shard);
        let mut manifests = Vec::new();
        let mut passed_over = None;
        for file in files.iter().filter(|_| !sharded) {
            let table = has_extension(file, &TABLES);
            let list = has_extension(file, &["json"]) && !sidecar::is_one(file, &files, rules);
            if (table || list) && file.is_file() {
                match Manifest::open(file, videos, columns, rules) {
                    Ok(manifest) => manifests.push((file, manifest)),
                    Err(error) if table || passed_over.is_none() => {
                        passed_over = Some(error.to_string());
                    }
                    Err(_) => {}
                }
            }
        }
        // These count only where there is no other manifest, which they are often a copy of.
        if manifests.is_empty() && !sharded && !rules.version_1 {
            for file in files
                .iter()
                .filter(|it| has_extension(it, &["parquet"]) || Manifest::is_name_list(it))
            {
                match Manifest::open(file, videos, columns, rules) {
                    Ok(manifest) => manifests.push((file, manifest)),
                    Err(error) => passed_over = Some(error.to_string()),
                }
            }
        }
        if let [(first, _), _, ..] = &manifests[..] {
            let count = manifests.len();
            let first = first.display();
            let problem = format!("holds {count} manifests; name one, such as {first}");
            return Err(Error::file(root, problem));
        }
        Ok(match manifests.pop() {
            Some((_, manifest)) => Self::Manifest(manifest.for_whole_folder().into()),
            None => Self::Folder {
                root: root.to_owned(),
                passed_over,
            },
        })
    }

    /// What to append to a message that says that nothing usable was found.
    pub fn hint(&self, files_missing: bool) -> String {
        match self {
            Self::Manifest(_) if files_missing => {
                ". If the videos are elsewhere, name their folder with --videos".into()
            }
            Self::Folder {
                passed_over: Some(problem),
                ..
            } => format!(". Not read as a manifest: {problem}"),
            _ => String::new(),
        }
    }

    /// Puts every clip that the layout lists before `chooser`.
    pub fn scan(&self, chooser: &mut Chooser) -> Result<(), Error> {
        match self {
            Self::Rendered => rendered::clips().try_for_each(|clip| {
                let description = Description {
                    caption: clip.caption,
                    ..Description::default()
                };
                chooser.consider(
                    &clip.id,
                    Part::default(),
                    || Ok(description),
                    || Ok(clip.origin),
                )
            }),
            Self::Manifest(manifest) => manifest.scan(chooser),
            Self::Shard(archive) => shard::scan(archive, &[], chooser),
            Self::Folder { root, .. } => folder::scan(root, chooser),
        }
    }
}
