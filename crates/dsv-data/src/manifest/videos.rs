//! Finds the video that a manifest's row names.

use std::cell::OnceCell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use crate::ClipError;
use crate::clip::Origin;
use crate::files::split_video_name;

pub(super) struct VideoIndex {
    /// The manifest's own folder.
    beside: PathBuf,
    videos: PathBuf,
    /// Whether the user named `videos`.
    given: bool,
    index: OnceCell<Index>,
}

impl VideoIndex {
    pub fn new(manifest: &Path, videos: Option<&Path>) -> Self {
        let beside = manifest.with_file_name("");
        let usual = || {
            ["videos", "video"]
                .map(|name| beside.join(name))
                .into_iter()
                .find(|folder| folder.is_dir())
        };
        Self {
            videos: videos
                .map(Path::to_owned)
                .or_else(usual)
                .unwrap_or(beside.clone()),
            given: videos.is_some(),
            beside,
            index: OnceCell::new(),
        }
    }

    /// `name` is a path, a file name or an id. `folder` is WebVid's `page_dir`, or empty.
    pub fn find(&self, name: &str, folder: &str) -> Result<Origin, ClipError> {
        let file = match split_video_name(name) {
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
        [first, second]
            .into_iter()
            .map(|root| root.join(path))
            .chain(
                ends.filter(|end| !end.is_empty())
                    .map(|end| self.videos.join(end)),
            )
            .find_map(origin)
    }

    fn by_name(&self, name: &str, folder: &str) -> Result<Option<Origin>, ClipError> {
        let index = self
            .index
            .get_or_init(|| Index::new(&self.videos, &self.beside));
        let mut paths = index.paths(name);
        if paths.is_empty() {
            return Ok(None);
        }
        let expected = [&self.videos.join(folder), &self.videos, &self.beside];
        let rank = |path: &Path| {
            let place = expected
                .iter()
                .position(|other| path.parent() == Some(other));
            (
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
            _ => Ok(paths.into_iter().find_map(origin)),
        }
    }
}

fn origin(path: PathBuf) -> Option<Origin> {
    let metadata = path.metadata().ok()?;
    if metadata.is_dir() {
        Some(Origin::Frames(path))
    } else {
        metadata.is_file().then(|| Origin::file(path))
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
}

impl Index {
    fn new(videos: &Path, beside: &Path) -> Self {
        let mut index = Self::default();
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
            let (stem, extension) = split_video_name(&name);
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
        }
        subfolders
    }

    /// A name without an extension matches any.
    fn paths(&self, name: &str) -> Vec<PathBuf> {
        let (stem, extension) = split_video_name(name);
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
