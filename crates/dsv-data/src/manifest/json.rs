//! Streams the objects of a JSON list or of JSON Lines.

use std::borrow::Cow;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use serde_json::{Map, Value};

use super::columns::fold;
use super::{Columns, HEADER_LINES, Role, Row, Visit};
use crate::files::has_extension;
use crate::text::{self, MAX_TEXT};
use crate::{Error, Rules};

type Object = Map<String, Value>;

/// The key in each [`Role`].
#[derive(Clone, Debug)]
pub(super) struct Keys([Option<String>; 8]);

/// With whether its text may be garbled.
struct Fields<'a>(&'a Keys, &'a Object, bool);

impl Row for Fields<'_> {
    fn is_doubtful(&self) -> bool {
        self.2
    }

    fn get(&self, role: Role) -> Cow<'_, str> {
        let value = self.0.0[role as usize].as_ref().and_then(|key| {
            let alike = || self.1.iter().find(|(other, _)| fold(other) == fold(key));
            self.1.get(key).or_else(|| Some(alike()?.1))
        });
        // Of several captions, the first is taken.
        match value.map(|value| value.get(0).unwrap_or(value)) {
            Some(Value::String(text)) => text.into(),
            Some(Value::Number(number)) => number.to_string().into(),
            _ => "".into(),
        }
    }
}

impl Keys {
    /// `None` when the file is not JSON.
    pub fn find(path: &Path, columns: &Columns, rules: Rules) -> Result<Option<Self>, Error> {
        let mut records = Records::open(path, rules)?;
        if !records.is_json {
            return Ok(None);
        }
        let mut names = Vec::new();
        let mut complaint = None;
        for _ in 0..HEADER_LINES {
            match records.next()? {
                Some((_, Ok(object))) => {
                    for (name, value) in object {
                        if !value.is_object()
                            && !names
                                .iter()
                                .any(|other: &String| fold(other) == fold(&name))
                        {
                            names.push(name);
                        }
                    }
                }
                Some((line, Err(problem))) => {
                    complaint.get_or_insert(format!("line {line} {problem}"));
                }
                None => break,
            }
        }
        let problem = match columns.assign(&names) {
            Ok(Some(roles)) => return Ok(Some(Self(roles.map(|at| Some(names[at?].clone()))))),
            Ok(None) => complaint.filter(|_| names.is_empty()).unwrap_or_else(|| {
                format!(
                    "in a list of objects or in one object a line, {}",
                    columns.not_found(&names)
                )
            }),
            Err(problem) => problem,
        };
        Err(Error::file(path, problem))
    }

    pub fn for_each_row(&self, path: &Path, rules: Rules, visit: &mut Visit) -> Result<(), Error> {
        let mut records = Records::open(path, rules)?;
        while let Some((line, record)) = records.next()? {
            match record {
                Ok(object) => visit(line, Ok(&Fields(self, &object, records.doubtful)))?,
                Err(problem) => visit(line, Err(problem))?,
            }
        }
        Ok(())
    }
}

/// A line number, and the object that starts there or what is wrong with it.
type Record = (u64, Result<Object, String>);

/// Cuts a file into records before any is parsed. That bounds their size, lets each have its own
/// encoding, and keeps a malformed one from hiding the rest.
struct Records<'a> {
    path: &'a Path,
    input: Box<dyn BufRead>,
    is_json: bool,
    /// Whether a line break always ends a record.
    by_line: bool,
    /// Whether a list's `]` is still to come.
    open_list: bool,
    rules: Rules,
    /// Whether the last record may be garbled.
    doubtful: bool,
    line: u64,
}

