//! A folder of videos, of stills, of folders of numbered frames, or of tar shards.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use super::{shard, sidecar};
use crate::clip::{Origin, Part, Span};
use crate::files::{ARCHIVES, MAX_DEPTH, Media, entries, has_extension, lower};
use crate::subset::{Chooser, Description};
use crate::{ClipError, Error, Rules, frames, text};

/// A folder's entries, by their names in lower case without the extension.
struct Listing {
    paths: Vec<PathBuf>,
    by_stem: HashMap<String, Vec<usize>>,
    rules: Rules,
}

impl Listing {
    fn new(folder: &Path, rules: Rules) -> Result<Self, Error> {
        let paths = entries(folder)?;
        let mut by_stem = HashMap::<_, Vec<_>>::new();
        for (at, path) in paths.iter().enumerate() {
            by_stem
                .entry(lower(path.with_extension("")))
                .or_default()
                .push(at);
        }
        Ok(Self {
            paths,
            by_stem,
            rules,
        })
    }

    /// The files that are `name` and an extension.
    fn named(&self, name: &Path) -> impl Iterator<Item = &PathBuf> {
        let places = self.by_stem.get(&lower(name)).into_iter().flatten();
        places.map(|&at| &self.paths[at])
    }

    fn has(&self, path: &Path) -> bool {
        self.paths
            .binary_search_by(|other| other.as_path().cmp(path))
            .is_ok()
    }

    /// The file `name.extension`, or one that differs only in case and is no other clip's.
    fn sidecar(&self, name: &Path, extension: &str) -> Option<PathBuf> {
        let exact = name.with_added_extension(extension);
        if self.rules.version_1 || self.has(&exact) {
            return exact.is_file().then_some(exact);
        }
        let is_anothers = |file: &Path| {
            let stem = file.with_extension("");
            let is_its_clip =
                |it: &PathBuf| self.rules.media(it).is_some() && it.with_extension("") == stem;
            stem != name && self.named(name).any(is_its_clip)
        };
        let mut alike = self
            .named(name)
            .filter(|it| has_extension(it, &[extension]));
        alike.find(|it| !is_anothers(it)).cloned()
    }

    fn holds(&self, name: &Path, kind: Media) -> bool {
        self.named(name)
            .any(|it| self.rules.media(it) == Some(kind))
    }

    fn describe(&self, id: &str, name: &Path) -> Result<Description, ClipError> {
        let read = |extension| {
            let read = |file: PathBuf| {
                File::open(&file)
                    .and_then(text::read)
                    .map_err(Error::io(&file))
            };
            self.sidecar(name, extension).map(read).transpose()
        };
        let text = read("txt").map_err(|error| ClipError::NoCaption(error.to_string()))?;
        sidecar::describe(id, [text, read("json").unwrap_or_default()], self.rules)
    }

    /// The frames of `folder`, one of this listing's, unless it is a folder of clips or of stills.
    fn frames_in(&self, folder: &Path, inside: &Self) -> Result<Vec<PathBuf>, Error> {
        let rules = self.rules;
        // A folder of clips may hold numbered thumbnails too.
        if inside
            .paths
            .iter()
            .any(|it| rules.media(it) == Some(Media::Video))
        {
            return Ok(Vec::new());
        }
        let frames = frames::list(folder, rules)?;
        let is_described = ["txt", "json"]
            .iter()
            .any(|it| self.sidecar(folder, it).is_some());
        let has_caption = |frame: &PathBuf| {
            let beside = |extension| {
                inside
                    .sidecar(&frame.with_extension(""), extension)
                    .is_some()
            };
            beside("txt") || !is_described && beside("json")
        };
        let are_stills = !rules.version_1 && frames.iter().any(has_caption);
        Ok(if are_stills { Vec::new() } else { frames })
    }
}

