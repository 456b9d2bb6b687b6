//! Text as editors and spreadsheets save it: UTF-8, UTF-16 with a byte-order mark, Windows-1252.

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::Error;

/// The most bytes in a small text file, or in one row of a manifest.
pub(crate) const MAX_TEXT: u64 = 1 << 20;

/// Opens a file without its byte-order mark, turning UTF-16 into UTF-8.
pub(crate) fn open(path: &Path) -> Result<impl Read + use<>, Error> {
    let file = File::open(path).map_err(Error::io(path))?;
    Ok(DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(file))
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
    let mut bytes = Vec::new();
    open(path)?
        .take(MAX_TEXT + 1)
        .read_to_end(&mut bytes)
        .map_err(Error::io(path))?;
    if bytes.len() as u64 > MAX_TEXT {
        return Err(Error::file(
            path,
            "larger than the limit of 1 MiB for a text file",
        ));
    }
    Ok(decode(&bytes).into_owned())
}
