//! Captions that travel beside a clip: in a `.txt`, in a `.json`, or in UCF-101's file name.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::files::{Media, has_extension};
use crate::subset::Description;
use crate::{ClipError, Rules};

/// Whether a `.json` describes one clip. `siblings` is sorted.
pub(super) fn is_one(file: &Path, siblings: &[PathBuf], rules: Rules) -> bool {
    let stem = file.with_extension("");
    let start = format!("{}.", stem.display());
    let from = siblings.partition_point(|other| other.as_path() < Path::new(&start));
    let mut alike = siblings[from..]
        .iter()
        .take_while(|it| it.to_string_lossy().starts_with(&start));
    let is_its_clip = |other: &PathBuf| {
        let is_media = matches!(rules.media(other), Some(Media::Video | Media::Still));
        other.with_extension("") == stem && (is_media || has_extension(other, &["txt"]))
    };
    super::shard::is_numbered(file, ".json") || alike.any(is_its_clip)
}

/// Describes the clip `id` from the contents of its `.txt` and `.json`.
pub(super) fn describe(
    id: &str,
    files: [Option<Vec<u8>>; 2],
    rules: Rules,
) -> Result<Description, ClipError> {
    let [text, json] = files
        .each_ref()
        .map(|file| file.as_ref().map(|it| rules.decode(it)));
    let [text, json] = [&text, &json].map(Option::as_deref);
    let json: Value = json
        .and_then(|json| serde_json::from_str(json).ok())
        .unwrap_or_default();
    let written = [text, json["caption"].as_str()].into_iter().flatten();
    let caption = written.map(str::trim).find(|caption| !caption.is_empty());
    // A `duration` in the .json is that of the video before it was cut, so it is left unread.
    match (
        caption.map(str::to_owned).or_else(|| action_class(id)),
        text,
    ) {
        (Some(caption), _) => {
            let source = &files[usize::from(text.is_none_or(|it| it.trim().is_empty()))];
            let doubtful = source.as_ref().is_some_and(|bytes| rules.doubts(bytes));
            Ok(Description {
                caption,
                seconds: None,
                doubtful,
            })
        }
        (None, Some(_)) => Err(ClipError::NoCaption(format!("{id}.txt is blank"))),
        (None, None) => Err(ClipError::NoCaption(format!("write one in {id}.txt"))),
    }
}

/// `ApplyEyeMakeup/v_ApplyEyeMakeup_g08_c01` gives "Apply Eye Makeup".
fn action_class(id: &str) -> Option<String> {
    let mut path = id.rsplit('/');
    let ["v", class, group, clip] = path.next()?.split('_').collect::<Vec<_>>()[..] else {
        return None;
    };
    let numbered = |part: &str, letter| {
        part.strip_prefix(letter)
            .is_some_and(|n: &str| n.parse::<u32>().is_ok())
    };
    if class.is_empty() || !numbered(group, 'g') || !numbered(clip, 'c') {
        return None;
    }
    // The folder `HandstandPushups` holds files named `HandStandPushups`.
    let class = path
        .next()
        .filter(|folder| folder.eq_ignore_ascii_case(class))
        .unwrap_or(class);
    let mut words = String::new();
    for letter in class.chars() {
        if letter.is_uppercase() && words.ends_with(char::is_lowercase) {
            words.push(' ');
        }
        words.push(letter);
    }
    Some(words)
}
