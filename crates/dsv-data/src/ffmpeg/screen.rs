//! Names the commonest faults of a downloaded file without starting FFmpeg.

use std::io::{self, Read, Seek, SeekFrom};

use crate::ClipError;
use crate::clip::Span;

/// Top-level boxes of an MP4 that are looked at.
const MAX_BOXES: usize = 64;

pub(super) fn screen(span: &Span) -> Result<(), ClipError> {
    let mut start = Vec::new();
    let read = span
        .open()
        .and_then(|bytes| bytes.take(512).read_to_end(&mut start));
    read.map_err(ClipError::undecodable)?;
    let text = String::from_utf8_lossy(&start);
    if start.is_empty() {
        Err(ClipError::undecodable("the file is empty"))
    } else if text
        .trim_start_matches(['\u{feff}', ' ', '\t', '\r', '\n'])
        .starts_with('<')
    {
        Err(ClipError::Html)
    } else if start.get(4..8) == Some(b"ftyp") {
        missing_bytes(span)
            .map_err(ClipError::undecodable)?
            .map_or(Ok(()), |missing| {
                Err(ClipError::Truncated(format!(
                    "at least {missing} bytes are missing"
                )))
            })
    } else {
        Ok(())
    }
}

/// How far an MP4's index or data claims to reach past the end. FFmpeg would decode what is there.
fn missing_bytes(span: &Span) -> io::Result<Option<u64>> {
    let bytes = span.open()?;
    let mut left = bytes.limit();
    let mut file = bytes.into_inner();
    for _ in 0..MAX_BOXES {
        if left < 16 {
            break;
        }
        let (mut short, mut kind, mut long) = ([0; 4], [0; 4], [0; 8]);
        for field in [&mut short[..], &mut kind, &mut long] {
            file.read_exact(field)?;
        }
        let length = match u32::from_be_bytes(short) {
            1 => u64::from_be_bytes(long),
            length => length.into(),
        };
        if length < 8 || length > left {
            return Ok(length
                .checked_sub(left)
                .filter(|_| matches!(&kind, b"mdat" | b"moov")));
        }
        file.seek(SeekFrom::Current(length as i64 - 16))?;
        left -= length;
    }
    Ok(None)
}
