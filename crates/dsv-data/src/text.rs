//! Text as editors and spreadsheets save it: UTF-8, UTF-16, or one legacy encoding.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::{Error, Rules};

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

fn is_utf8(mut input: impl Read) -> io::Result<bool> {
    let mut bytes = Vec::new();
    while input.by_ref().take(MAX_TEXT).read_to_end(&mut bytes)? > 0 {
        match str::from_utf8(&bytes) {
            Ok(_) => bytes.clear(),
            // The last character goes on in the next piece.
            Err(cut) if cut.error_len().is_none() => drop(bytes.drain(..cut.valid_up_to())),
            Err(_) => return Ok(false),
        }
    }
    Ok(bytes.is_empty())
}

impl Rules {
    /// The rules for the cells of one file. A short cell in the user's encoding can be valid UTF-8
    /// by chance, so the whole file decides.
    pub(crate) fn for_file(self, path: &Path) -> Result<Self, Error> {
        let encoded = self.encoding.is_some() && !is_utf8(open(path)?).map_err(Error::io(path))?;
        Ok(Self { encoded, ..self })
    }

    fn as_utf8(self, bytes: &[u8]) -> Option<&str> {
        str::from_utf8(bytes).ok().filter(|_| !self.encoded)
    }

    /// Bytes that are not UTF-8 are in the user's encoding, or else in Windows-1252.
    pub(crate) fn decode(self, bytes: &[u8]) -> Cow<'_, str> {
        let encoding = self.encoding.unwrap_or(encoding_rs::WINDOWS_1252);
        let legacy = || encoding.decode_without_bom_handling(bytes).0;
        self.as_utf8(bytes).map_or_else(legacy, Cow::from)
    }

    /// Whether [`decode`](Self::decode) may garble these bytes.
    pub(crate) fn doubts(self, bytes: &[u8]) -> bool {
        let is_malformed = |it: &'static Encoding| it.decode_without_bom_handling(bytes).1;
        self.as_utf8(bytes).is_none() && self.encoding.is_none_or(is_malformed)
    }
}

/// Reads a text file of at most 1 MiB in UTF-8, UTF-16 or Windows-1252.
pub fn read_text(path: &Path) -> Result<String, Error> {
    let bytes = File::open(path).and_then(read).map_err(Error::io(path))?;
    Ok(Rules::default().decode(&bytes).into_owned())
}

/// A small file's bytes, with UTF-16 turned into UTF-8.
pub(crate) fn read(input: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    transcode(input)?
        .take(MAX_TEXT + 1)
        .read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_TEXT {
        return Err(io::Error::other(
            "larger than the limit of 1 MiB for a text file",
        ));
    }
    Ok(bytes)
}
