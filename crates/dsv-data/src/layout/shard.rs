//! A tar of `<key>.mp4`, `<key>.txt` and `<key>.json`. Members are read where they lie, so a
//! member's name never becomes a path.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;

use super::sidecar;
use crate::clip::{Part, Span};
use crate::files::Media;
use crate::subset::Chooser;
use crate::{ClipError, Error, Rules, text};

/// Where the members of one key lie in the archive.
#[derive(Default)]
struct Members {
    /// With their kinds and names.
    media: Vec<(Media, String, Range<u64>)>,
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
    if let Err(error) = list(archive, chooser.rules, &mut keys) {
        // The cause may quote the bytes of a broken header.
        let cause: String = error.to_string().escape_debug().take(80).collect();
        let problem = format!(
            "the tar is cut short or damaged after {} clips ({cause})",
            keys.len()
        );
        chooser.skip(&format!("{shard}.tar"), ClipError::Undecodable(problem))?;
    }
    if !chooser.rules.version_1 {
        join_cases(&mut keys);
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
    let rules = chooser.rules;
    for (key, mut members) in keys {
        let id = format!(
            "{shard}/{}",
            key.strip_prefix(&format!("{stem}/")).unwrap_or(&key)
        );
        let describe = || {
            let text = read(members.text)
                .map_err(|error| ClipError::NoCaption(format!("{id}.txt: {error}")))?;
            sidecar::describe(&id, [text, read(members.json).unwrap_or_default()], rules)
        };
        // A video comes before its thumbnail, and a later member replaces an earlier one.
        members
            .media
            .sort_by_key(|(kind, ..)| std::cmp::Reverse(*kind));
        let used = members
            .media
            .pop_if(|(kind, ..)| *kind != Media::Unreadable);
        for (kind, name, _) in &members.media {
            let reason = match kind {
                Media::Unreadable => rules.unreadable(Path::new(name)),
                _ => ClipError::Unused("another member has its key".into()),
            };
            chooser.skip(&format!("{shard}/{name}"), reason)?;
        }
        if used.is_none() && !members.media.is_empty() {
            continue;
        }
        let locate = || match used {
            Some((_, name, range)) => Ok(rules.origin(Path::new(&name), span(range))),
            None => Err(ClipError::NoFile(
                format!("{}/{key}.mp4", archive.display()).into(),
            )),
        };
        chooser.consider(&id, Part::default(), describe, locate)?;
    }
    Ok(())
}

/// Gives a caption that has no clip to the clip with none whose key differs only in case.
fn join_cases(keys: &mut BTreeMap<String, Members>) {
    let bare = keys
        .iter()
        .filter(|(_, it)| !it.media.is_empty() && it.text.is_none() && it.json.is_none());
    let bare: BTreeMap<_, _> = bare
        .map(|(key, _)| (key.to_lowercase(), key.clone()))
        .collect();
    let is_orphan = |key: &String, it: &mut Members| {
        it.media.is_empty() && bare.contains_key(&key.to_lowercase())
    };
    for (key, orphan) in Vec::from_iter(keys.extract_if(.., is_orphan)) {
        let clip = keys.entry(bare[&key.to_lowercase()].clone()).or_default();
        (clip.text, clip.json) = (orphan.text, orphan.json);
    }
}

/// What was listed before a failure stays in `keys`.
fn list(archive: &Path, rules: Rules, keys: &mut BTreeMap<String, Members>) -> io::Result<()> {
    let file = File::open(archive)?;
    let length = file.metadata()?.len();
    for entry in tar::Archive::new(file).entries_with_seek()? {
        let entry = entry?;
        let start = entry.raw_file_position();
        let range = start..start.saturating_add(entry.size());
        if range.end > length {
            return Err(io::Error::other("it ends inside a member"));
        }
        let name = rules.decode(&entry.path_bytes()).into_owned();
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
        if let Some(kind) = rules.media(Path::new(name)) {
            keys.entry(key.to_owned())
                .or_default()
                .media
                .push((kind, name.to_owned(), range));
        } else if extension.eq_ignore_ascii_case("txt") {
            keys.entry(key.to_owned()).or_default().text = Some(range);
        } else if extension.eq_ignore_ascii_case("json") {
            keys.entry(key.to_owned()).or_default().json = Some(range);
        }
    }
    Ok(())
}
