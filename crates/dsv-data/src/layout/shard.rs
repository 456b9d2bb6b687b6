//! A tar of `<key>.mp4`, `<key>.txt` and `<key>.json`. Members are read where they lie, so a
//! member's name never becomes a path.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;

use super::sidecar;
use crate::clip::{Origin, Span};
use crate::files::split_video_name;
use crate::subset::Chooser;
use crate::{ClipError, Error, text};

/// Where the members of one key lie in the archive.
#[derive(Default)]
struct Members {
    video: Option<Range<u64>>,
    text: Option<Range<u64>>,
    json: Option<Range<u64>>,
}

/// Whether the name is a number and then `ending`, as video2dataset's names are.
pub(super) fn is_numbered(file: &Path, ending: &str) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    name.strip_suffix(ending)
        .is_some_and(|stem| stem.len() >= 5 && stem.bytes().all(|byte| byte.is_ascii_digit()))
}

/// Ids are those that the shard would give if it were unpacked into a folder of its own name.
pub(super) fn scan(archive: &Path, parents: &[&str], chooser: &mut Chooser) -> Result<(), Error> {
    let stem = archive.file_stem().unwrap_or_default().to_string_lossy();
    let shard = [parents, &[&stem]].concat().join("/");
    let mut keys = BTreeMap::new();
    if let Err(error) = list(archive, &mut keys) {
        // The cause may quote the bytes of a broken header.
        let cause: String = error.to_string().escape_debug().take(80).collect();
        let problem = format!(
            "the tar is cut short or damaged after {} clips ({cause})",
            keys.len()
        );
        chooser.skip(&format!("{shard}.tar"), ClipError::Undecodable(problem))?;
    }
    let span = |range| Span {
        path: archive.to_owned(),
        range: Some(range),
    };
    let read = |range: Option<Range<u64>>| {
        range
            .map(|range| text::read(span(range).open()?))
            .transpose()
    };
    for (key, members) in keys {
        let id = format!(
            "{shard}/{}",
            key.strip_prefix(&format!("{stem}/")).unwrap_or(&key)
        );
        let describe = || {
            let text = read(members.text)
                .map_err(|error| ClipError::NoCaption(format!("{id}.txt: {error}")))?;
            let json = read(members.json).unwrap_or_default();
            sidecar::describe(&id, text.as_deref(), json.as_deref())
        };
        let locate = || match members.video {
            Some(range) => Ok(Origin::Video(span(range))),
            None => Err(ClipError::NoFile(
                format!("{}/{key}.mp4", archive.display()).into(),
            )),
        };
        chooser.consider(&id, describe, locate)?;
    }
    Ok(())
}

/// What was listed before a failure stays in `keys`.
fn list(archive: &Path, keys: &mut BTreeMap<String, Members>) -> io::Result<()> {
    let file = File::open(archive)?;
    let length = file.metadata()?.len();
    for entry in tar::Archive::new(file).entries_with_seek()? {
        let entry = entry?;
        let start = entry.raw_file_position();
        let range = start..start.saturating_add(entry.size());
        if range.end > length {
            return Err(io::Error::other("it ends inside a member"));
        }
        let name = text::decode(&entry.path_bytes()).into_owned();
        let name = name.trim_start_matches("./");
        let hidden = name
            .rsplit('/')
            .next()
            .is_some_and(|leaf| leaf.starts_with('.'));
        let Some((key, extension)) = name.rsplit_once('.') else {
            continue;
        };
        if hidden || !entry.header().entry_type().is_file() {
            continue;
        }
        if split_video_name(name).1.is_some() {
            keys.entry(key.to_owned()).or_default().video = Some(range);
        } else if extension.eq_ignore_ascii_case("txt") {
            keys.entry(key.to_owned()).or_default().text = Some(range);
        } else if extension.eq_ignore_ascii_case("json") {
            keys.entry(key.to_owned()).or_default().json = Some(range);
        }
    }
    Ok(())
}
