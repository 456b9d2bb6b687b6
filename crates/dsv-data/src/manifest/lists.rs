//! finetrainers' pair of files: `videos.txt` with a path on each line, and `prompt.txt` with its caption.

use std::borrow::Cow;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use super::table::read_line;
use super::{Role, Row, Visit};
use crate::files::{entries, lower};
use crate::{Error, Rules, text};

pub(super) const NAMES: [&str; 2] = ["videos.txt", "images.txt"];
const CAPTIONS: [&str; 2] = ["prompt.txt", "prompts.txt"];

struct Pair<'a>([&'a [u8]; 2], [Rules; 2]);

impl Row for Pair<'_> {
    fn is_doubtful(&self) -> bool {
        (0..2).any(|at| self.1[at].doubts(self.0[at]))
    }

    fn get(&self, role: Role) -> Cow<'_, str> {
        match role {
            Role::Video => self.1[0].decode(self.0[0]),
            Role::Caption => self.1[1].decode(self.0[1].trim_ascii()),
            _ => "".into(),
        }
    }
}

fn lines(path: &Path) -> Result<impl Iterator<Item = Result<Vec<u8>, Error>>, Error> {
    let mut input = BufReader::new(text::open(path)?);
    let mut previous = 0;
    Ok(std::iter::from_fn(move || {
        let has_ended = input.fill_buf().is_ok_and(<[u8]>::is_empty);
        (!has_ended).then(|| read_line(&mut input, &mut previous).map_err(Error::io(path)))
    }))
}

/// The file of captions beside the list of `names`, if there is one. Both must end at the same line.
pub(super) fn captions_of(names: &Path) -> Result<Option<PathBuf>, Error> {
    let is_captions =
        |file: &PathBuf| CAPTIONS.contains(&&*lower(file.file_name().unwrap_or_default()));
    let Some(captions) = entries(&Path::new(".").join(names.with_file_name("")))?
        .into_iter()
        .find(is_captions)
    else {
        return Ok(None);
    };
    let last = |path: &Path| -> Result<u64, Error> {
        let later = |last, (line, number): (Result<Vec<u8>, Error>, u64)| {
            Ok(if line?.trim_ascii().is_empty() {
                last
            } else {
                number
            })
        };
        lines(path)?.zip(1..).try_fold(0, later)
    };
    match (last(names)?, last(&captions)?) {
        (ours, theirs) if ours == theirs => Ok(Some(captions)),
        (ours, theirs) => Err(Error::file(
            names,
            format!(
                "it has {ours} lines and {} has {theirs}; each video needs one line in both",
                captions.display()
            ),
        )),
    }
}

pub(super) fn for_each_row(
    [names, captions]: [&Path; 2],
    rules: Rules,
    visit: &mut Visit,
) -> Result<(), Error> {
    let rules = [rules.for_file(names)?, rules.for_file(captions)?];
    for ((name, caption), line) in lines(names)?.zip(lines(captions)?).zip(1..) {
        let (name, caption) = (name?, caption?);
        if !(name.trim_ascii().is_empty() && caption.trim_ascii().is_empty()) {
            visit(line, Ok(&Pair([&name, &caption], rules)))?;
        }
    }
    Ok(())
}
