//! Captions that travel beside a clip: in a `.txt`, in a `.json`, or in UCF-101's file name.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::ClipError;
use crate::files::VIDEO_EXTENSIONS;
use crate::subset::Description;

/// Whether a `.json` describes one clip. `siblings` is sorted.
pub(super) fn is_one(file: &Path, siblings: &[PathBuf]) -> bool {
    let mut extensions = VIDEO_EXTENSIONS.iter().chain(&["txt"]);
    super::shard::is_numbered(file, ".json")
        || extensions.any(|other| siblings.binary_search(&file.with_extension(other)).is_ok())
}

/// Describes the clip `id` from the contents of its `.txt` and `.json`.
pub(super) fn describe(
    id: &str,
    text: Option<&str>,
    json: Option<&str>,
) -> Result<Description, ClipError> {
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
        (Some(caption), _) => Ok((caption, None)),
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
