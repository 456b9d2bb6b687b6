//! Text as editors and spreadsheets save it: UTF-8, UTF-16, Windows-1252.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::Error;

/// The most bytes in a small text file, or in one row of a manifest.
pub(crate) const MAX_TEXT: u64 = 1 << 20;

/// Opens a file without its byte-order mark, turning UTF-16 into UTF-8.
pub(crate) fn open(path: &Path) -> Result<impl Read + use<>, Error> {
    File::open(path)
        .and_then(transcode)
        .map_err(Error::io(path))
}

fn transcode<R: Read>(mut input: R) -> io::Result<impl Read + use<R>> {
    let mut start = Vec::new();
    input.by_ref().take(2).read_to_end(&mut start)?;
    // Without a mark, UTF-16 shows in the zero half of its first character.
    let unmarked = match start[..] {
        [1..=127, 0] => Some(encoding_rs::UTF_16LE),
        [0, 1..=127] => Some(encoding_rs::UTF_16BE),
        _ => None,
    };
    Ok(DecodeReaderBytesBuilder::new()
        .encoding(unmarked)
        .utf8_passthru(true)
        .strip_bom(true)
        .build(io::Cursor::new(start).chain(input)))
}

/// Bytes that are not UTF-8 are read as Windows-1252.
pub(crate) fn decode(bytes: &[u8]) -> Cow<'_, str> {
    match str::from_utf8(bytes) {
        Ok(text) => text.into(),
        Err(_) => {
            encoding_rs::WINDOWS_1252
                .decode_without_bom_handling(bytes)
                .0
        }
    }
}

/// Reads a text file of at most 1 MiB in UTF-8, UTF-16 or Windows-1252.
pub fn read_text(path: &Path) -> Result<String, Error> {
    File::open(path).and_then(read).map_err(Error::io(path))
}

pub(crate) fn read(input: impl Read) -> io::Result<String> {
    let mut bytes = Vec::new();
    transcode(input)?
        .take(MAX_TEXT + 1)
        .read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_TEXT {
        return Err(io::Error::other(
            "larger than the limit of 1 MiB for a text file",
        ));
    }
    Ok(decode(&bytes).into_owned())
}
