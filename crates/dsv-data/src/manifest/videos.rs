//! Finds the video that a manifest's row names.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use crate::clip::{Origin, Span};
use crate::files::{Media, entries, lower};
use crate::{ClipError, Rules};

pub(super) struct VideoIndex {
    /// The manifest's own folder.
    beside: PathBuf,
    videos: PathBuf,
    /// Whether the user named `videos`.
    given: bool,
    rules: Rules,
    index: OnceCell<Index>,
    /// For the folders that have been searched in any case, their entries by name in lower case.
    listings: RefCell<HashMap<PathBuf, HashMap<String, Option<PathBuf>>>>,
}

impl VideoIndex {
    pub fn new(manifest: &Path, videos: Option<&Path>, rules: Rules) -> Self {
        let beside = manifest.with_file_name("");
        let mut index = Self {
            videos: videos.unwrap_or(&beside).to_owned(),
            given: videos.is_some(),
            beside,
            rules,
            index: OnceCell::new(),
            listings: RefCell::default(),
        };
        let exact = ["videos", "video"].map(|name| Some(index.beside.join(name)));
        let alike = ["videos", "video"].map(|name| index.in_any_case(&index.beside, name));
        if let Some(usual) = exact
            .into_iter()
            .chain(alike)
            .flatten()
            .find(|it| it.is_dir())
            .filter(|_| !index.given)
        {
            index.videos = usual;
        }
        index
    }

    pub fn folder(&self) -> &Path {
        &self.videos
    }

    /// The one file or folder that `path` names from `root`, if letter case does not count.
    fn in_any_case(&self, root: &Path, path: &str) -> Option<PathBuf> {
        if self.rules.version_1 {
            return None;
        }
        let mut listings = self.listings.borrow_mut();
        let start = if path.starts_with('/') {
            Path::new("/")
        } else {
            root
        };
        path.split('/').filter(|name| !name.is_empty()).try_fold(
            start.to_owned(),
            |folder, name| {
                if name.starts_with('.') {
                    return Some(folder.join(name));
                }
                let listing = listings.entry(folder.clone()).or_insert_with(|| {
                    let mut listing = HashMap::new();
                    for path in entries(&Path::new(".").join(&folder)).unwrap_or_default() {
                        let name = path.file_name().unwrap_or_default();
                        listing
                            .entry(lower(name))
                            .and_modify(|it| *it = None)
                            .or_insert(Some(folder.join(name)));
                    }
                    listing
                });
                listing.get(&lower(name))?.clone()
            },
        )
    }

    fn origin(&self, path: PathBuf) -> Option<Origin> {
        let metadata = path.metadata().ok()?;
        if metadata.is_dir() {
            return Some(Origin::Frames(path));
        }
        metadata
            .is_file()
            .then(|| self.rules.origin(&path, Span::whole(path.clone())))
    }

    /// `name` is a path, a file name or an id. `folder` is WebVid's `page_dir`, or empty.
    pub fn find(&self, name: &str, folder: &str) -> Result<Origin, ClipError> {
        if !self.rules.version_1 && self.rules.media(Path::new(name)) == Some(Media::Unreadable) {
            return Err(self.rules.unreadable(Path::new(name)));
        }
        let file = match self.rules.split_name(name) {
            (_, Some(_)) => name.to_owned(),
            (_, None) => format!("{name}.mp4"),
        };
        let found = if name.contains('/') {
            self.by_path(&file)
                .or_else(|| self.by_path(name).filter(|_| name != file))
        } else {
            self.by_name(name, folder)?
        };
        found.ok_or_else(|| ClipError::NoFile(self.videos.join(folder).join(file)))
    }

    fn by_path(&self, path: &str) -> Option<Origin> {
        // If the data set has moved, the last components of its paths still match.
        let ends = path
            .match_indices('/')
            .filter(|_| self.given)
            .map(|(at, _)| &path[at + 1..]);
        let (first, second) = if self.given {
            (&self.videos, &self.beside)
        } else {
            (&self.beside, &self.videos)
        };
        let ends = ends
            .filter(|end| !end.is_empty())
            .map(|end| (&self.videos, end));
        let places = [(first, path), (second, path)].into_iter().chain(ends);
        let exact = places.clone().map(|(root, path)| root.join(path));
        let alike = places.filter_map(|(root, path)| self.in_any_case(root, path));
        exact.chain(alike).find_map(|path| self.origin(path))
    }

