//! How a data set's files are listed and its text is read.

use encoding_rs::Encoding;

use crate::Error;

/// The default lists all that this release can read.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rules {
    pub(crate) version_1: bool,
    pub(crate) encoding: Option<&'static Encoding>,
    /// Whether the text at hand is all in that encoding, even where it could be UTF-8.
    pub(crate) encoded: bool,
}

impl Rules {
    /// Lists exactly the clips that version 1 of the config did, so that its runs resume on them.
    pub fn version_1() -> Self {
        Self {
            version_1: true,
            ..Self::default()
        }
    }

    /// Reads text that is not Unicode in this encoding, such as `gbk` or `shift_jis`.
    pub fn with_encoding(self, label: &str) -> Result<Self, Error> {
        match Encoding::for_label(label.as_bytes()) {
            Some(encoding) if encoding.is_ascii_compatible() => Ok(Self {
                encoding: Some(encoding),
                ..self
            }),
            _ => Err(Error::Invalid(format!(
                "data.encoding is {label:?}; use a name such as gbk, big5, shift_jis, euc-kr or \
                 windows-1252. UTF-16 needs no setting"
            ))),
        }
    }
}
