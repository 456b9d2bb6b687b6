//! Recognises pictures by their first bytes, and embeds them.

use base64::prelude::{BASE64_STANDARD, Engine};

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

/// A `data:` URL that holds the picture, or `None` unless it is a GIF, a PNG or a JPEG.
pub fn data_url(bytes: &[u8]) -> Option<String> {
    let format = match bytes {
        [0x89, b'P', b'N', b'G', ..] => "png",
        [0xff, 0xd8, 0xff, ..] => "jpeg",
        _ => gif_size(bytes).map(|_| "gif")?,
    };
    Some(format!(
        "data:image/{format};base64,{}",
        BASE64_STANDARD.encode(bytes)
    ))
}