    fn by_name(&self, name: &str, folder: &str) -> Result<Option<Origin>, ClipError> {
        let index = self
            .index
            .get_or_init(|| Index::new(&self.videos, &self.beside, self.rules));
        let mut paths = index.paths(name);
        if paths.is_empty() && !self.rules.version_1 {
            paths = index.paths_in_any_case(name);
        }
        if paths.is_empty() {
            return Ok(None);
        }
        let expected = [&self.videos.join(folder), &self.videos, &self.beside];
        let rank = |path: &Path| {
            let place = expected
                .iter()
                .position(|other| path.parent() == Some(other));
            (
                self.rules.media(path) == Some(Media::Still),
                place.unwrap_or(expected.len()),
                path.extension().is_none_or(|own| own != "mp4"),
            )
        };
        paths.sort_by_cached_key(|path| (rank(path), path.clone()));
        match &paths[..] {
            [a, b, ..] if rank(a) == rank(b) => Err(ClipError::BadRow(format!(
                "both {} and {} have this name; give the path",
                a.display(),
                b.display()
            ))),
            _ => Ok(paths.into_iter().find_map(|path| self.origin(path))),
        }
    }
}

/// The names in the videos folder and one level below it, at 16 bytes each. Most rows of a large
/// manifest have no file, and asking the file system about each would take minutes.
#[derive(Default)]
struct Index {
    /// A folder, and an extension found in it with its dot. Subfolders have an empty one.
    places: Vec<(PathBuf, String)>,
    /// The hash of a name without its extension, and its place; sorted.
    names: Vec<(u64, usize)>,
    /// The names that have capitals, under the hash of their lower case.
    spellings: HashMap<u64, Vec<String>>,
    rules: Rules,
}

impl Index {
    fn new(videos: &Path, beside: &Path, rules: Rules) -> Self {
        let mut index = Self {
            rules,
            ..Self::default()
        };
        for folder in index.add(videos) {
            index.add(&folder);
        }
        if !beside.starts_with(videos) {
            index.add(beside);
        }
        index.names.sort_unstable();
        index
    }

    /// Returns the subfolders.
    fn add(&mut self, folder: &Path) -> Vec<PathBuf> {
        let first = self.places.len();
        let mut subfolders = Vec::new();
        let listing = Path::new(".").join(folder).read_dir();
        for entry in listing.into_iter().flatten().flatten() {
            let name = entry.file_name();
            let name = name.to_string_lossy();
            let (stem, extension) = self.rules.split_name(&name);
            if extension.is_none() {
                if entry.file_type().is_ok_and(|kind| kind.is_file()) || !entry.path().is_dir() {
                    continue;
                }
                subfolders.push(folder.join(entry.file_name()));
            }
            let ending = &name[stem.len()..];
            let known = (first..self.places.len()).find(|&at| self.places[at].1 == ending);
            let place = known.unwrap_or_else(|| {
                self.places.push((folder.to_owned(), ending.to_owned()));
                self.places.len() - 1
            });
            self.names.push((hash(stem), place));
            if lower(stem) != stem {
                self.spellings
                    .entry(hash(&lower(stem)))
                    .or_default()
                    .push(stem.to_owned());
            }
        }
        subfolders
    }

    fn paths_in_any_case(&self, name: &str) -> Vec<PathBuf> {
        let stem = self.rules.split_name(name).0;
        let folded = lower(stem);
        let spellings = self
            .spellings
            .get(&hash(&folded))
            .into_iter()
            .flatten()
            .chain([&folded]);
        let mut paths = Vec::from_iter(
            spellings.flat_map(|it| self.paths(&format!("{it}{}", &name[stem.len()..]))),
        );
        paths.sort();
        paths.dedup();
        paths
    }

    /// A name without an extension matches any.
    fn paths(&self, name: &str) -> Vec<PathBuf> {
        let (stem, extension) = self.rules.split_name(name);
        let wanted = hash(stem);
        let from = self.names.partition_point(|&(other, _)| other < wanted);
        let same = self.names[from..]
            .iter()
            .take_while(|&&(other, _)| other == wanted);
        same.map(|&(_, place)| &self.places[place])
            .filter(|(_, ending)| {
                extension.is_none() || ending.eq_ignore_ascii_case(&name[stem.len()..])
            })
            .map(|(folder, ending)| folder.join(format!("{stem}{ending}")))
            .collect()
    }
}

fn hash(name: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    name.hash(&mut hasher);
    hasher.finish()
}
