//! Streams the rows of a delimited file, whatever its delimiter and whatever precedes its header.

use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use csv::{ByteRecord, ReaderBuilder};

use crate::text::{self, MAX_TEXT};
use crate::{ClipError, Error};

/// How far down the header is looked for.
const HEADER_LINES: u64 = 20;

struct Header {
    delimiter: u8,
    names: Vec<String>,
    line: u64,
}

impl Header {
    fn column(&self, name: &str) -> Option<usize> {
        self.names.iter().position(|other| *other == fold(name))
    }
}

/// One row of a manifest.
pub(crate) struct Row<'a> {
    header: &'a Header,
    record: &'a ByteRecord,
    pub line: u64,
}

impl Row<'_> {
    /// The cell as it stands in the file; empty when the column or the cell is absent.
    pub fn get(&self, column: Option<usize>) -> String {
        text::decode(
            column
                .and_then(|at| self.record.get(at))
                .unwrap_or_default(),
        )
        .into_owned()
    }

    /// Catches the two slips of quoting that would otherwise give a wrong caption.
    pub fn check_quoting(&self) -> Result<(), ClipError> {
        let (line, delimiter) = (self.line, self.header.delimiter);
        let (cells, columns) = (self.record.len(), self.header.names.len());
        let is_row = |text: &[u8]| {
            let digits = text.iter().take_while(|byte| byte.is_ascii_digit()).count();
            let cells = text.split(|&byte| byte == delimiter).count();
            digits > 0 && text.get(digits) == Some(&delimiter) && cells >= columns
        };
        let holds_row = |cell: &[u8]| cell.split(|&byte| byte == b'\n').skip(1).any(is_row);
        let problem = if self.record.iter().any(holds_row) {
            format!("line {line} has an unclosed quote that takes in the rows after it")
        } else if self
            .record
            .iter()
            .skip(columns)
            .any(|cell| !cell.trim_ascii().is_empty())
        {
            let delimiter = delimiter as char;
            format!(
                "line {line} has {cells} cells and the header {columns}; quote cells that hold {delimiter:?}"
            )
        } else {
            return Ok(());
        };
        Err(ClipError::BadRow(problem))
    }
}

/// `Video ID`, `video_id` and `videoid` name the same column.
fn fold(name: &str) -> String {
    name.chars()
        .filter(|c| c.is_alphanumeric())
        .flat_map(char::to_lowercase)
        .collect()
}

fn reader<R: Read>(input: R, delimiter: u8) -> csv::Reader<R> {
    ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .from_reader(input)
}

fn find_header(input: &mut impl BufRead, required: &[&str]) -> io::Result<Option<Header>> {
    let mut previous = 0;
    for line in 1..=HEADER_LINES {
        let mut bytes = Vec::new();
        // Byte by byte, because a line may end in a lone CR.
        for byte in input.by_ref().take(MAX_TEXT).bytes() {
            match (std::mem::replace(&mut previous, byte?), previous) {
                (b'\r', b'\n') => {}
                (_, b'\r' | b'\n') => break,
                (_, byte) => bytes.push(byte),
            }
        }
        for delimiter in *b",;\t|" {
            let mut record = ByteRecord::new();
            reader(&bytes[..], delimiter).read_byte_record(&mut record)?;
            let mut names: Vec<_> = record
                .iter()
                .map(|cell| fold(&text::decode(cell)))
                .collect();
            while names.pop_if(|name| name.is_empty()).is_some() {}
            let header = Header {
                delimiter,
                names,
                line,
            };
            if required.iter().all(|name| header.column(name).is_some()) {
                return Ok(Some(header));
            }
        }
    }
    Ok(None)
}

/// Calls `visit` with each row that is not blank, and with the positions of `columns`, of which
/// the first `required` must exist.
pub(crate) fn for_each_row<const N: usize>(
    path: &Path,
    columns: [&str; N],
    required: usize,
    mut visit: impl FnMut(Row, [Option<usize>; N]),
) -> Result<(), Error> {
    let mut input = BufReader::new(text::open(path)?);
    let required = &columns[..required];
    let Some(header) = find_header(&mut input, required).map_err(Error::io(path))? else {
        let names = required.join("` and `");
        let problem =
            format!("no header with the columns `{names}` in its first {HEADER_LINES} lines");
        return Err(Error::file(path, problem));
    };
    let columns = columns.map(|name| header.column(name));
    // The limit is renewed for each row, so an unclosed quote cannot pull the file into memory.
    let mut rows = reader(input.take(MAX_TEXT), header.delimiter);
    let mut record = ByteRecord::new();
    while rows
        .read_byte_record(&mut record)
        .map_err(|error| Error::file(path, error))?
    {
        let line = header.line + record.position().map_or(0, csv::Position::line);
        if rows.get_ref().limit() == 0 {
            let problem =
                format!("the row at line {line} is over 1 MiB; look for an unclosed quote");
            return Err(Error::file(path, problem));
        }
        rows.get_mut().set_limit(MAX_TEXT);
        if record.iter().any(|cell| !cell.trim_ascii().is_empty()) {
            visit(
                Row {
                    header: &header,
                    record: &record,
                    line,
                },
                columns,
            );
        }
    }
    Ok(())
}
