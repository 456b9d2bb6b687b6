//! WebVid's layout: a CSV, with videos at `<page_dir>/<videoid>.mp4` or `<videoid>.mp4`.

use std::path::Path;

use crate::clip::Origin;
use crate::manifest::{Row, for_each_row};
use crate::source::Found;
use crate::{Clip, ClipError, Error};

pub(crate) fn scan(manifest: &Path, videos: &Path, found: &mut Found) -> Result<(), Error> {
    for_each_row(
        manifest,
        ["videoid", "name", "page_dir"],
        2,
        |row, [id, caption, page]| {
            let id = plain_id(row.get(id).trim()).to_owned();
            let clip = clip(&row, &id, row.get(caption), row.get(page).trim(), videos);
            found(
                if id.is_empty() {
                    format!("line {}", row.line)
                } else {
                    id
                },
                clip,
            );
        },
    )
}

/// pandas writes whole numbers as `1053841541.0` in a column that has gaps.
fn plain_id(id: &str) -> &str {
    match id.strip_suffix(".0") {
        Some(whole) if whole.bytes().all(|byte| byte.is_ascii_digit()) => whole,
        _ => id,
    }
}

fn clip(
    row: &Row,
    id: &str,
    caption: String,
    page: &str,
    videos: &Path,
) -> Result<Clip, ClipError> {
    row.check_quoting()?;
    let leaves_folder = |name: &str| name == ".." || name.contains(['/', '\\']);
    if id.is_empty() || leaves_folder(id) || leaves_folder(page) {
        let line = row.line;
        return Err(ClipError::BadRow(format!(
            "line {line} needs a videoid, and neither it nor page_dir may be a path"
        )));
    }
    let name = format!("{id}.mp4");
    let nested = videos.join(page).join(&name);
    let Some(path) = [nested.clone(), videos.join(name)]
        .into_iter()
        .find(|path| path.is_file())
    else {
        return Err(ClipError::NoFile(nested));
    };
    if caption.trim().is_empty() {
        return Err(ClipError::NoCaption(format!(
            "`name` is blank at line {}",
            row.line
        )));
    }
    Ok(Clip {
        id: id.to_owned(),
        caption,
        origin: Origin::File(path),
    })
}
