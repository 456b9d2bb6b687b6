//! The hash that the hub states for a file, in its entity tag.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

/// Hexadecimal digits: the SHA-256 of a file in Git LFS, or else the id of its Git blob.
pub(crate) struct Digest(String);

impl Digest {
    /// `None` if the tag is no hash, as a mirror's may be.
    pub fn from_etag(etag: &str) -> Option<Self> {
        let digits = etag.trim_start_matches("W/").trim_matches('"');
        let is_hash = matches!(digits.len(), 40 | 64) && is_hex(digits);
        is_hash.then(|| Self(digits.to_ascii_lowercase()))
    }

    pub fn matches(&self, path: &Path) -> io::Result<bool> {
        let mut file = File::open(path)?;
        let mut context = Context::new(&SHA256);
        if self.0.len() == 40 {
            context = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
            context.update(format!("blob {}\0", file.metadata()?.len()).as_bytes());
        }
        let mut buffer = vec![0; 1 << 20];
        while let count @ 1.. = file.read(&mut buffer)? {
            context.update(&buffer[..count]);
        }
        let found = context.finish();
        let digits = found.as_ref().iter().map(|byte| format!("{byte:02x}"));
        Ok(String::from_iter(digits) == self.0)
    }
}

pub(crate) fn is_hex(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
