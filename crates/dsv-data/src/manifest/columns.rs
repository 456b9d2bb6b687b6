//! Works out from their names which of a manifest's columns holds what.

use serde::{Deserialize, Serialize};

/// Names a manifest's columns, where the usual names are absent or ambiguous.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Columns {
    /// The column of each video's path, file name or id.
    pub video: Option<String>,
    /// The column of captions.
    pub caption: Option<String>,
}

#[derive(Clone, Copy)]
pub(super) enum Role {
    Video,
    Caption,
    Folder,
    Duration,
    Start,
    End,
    StartFrame,
    EndFrame,
}

/// The position of the column in each [`Role`].
pub(super) type Roles = [Option<usize>; 8];

/// Folded names in order of preference. Two of one rank in a header are ambiguous.
type Ranks = &'static [&'static [&'static str]];
const VIDEO: Ranks = &[
    &["path", "videopath", "filepath", "clippath"],
    &["file", "filename", "videofile", "videofilename"],
    &["video", "videoname", "clip", "clipname"],
    &["clipid"],
    &["videoid", "vid"],
    &["id"],
    &["imagepath", "imagefile", "image"],
];
const CAPTION: Ranks = &[
    &["caption"],
    &["text", "prompt", "description", "captions", "cap"],
    &["name"],
];
const FOLDER: &str = "pagedir";
const DURATION: [&str; 2] = ["seconds", "duration"];
/// What follows `start` and `end` in the names of times in seconds, and in frames.
const SECONDS: [&str; 8] = [
    "time",
    "seconds",
    "second",
    "sec",
    "secs",
    "s",
    "timestamp",
    "",
];
const FRAMES: [&str; 3] = ["frame", "frameindex", "frameidx"];

/// `Video ID`, `video_id` and `videoid` name the same column.
pub(super) fn fold(name: &str) -> String {
    name.chars()
        .filter(|c| c.is_alphanumeric())
        .flat_map(char::to_lowercase)
        .collect()
}

impl Columns {
    /// `None` when `names` lack a video or a caption column; an error when either is ambiguous.
    pub(super) fn assign(&self, names: &[String]) -> Result<Option<Roles>, String> {
        let folded: Vec<_> = names.iter().map(|name| fold(name)).collect();
        let among = |rank: &[&str]| -> Vec<usize> {
            (0..names.len())
                .filter(|&at| rank.contains(&&*folded[at]))
                .collect()
        };
        let best = |given: &Option<String>, ranks: Ranks| match given {
            Some(name) => among(&[&fold(name)]),
            None => ranks
                .iter()
                .map(|rank| among(rank))
                .find(|found| !found.is_empty())
                .unwrap_or_default(),
        };
        let (video, caption) = (best(&self.video, VIDEO), best(&self.caption, CAPTION));
        if video.is_empty() || caption.is_empty() {
            return Ok(None);
        }
        for (key, found) in [("video", &video), ("caption", &caption)] {
            if let [a, b, ..] = found[..] {
                let fix = if folded[a] == folded[b] {
                    "rename one".to_owned()
                } else {
                    format!("choose with --set data.columns.{key}=NAME")
                };
                let (a, b) = (&names[a], &names[b]);
                return Err(format!(
                    "both `{a}` and `{b}` could be the {key} column; {fix}"
                ));
            }
        }
        let named = |name: &&str| folded.iter().position(|other| other == name);
        let time = |side: &str, units: &[&str]| {
            let mut names = units
                .iter()
                .flat_map(|unit| [format!("{side}{unit}"), format!("{unit}{side}")]);
            names.find_map(|name| named(&name.as_str()))
        };
        Ok(Some([
            Some(video[0]),
            Some(caption[0]),
            named(&FOLDER),
            DURATION.iter().find_map(named),
            time("start", &SECONDS),
            time("end", &SECONDS),
            time("start", &FRAMES),
            time("end", &FRAMES),
        ]))
    }

    /// The problem with a file in which nothing could be assigned. `seen` is its likeliest header.
    pub(super) fn not_found(&self, seen: &[String]) -> String {
        let wanted = |given: &Option<String>, usual: &str| {
            given
                .as_ref()
                .map_or(usual.to_owned(), |name| format!("`{name}`"))
        };
        let seen: String = seen.join(", ").escape_debug().take(200).collect();
        format!(
            "expected a video column ({}) and a caption column ({}), and found [{seen}]; \
             name them with --set data.columns.video=NAME and --set data.columns.caption=NAME",
            wanted(&self.video, "such as `path`, `video` or `videoid`"),
            wanted(&self.caption, "such as `caption`, `text` or `name`"),
        )
    }
}
