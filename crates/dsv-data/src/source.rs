//! Tells layouts apart, and works through their clips in parallel, skipping the bad ones.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use crate::folder::{self, has_extension};
use crate::{Clip, ClipError, Error, Format, rendered, webvid};

/// Takes each id that a layout lists, with its clip or the reason that it has none.
pub(crate) type Found<'a> = dyn FnMut(String, Result<Clip, ClipError>) + 'a;

/// Where clips come from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// The built-in clips of coloured shapes in motion.
    Rendered,
    /// A WebVid manifest.
    #[non_exhaustive]
    WebVid {
        /// The CSV file.
        manifest: PathBuf,
        /// The folder that holds the videos, nested or flat.
        videos: PathBuf,
    },
    /// Videos or frame folders, each beside a `.txt` of the same name.
    Folder(PathBuf),
}

/// News from a pass over a data set.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A clip is left out.
    Skipped {
        /// The clip's id.
        id: String,
        /// Why.
        reason: ClipError,
    },
    /// More clips have been read.
    Progress {
        /// Clips read so far.
        done: usize,
        /// Clips to read.
        total: usize,
    },
}

impl Source {
    /// Recognises a manifest, a folder with one manifest in it, or a folder of clips. A manifest's
    /// videos are in `videos`, else in `videos/` beside it, else in its own folder.
    pub fn open(path: &Path, videos: Option<&Path>) -> Result<Self, Error> {
        let manifest = if path.metadata().map_err(Error::io(path))?.is_dir() {
            let mut manifests = folder::entries(path)?;
            manifests.retain(|entry| has_extension(entry, &["csv", "tsv"]));
            match &manifests[..] {
                [] if videos.is_none() => return Ok(Self::Folder(path.to_owned())),
                [] => {
                    return Err(Error::file(
                        path,
                        "no .csv here, and only a manifest takes a videos folder",
                    ));
                }
                [only] => only.clone(),
                [first, ..] => {
                    let (count, first) = (manifests.len(), first.display());
                    return Err(Error::file(
                        path,
                        format!("holds {count} manifests; name one, such as {first}"),
                    ));
                }
            }
        } else {
            path.to_owned()
        };
        let videos = match videos {
            Some(videos) => videos
                .read_dir()
                .map(|_| videos.to_owned())
                .map_err(Error::io(videos))?,
            None if manifest.with_file_name("videos").is_dir() => manifest.with_file_name("videos"),
            None => manifest.with_file_name(""),
        };
        Ok(Self::WebVid { manifest, videos })
    }

    fn scan(&self, found: &mut Found) -> Result<(), Error> {
        match self {
            Self::Rendered => {
                rendered::clips().for_each(|clip| found(clip.id.clone(), Ok(clip)));
                Ok(())
            }
            Self::WebVid { manifest, videos } => webvid::scan(manifest, videos, found),
            Self::Folder(root) => folder::scan(root, found),
        }
    }

    /// Applies `work` to every clip, in the source's order. At least one must survive it.
    pub(crate) fn process<T: Send>(
        &self,
        work: impl Fn(&Clip) -> Result<T, ClipError> + Sync,
        report: &mut dyn FnMut(Event),
    ) -> Result<Vec<(Clip, T)>, Error> {
        let (mut skipped, mut example) = (0_u64, None);
        let mut report = |event: Event| {
            if let Event::Skipped { id, reason } = &event {
                skipped += 1;
                // A missing file is the everyday case, so any other reason says more.
                if example.is_none() || !matches!(reason, ClipError::NoFile(_)) {
                    example = Some(format!("{id}: {reason}"));
                }
            }
            report(event);
        };

        let (mut clips, mut ids) = (Vec::new(), HashSet::new());
        self.scan(&mut |id, clip| match clip {
            Ok(clip) if ids.insert(id.clone()) => clips.push(clip),
            Ok(_) => report(Event::Skipped {
                id,
                reason: ClipError::Duplicate,
            }),
            Err(reason) => report(Event::Skipped { id, reason }),
        })?;

        let (mut kept, mut done) = (Vec::new(), 0);
        for chunk in clips.chunks(4 * rayon::current_num_threads()) {
            for (clip, result) in chunk
                .iter()
                .zip(chunk.par_iter().map(&work).collect::<Vec<_>>())
            {
                match result {
                    Ok(value) => kept.push((clip.clone(), value)),
                    Err(ClipError::Fatal(error)) => return Err(error),
                    Err(reason) => report(Event::Skipped {
                        id: clip.id.clone(),
                        reason,
                    }),
                }
            }
            done += chunk.len();
            report(Event::Progress {
                done,
                total: clips.len(),
            });
        }
        if !kept.is_empty() {
            return Ok(kept);
        }
        Err(Error::NoClips(match example {
            Some(example) => format!("all {skipped} were skipped, such as {example}"),
            None => "expected a WebVid CSV with rows, or a folder of videos or frame folders, \
                     each beside a .txt of the same name"
                .to_owned(),
        }))
    }
}

/// Decodes every clip and returns those that training would use. Nothing is written.
pub fn check(
    source: &Source,
    format: Format,
    report: &mut dyn FnMut(Event),
) -> Result<Vec<Clip>, Error> {
    let clips = source.process(|clip| clip.decode(format).map(drop), report)?;
    Ok(clips.into_iter().map(|(clip, ())| clip).collect())
}