pub(super) fn scan(root: &Path, chooser: &mut Chooser) -> Result<(), Error> {
    scan_listing(&Listing::new(root, chooser.rules)?, &[], chooser)
}

/// `parents` are the names of the folders between the data set's root and these entries.
fn scan_listing(listing: &Listing, parents: &[&str], chooser: &mut Chooser) -> Result<(), Error> {
    let rules = listing.rules;
    let unused = |why: &str| Err(ClipError::Unused(why.to_owned()));
    for path in &listing.paths {
        let is_folder = path.is_dir();
        let name = if is_folder {
            path.clone()
        } else {
            path.with_extension("")
        };
        let leaf = name.file_name().unwrap_or_default().to_string_lossy();
        let parts = [parents, &[&leaf]].concat();
        let id = parts.join("/");
        let has_caption = || {
            ["txt", "json"]
                .iter()
                .any(|it| listing.sidecar(&name, it).is_some())
        };
        let origin = match rules.media(path) {
            _ if is_folder => {
                let inside = Listing::new(path, rules)?;
                let frames = listing.frames_in(path, &inside)?;
                if !frames.is_empty() {
                    count_beside_frames(&id, &inside, frames, chooser)?;
                    Ok(Origin::Frames(path.clone()))
                } else if inside.paths.is_empty() || parts.len() < MAX_DEPTH {
                    scan_listing(&inside, &parts, chooser)?;
                    continue;
                } else {
                    unused(&format!(
                        "folders are read only {MAX_DEPTH} levels deep; name a deeper one"
                    ))
                }
            }
            Some(Media::Unreadable) => Err(rules.unreadable(path)),
            Some(_) if !path.is_file() => Err(ClipError::NoFile(path.clone())),
            Some(Media::Still) if listing.holds(&name, Media::Video) || listing.has(&name) => {
                unused("a picture with the name of a clip is taken for its thumbnail")
            }
            Some(Media::Still) if !has_caption() => {
                unused(&format!("a picture needs a caption in {id}.txt"))
            }
            Some(_) => Ok(rules.origin(path, Span::whole(path.clone()))),
            None if has_extension(path, &["tar"]) && path.is_file() && !listing.has(&name) => {
                shard::scan(path, parents, chooser)?;
                continue;
            }
            None if has_extension(path, &ARCHIVES) => unused("it is compressed; unpack it"),
            // A failed download leaves these files without a video.
            None if has_extension(path, &["json"])
                && (listing.sidecar(&name, "txt").is_some()
                    || shard::is_numbered(path, ".json"))
                && !listing.has(&name)
                && listing.named(&name).all(|it| rules.media(it).is_none()) =>
            {
                Err(ClipError::NoFile(name.with_added_extension("mp4")))
            }
            None => continue,
        };
        match origin {
            Err(reason @ ClipError::Unused(_)) => chooser.skip(&file_id(parents, path), reason)?,
            _ => chooser.consider(
                &id,
                Part::default(),
                || listing.describe(&id, &name),
                || origin,
            )?,
        }
    }
    Ok(())
}

/// With its extension, since it is the file that is left out.
fn file_id(parents: &[&str], path: &Path) -> String {
    let leaf = path.file_name().unwrap_or_default().to_string_lossy();
    [parents, &[&leaf]].concat().join("/")
}

/// Counts the pictures and folders that lie among the `frames` of the clip `id`.
fn count_beside_frames(
    id: &str,
    inside: &Listing,
    mut frames: Vec<PathBuf>,
    chooser: &mut Chooser,
) -> Result<(), Error> {
    frames.sort();
    let others = inside
        .paths
        .iter()
        .filter(|it| frames.binary_search(it).is_err());
    for path in others.filter(|it| inside.rules.media(it).is_some() || it.is_dir()) {
        let why = "it lies in a folder of numbered frames, and is not one of them";
        chooser.skip(&file_id(&[id], path), ClipError::Unused(why.to_owned()))?;
    }
    Ok(())
}
