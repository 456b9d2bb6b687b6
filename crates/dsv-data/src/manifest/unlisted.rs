//! Counts the videos and pictures beside a manifest that none of its rows names.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use crate::clip::Origin;
use crate::files::entries;
use crate::subset::Chooser;
use crate::{ClipError, Error};

/// The files and folders that rows have named.
#[derive(Default)]
pub(super) struct Named(HashSet<PathBuf>);

impl Named {
    pub fn add(&mut self, origin: &Origin) {
        self.0
            .extend(origin.path().and_then(|path| path.canonicalize().ok()));
    }

    /// Skips every other media file in `folder`, down to so many `levels`.
    pub fn skip_others(
        &mut self,
        folder: &Path,
        levels: usize,
        chooser: &mut Chooser,
    ) -> Result<(), Error> {
        for path in entries(&Path::new(".").join(folder)).unwrap_or_default() {
            let is_folder = path.is_dir();
            let counts = if is_folder {
                levels > 1
            } else {
                chooser.rules.media(&path).is_some()
            };
            if !(counts && path.canonicalize().is_ok_and(|real| self.0.insert(real))) {
                continue;
            }
            let path = PathBuf::from_iter(path.components().skip_while(|it| it.as_os_str() == "."));
            if is_folder {
                self.skip_others(&path, levels - 1, chooser)?;
            } else {
                let reason = ClipError::Unused("no row of the manifest names it".into());
                chooser.skip(&path.to_string_lossy(), reason)?;
            }
        }
        Ok(())
    }
}
