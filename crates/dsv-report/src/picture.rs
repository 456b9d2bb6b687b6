//! Telling a picture's format from its first bytes.

/// The width and height in a GIF's header, or `None` for any other file.
pub fn gif_size(bytes: &[u8]) -> Option<[u16; 2]> {
    match *bytes {
        [
            b'G',
            b'I',
            b'F',
            b'8',
            b'7' | b'9',
            b'a',
            w0,
            w1,
            h0,
            h1,
            ..,
        ] => Some([[w0, w1], [h0, h1]].map(u16::from_le_bytes)),
        _ => None,
    }
}
