//! A table or a JSON list with a row for each clip. It is streamed, never held whole.

mod columns;
mod duration;
mod json;
mod lists;
mod parquet;
mod table;
mod unlisted;
mod videos;

use std::borrow::Cow;
use std::path::{Path, PathBuf};

pub use columns::Columns;
use columns::{Role, Roles};
use unlisted::Named;
use videos::VideoIndex;

use crate::clip::{Part, Segment};
use crate::files::{MAX_DEPTH, Media, has_extension, lower};
use crate::subset::{Chooser, Description};
use crate::{ClipError, Error, Rules, Warning};

/// How far down the header, or the first complete record, is looked for.
const HEADER_LINES: u64 = 20;

/// One row, whatever the file's format.
trait Row {
    /// Whether its text may be garbled by its encoding.
    fn is_doubtful(&self) -> bool;
    /// The cell as it stands in the file; empty when the column or the cell is absent.
    fn get(&self, role: Role) -> Cow<'_, str>;
}

/// Takes a row's line number, and the row or what is wrong with it.
type Visit<'a> = dyn FnMut(u64, Result<&dyn Row, String>) -> Result<(), Error> + 'a;

#[derive(Clone, Debug)]
enum Syntax {
    Table(table::Header),
    Json(json::Keys),
    Parquet(parquet::Names),
    /// With the file of captions.
    Lists(PathBuf),
}

#[derive(Clone, Debug)]
pub(crate) struct Manifest {
    path: PathBuf,
    videos: Option<PathBuf>,
    syntax: Syntax,
    /// The levels of its own folder in which every video should be listed.
    levels: usize,
}

impl Manifest {
    /// Reads only as far as the names of the columns.
    pub fn open(
        path: &Path,
        videos: Option<&Path>,
        columns: &Columns,
        rules: Rules,
    ) -> Result<Self, Error> {
        let captions = Self::is_name_list(path)
            .then(|| lists::captions_of(path))
            .transpose()?;
        let syntax = if let Some(captions) = captions.flatten() {
            Syntax::Lists(captions)
        } else if has_extension(path, &["parquet"]) {
            Syntax::Parquet(parquet::Names::find(path, columns)?)
        } else if let Some(keys) = json::Keys::find(path, columns, rules)? {
            Syntax::Json(keys)
        } else {
            Syntax::Table(table::Header::find(path, columns, rules)?)
        };
        Ok(Self {
            path: path.to_owned(),
            videos: videos.map(Path::to_owned),
            syntax,
            levels: 1,
        })
    }

    pub fn is_name_list(path: &Path) -> bool {
        lists::NAMES.contains(&&*lower(path.file_name().unwrap_or_default()))
    }

    /// The user has named its folder, so all that lies below is meant.
    pub fn for_whole_folder(self) -> Self {
        Self {
            levels: MAX_DEPTH,
            ..self
        }
    }

    pub fn scan(&self, chooser: &mut Chooser) -> Result<(), Error> {
        let rules = chooser.rules;
        let videos = VideoIndex::new(&self.path, self.videos.as_deref(), rules);
        let mut named = chooser.wants_all().then(Named::default);
        let mut doubtful = false;
        let visit: &mut Visit = &mut |line, row| match row {
            Ok(row) => {
                doubtful |= row.is_doubtful();
                consider(line, row, &videos, named.as_mut(), chooser)
            }
            Err(problem) => chooser.skip(&format!("line {line}"), bad_row(line, &problem)),
        };
        let mut text = &self.path;
        match &self.syntax {
            Syntax::Table(header) => header.for_each_row(&self.path, visit),
            Syntax::Json(keys) => keys.for_each_row(&self.path, rules, visit),
            Syntax::Parquet(names) => names.for_each_row(&self.path, visit),
            Syntax::Lists(captions) => {
                text = captions;
                lists::for_each_row([&self.path, captions], rules, visit)
            }
        }?;
        if doubtful {
            chooser.warn(&text.to_string_lossy(), Warning::Encoding);
        }
        if let Some(named) = &mut named {
            let beside = self.path.with_file_name("");
            if videos.folder() != beside {
                named.skip_others(videos.folder(), MAX_DEPTH, chooser)?;
            }
            named.skip_others(&beside, self.levels, chooser)?;
        }
        Ok(())
    }
}

/// The stretch of its video that a row means. Times in seconds count before those in frames.
fn segment(row: &dyn Row) -> Result<Segment, String> {
    for (roles, in_frames) in [
        ([Role::Start, Role::End], false),
        ([Role::StartFrame, Role::EndFrame], true),
    ] {
        let [start, end] = roles.map(|role| {
            let cell = row.get(role);
            let is_blank = cell.trim().is_empty() || cell.trim().eq_ignore_ascii_case("nan");
            let time = || {
                duration::seconds(&cell).ok_or(format!(
                    "has {cell:?} for a start or an end; write a time such as 77.5 or 01:17.5"
                ))
            };
            (!is_blank).then(time).transpose()
        });
        match (start?, end?) {
            (None, None) => {}
            (start, Some(end)) if end <= start.unwrap_or(0.0) => {
                return Err("ends before it starts".into());
            }
            (start, end) => {
                return Ok(Segment {
                    start: start.unwrap_or(0.0),
                    end,
                    in_frames,
                });
            }
        }
    }
    Ok(Segment::default())
}

fn bad_row(line: u64, problem: &str) -> ClipError {
    ClipError::BadRow(format!("line {line} {problem}"))
}

fn consider(
    line: u64,
    row: &dyn Row,
    videos: &VideoIndex,
    named: Option<&mut Named>,
    chooser: &mut Chooser,
) -> Result<(), Error> {
    let name = row.get(Role::Video);
    let name = plain_number(name.trim()).replace('\\', "/");
    let name = name.trim_start_matches("./");
    if name.is_empty() {
        return chooser.skip(&format!("line {line}"), bad_row(line, "names no video"));
    }
    let rules = chooser.rules;
    let id = rules.split_name(name).0;
    let is_still = rules.media(Path::new(name)) == Some(Media::Still);
    let segment = match rules.version_1 || is_still {
        true => Ok(Segment::default()),
        false => segment(row),
    };
    let part = Part {
        segment: segment.clone().unwrap_or_default(),
        offset: 0,
    };
    let describe = || {
        let Segment {
            start,
            end,
            in_frames,
        } = segment.map_err(|problem| bad_row(line, &problem))?;
        let caption = row.get(Role::Caption);
        if caption.trim().is_empty() {
            return Err(ClipError::NoCaption(format!("it is blank at line {line}")));
        }
        let stretch = end.filter(|_| !in_frames).map(|end| end - start);
        Ok(Description {
            caption: caption.into_owned(),
            seconds: stretch.or_else(|| duration::seconds(&row.get(Role::Duration))),
            doubtful: false,
        })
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
            found => found.inspect(|origin| named.into_iter().for_each(|named| named.add(origin))),
        }
    };
    chooser.consider(id, part, describe, locate)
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
