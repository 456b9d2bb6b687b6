//! A table or a JSON list with a row for each clip. It is streamed, never held whole.

mod columns;
mod duration;
mod json;
mod table;
mod videos;

use std::borrow::Cow;
use std::path::{Path, PathBuf};

pub use columns::Columns;
use columns::{Role, Roles};
use videos::VideoIndex;

use crate::files::split_video_name;
use crate::subset::Chooser;
use crate::{ClipError, Error};

/// How far down the header, or the first complete record, is looked for.
const HEADER_LINES: u64 = 20;

/// One row, whatever the file's format.
trait Row {
    /// The cell as it stands in the file; empty when the column or the cell is absent.
    fn get(&self, role: Role) -> Cow<'_, str>;
}

/// Takes a row's line number, and the row or what is wrong with it.
type Visit<'a> = dyn FnMut(u64, Result<&dyn Row, String>) -> Result<(), Error> + 'a;

#[derive(Clone, Debug)]
enum Syntax {
    Table(table::Header),
    Json(json::Keys),
}

#[derive(Clone, Debug)]
pub(crate) struct Manifest {
    path: PathBuf,
    videos: Option<PathBuf>,
    syntax: Syntax,
}

impl Manifest {
    /// Reads only as far as the names of the columns.
    pub fn open(path: &Path, videos: Option<&Path>, columns: &Columns) -> Result<Self, Error> {
        let syntax = match json::Keys::find(path, columns)? {
            Some(keys) => Syntax::Json(keys),
            None => Syntax::Table(table::Header::find(path, columns)?),
        };
        Ok(Self {
            path: path.to_owned(),
            videos: videos.map(Path::to_owned),
            syntax,
        })
    }

    pub fn scan(&self, chooser: &mut Chooser) -> Result<(), Error> {
        let videos = VideoIndex::new(&self.path, self.videos.as_deref());
        let visit: &mut Visit = &mut |line, row| match row {
            Ok(row) => consider(line, row, &videos, chooser),
            Err(problem) => chooser.skip(&format!("line {line}"), bad_row(line, &problem)),
        };
        match &self.syntax {
            Syntax::Table(header) => header.for_each_row(&self.path, visit),
            Syntax::Json(keys) => keys.for_each_row(&self.path, visit),
        }
    }
}

fn bad_row(line: u64, problem: &str) -> ClipError {
    ClipError::BadRow(format!("line {line} {problem}"))
}

fn consider(
    line: u64,
    row: &dyn Row,
    videos: &VideoIndex,
    chooser: &mut Chooser,
) -> Result<(), Error> {
    let name = row.get(Role::Video);
    let name = plain_number(name.trim()).replace('\\', "/");
    let name = name.trim_start_matches("./");
    if name.is_empty() {
        return chooser.skip(&format!("line {line}"), bad_row(line, "names no video"));
    }
    let describe = || {
        let caption = row.get(Role::Caption);
        if caption.trim().is_empty() {
            return Err(ClipError::NoCaption(format!("it is blank at line {line}")));
        }
        Ok((
            caption.into_owned(),
            duration::seconds(&row.get(Role::Duration)),
        ))
    };
    let locate = || {
        if name.contains("://") {
            return Err(bad_row(
                line,
                "holds a URL; download the video and give its path",
            ));
        }
        match videos.find(name, plain_number(row.get(Role::Folder).trim())) {
            Err(ClipError::NoFile(_)) if is_reformatted(name) => Err(bad_row(
                line,
                "has an id that a spreadsheet reformatted; save that column as text",
            )),
            found => found,
        }
    };
    chooser.consider(split_video_name(name).0, describe, locate)
}

/// pandas writes whole numbers as `1053841541.0` in a column that has gaps.
fn plain_number(id: &str) -> &str {
    let all = |text: &str, test: fn(u8) -> bool| !text.is_empty() && text.bytes().all(test);
    match id.split_once(['.', ',']) {
        Some((whole, rest))
            if all(whole, |b| b.is_ascii_digit()) && all(rest, |b| b == b'0') && rest.len() < 3 =>
        {
            whole
        }
        _ => id,
    }
}

/// Such as `1.05E+09` or `1,053,841,541`.
fn is_reformatted(id: &str) -> bool {
    let groups = || id.split([',', '.', ' ', '\u{a0}']);
    let grouped = groups().count() > 1
        && groups().all(|group| group.len() <= 3 && group.parse::<u16>().is_ok())
        && groups().skip(1).all(|group| group.len() == 3);
    grouped || (id.contains('+') && id.replace(',', ".").parse::<f64>().is_ok())
}