impl<'a> Records<'a> {
    fn open(path: &'a Path, rules: Rules) -> Result<Self, Error> {
        let mut start = Vec::new();
        text::open(path)?
            .take(MAX_TEXT)
            .read_to_end(&mut start)
            .map_err(Error::io(path))?;
        let start = start.trim_ascii_start();
        let opening = |bytes: &[u8]| bytes.trim_ascii_start().first().copied();
        let named = has_extension(path, &["json", "jsonl", "ndjson"]);
        let first_line = start
            .split(|&byte| byte == b'\n')
            .next()
            .unwrap_or_default();
        Ok(Self {
            path,
            input: Box::new(BufReader::new(text::open(path)?)),
            is_json: named
                || matches!(
                    (opening(start), start.get(1..).and_then(opening)),
                    (Some(b'['), Some(b'{')) | (Some(b'{'), Some(b'"'))
                ),
            by_line: opening(start) != Some(b'[') && first_line.trim_ascii() != b"{",
            open_list: false,
            rules: rules.for_file(path)?,
            doubtful: false,
            line: 1,
        })
    }

    fn next(&mut self) -> Result<Option<Record>, Error> {
        let (line, bytes) = self.cut().map_err(Error::io(self.path))?;
        if bytes.len() as u64 > MAX_TEXT {
            let problem = format!(
                "the record at line {line} is over 1 MiB; expected a list of objects, or one object a line"
            );
            return Err(Error::file(self.path, problem));
        }
        if bytes.is_empty() {
            let unclosed = std::mem::take(&mut self.open_list);
            return Ok(unclosed.then(|| {
                (
                    self.line,
                    Err("ends the file inside its list; it is cut short".into()),
                )
            }));
        }
        self.doubtful = self.rules.doubts(&bytes);
        let object = serde_json::from_str(&self.rules.decode(&bytes)).map_err(|error| {
            let error = error.to_string();
            // The position that follows counts from the record's start.
            let cause: String = error
                .split(" at line ")
                .next()
                .unwrap_or_default()
                .chars()
                .take(80)
                .collect();
            format!("starts no valid JSON object ({cause})")
        });
        Ok(Some((line, object)))
    }

    /// The next record's first line and its bytes, which are empty at the end of the file.
    fn cut(&mut self) -> io::Result<(u64, Vec<u8>)> {
        let mut record = Vec::new();
        let mut first = self.line;
        let mut depth = 0_u32;
        let mut quoted = false;
        let mut escaped = false;
        let mut ended = false;
        while !ended {
            let buffer = self.input.fill_buf()?;
            let mut used = 0;
            ended = buffer.is_empty();
            for &byte in buffer {
                used += 1;
                self.line += u64::from(byte == b'\n');
                if record.is_empty() {
                    first = self.line;
                    match byte {
                        b'[' if !self.by_line && !self.open_list => self.open_list = true,
                        b']' if self.open_list => self.open_list = false,
                        b',' | b' ' | b'\t' | b'\r' | b'\n' | 0x1a => {}
                        _ => record.push(byte),
                    }
                    if record.is_empty() {
                        continue;
                    }
                } else {
                    record.push(byte);
                }
                match byte {
                    b'\n' if self.by_line => ended = true,
                    _ if escaped => escaped = false,
                    b'\\' if quoted => escaped = true,
                    b'"' => quoted = !quoted,
                    _ if quoted => {}
                    b'N' | b'y' => nullify(&mut record),
                    b'{' | b'[' => depth += 1,
                    b'}' | b']' if depth > 1 => depth -= 1,
                    b'}' | b']' => ended = true,
                    b',' | b'\n' if depth == 0 && !self.by_line => ended = true,
                    _ => {}
                }
                ended |= record.len() as u64 > MAX_TEXT;
                if ended {
                    break;
                }
            }
            self.input.consume(used);
        }
        Ok((first, record))
    }
}

/// Python writes these three for numbers that JSON lacks.
fn nullify(record: &mut Vec<u8>) {
    let words = ["NaN", "-Infinity", "Infinity"];
    if let Some(word) = words.iter().find(|word| record.ends_with(word.as_bytes())) {
        record.splice(record.len() - word.len().., *b"null");
    }
}
