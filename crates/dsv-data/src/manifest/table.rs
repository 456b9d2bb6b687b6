//! Streams the rows of a delimited file, whatever its delimiter and whatever precedes its header.

use std::borrow::Cow;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use csv::{ByteRecord, ReaderBuilder};

use super::{Columns, HEADER_LINES, Role, Roles, Row, Visit, plain_number};
use crate::text::{self, MAX_TEXT};
use crate::{Error, Rules};

#[derive(Clone, Debug)]
pub(super) struct Header {
    delimiter: u8,
    roles: Roles,
    rules: Rules,
    columns: usize,
    /// Whether a space follows each delimiter.
    spaced: bool,
    line: u64,
}

struct Cells<'a>(&'a Header, &'a ByteRecord);

impl Row for Cells<'_> {
    fn is_doubtful(&self) -> bool {
        let mut read = self.0.roles.iter().filter_map(|at| self.1.get((*at)?));
        read.any(|cell| self.0.rules.doubts(cell))
    }

    fn get(&self, role: Role) -> Cow<'_, str> {
        let cell = self.0.roles[role as usize].and_then(|at| self.1.get(at));
        let cell = cell.unwrap_or_default();
        match cell.strip_prefix(b" ").filter(|_| self.0.spaced) {
            // The CSV parser does not unquote a field that starts with a space.
            Some([b'"', quoted @ .., b'"']) => {
                self.0.rules.decode(quoted).replace("\"\"", "\"").into()
            }
            unspaced => self.0.rules.decode(unspaced.unwrap_or(cell)),
        }
    }
}

fn reader<R: Read>(input: R, delimiter: u8) -> csv::Reader<R> {
    ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .from_reader(input)
}

/// Goes byte by byte, because a line may end in a lone CR. `previous` is the last byte read.
pub(super) fn read_line(input: &mut impl BufRead, previous: &mut u8) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    for byte in input.take(MAX_TEXT).bytes() {
        match (std::mem::replace(previous, byte?), *previous) {
            (b'\r', b'\n') => {}
            (_, b'\r' | b'\n') => break,
            (_, byte) => line.push(byte),
        }
    }
    Ok(line)
}

impl Header {
    pub fn find(path: &Path, columns: &Columns, rules: Rules) -> Result<Self, Error> {
        let rules = rules.for_file(path)?;
        let mut input = BufReader::new(text::open(path)?);
        let mut previous = 0;
        let mut likeliest = Vec::new();
        for line in 1..=HEADER_LINES {
            let bytes = read_line(&mut input, &mut previous).map_err(Error::io(path))?;
            let first = likeliest.len() < 2;
            for delimiter in *b",;\t|" {
                let mut record = ByteRecord::new();
                let read = reader(&bytes[..], delimiter).read_byte_record(&mut record);
                read.map_err(|error| Error::file(path, error))?;
                let mut names: Vec<_> = record
                    .iter()
                    .map(|cell| rules.decode(cell).trim().to_owned())
                    .collect();
                while names.pop_if(|name| name.is_empty()).is_some() {}
                if let Some(roles) = columns
                    .assign(&names)
                    .map_err(|problem| Error::file(path, problem))?
                {
                    return Ok(Self {
                        delimiter,
                        roles,
                        rules,
                        columns: names.len(),
                        spaced: record.iter().skip(1).all(|cell| cell.starts_with(b" ")),
                        line,
                    });
                }
                if first && names.len() > likeliest.len() {
                    likeliest = names;
                }
            }
        }
        Err(Error::file(path, columns.not_found(&likeliest)))
    }

    /// Calls `visit` with each row that is not blank.
    pub fn for_each_row(&self, path: &Path, visit: &mut Visit) -> Result<(), Error> {
        let mut input = BufReader::with_capacity(1 << 16, text::open(path)?);
        let mut previous = 0;
        for _ in 0..self.line {
            read_line(&mut input, &mut previous).map_err(Error::io(path))?;
        }
        // The limit is renewed for each row, so an unclosed quote cannot pull the file into memory.
        let mut rows = reader(input.take(MAX_TEXT), self.delimiter);
        let mut record = ByteRecord::new();
        while rows
            .read_byte_record(&mut record)
            .map_err(|error| Error::file(path, error))?
        {
            let line = self.line + record.position().map_or(0, csv::Position::line);
            if rows.get_ref().limit() == 0 {
                let problem =
                    format!("the row at line {line} is over 1 MiB; look for an unclosed quote");
                return Err(Error::file(path, problem));
            }
            rows.get_mut().set_limit(MAX_TEXT);
            if !record.as_slice().trim_ascii().is_empty() {
                let cells = Cells(self, &record);
                visit(
                    line,
                    self.check_quoting(&record).map(|()| &cells as &dyn Row),
                )?;
            }
        }
        Ok(())
    }

    /// Catches the two slips of quoting that would otherwise give a wrong caption.
    fn check_quoting(&self, record: &ByteRecord) -> Result<(), String> {
        let holds_row = |cell: &[u8]| {
            cell.split(|&byte| byte == b'\n')
                .skip(1)
                .any(|line| self.is_row(line, record))
        };
        if record.as_slice().contains(&b'\n') && record.iter().any(holds_row) {
            return Err("has an unclosed quote that takes in the rows after it".into());
        }
        if record
            .iter()
            .skip(self.columns)
            .any(|cell| !cell.trim_ascii().is_empty())
        {
            let cells = record.len();
            let columns = self.columns;
            let delimiter = self.delimiter as char;
            return Err(format!(
                "has {cells} cells and the header {columns}; quote cells that hold {delimiter:?}"
            ));
        }
        Ok(())
    }

    /// Whether a line within a cell of `record` has a row's cells, with an id or a file name in its place.
    fn is_row(&self, line: &[u8], record: &ByteRecord) -> bool {
        let cells: Vec<_> = line.split(|&byte| byte == self.delimiter).collect();
        let video = self.roles[Role::Video as usize].and_then(|at| cells.get(at));
        let name = self
            .rules
            .decode(video.map_or(&[][..], |cell| cell.trim_ascii()));
        let is_file = |name: &str| self.rules.split_name(name.trim()).1.is_some();
        let is_id = plain_number(&name).parse::<u64>().is_ok()
            && !is_file(&Cells(self, record).get(Role::Video));
        cells.len() >= self.columns && (is_id || is_file(&name))
    }
}
