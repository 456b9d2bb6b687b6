//! Finds a text encoder's tokenizer, and turns captions into token numbers.

use std::fs;
use std::path::PathBuf;

use dsv_weights::Place;
use html_escape::decode_html_entities;
use serde_json::{Value, json};
use tokenizers::{NormalizedString, Tokenizer, TruncationParams};

use crate::Error;

const CLIP_WORDS: &str = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+";

/// A `tokenizer.json`, or CLIP's older `vocab.json` with its `merges.txt`.
#[derive(Clone)]
pub(super) struct Vocabulary {
    file: PathBuf,
    merges: Option<PathBuf>,
    family: &'static str,
}

pub(super) struct Splitter {
    tokenizer: Tokenizer,
    as_wan: bool,
}

impl Vocabulary {
    /// Looks in the encoder's folder, and where a pipeline keeps it: `tokenizer_2` for `text_encoder_2`.
    pub fn find(encoder: &Place, family: &'static str) -> Result<Self, Error> {
        let name = encoder.to_string();
        let number = name
            .trim_end_matches('/')
            .rsplit_once("text_encoder")
            .map(|(_, number)| number);
        let number = number.filter(|number| !number.contains(['/', '\\']));
        let beside = number.and_then(|number| encoder.sibling(&format!("tokenizer{number}")));
        let names = &["tokenizer.json", "vocab.json"][..if family == "clip" { 2 } else { 1 }];
        let mut places: Vec<_> = [encoder.clone()].into_iter().chain(beside).collect();
        // Prefer a tokenizer file that is already on this host, to avoid a request to the hub.
        places.sort_by_key(|place| names.iter().all(|name| place.present(name).is_none()));
        for place in places {
            if let Some((which, file)) = place.find(names)? {
                let merges = (which == 1).then(|| place.file("merges.txt")).transpose()?;
                return Ok(Self {
                    file,
                    merges,
                    family,
                });
            }
        }
        Err(dsv_weights::Error::Missing(format!(
            "{encoder} has no tokenizer.json, in it or in a pipeline's tokenizer folder; \
             transformers' AutoTokenizer writes one with save_pretrained"
        ))
        .into())
    }

    pub fn digest(&self) -> Result<String, Error> {
        let mut digest = blake3::Hasher::new();
        for path in self.merges.iter().chain([&self.file]) {
            digest.update(&fs::read(path).map_err(|error| self.damaged(error))?);
        }
        Ok(digest.finalize().to_string())
    }

    /// A splitter that keeps at most `tokens`, with the marks at the ends among them.
    pub fn load(&self, tokens: usize) -> Result<Splitter, Error> {
        let load = || -> tokenizers::Result<_> {
            let text = fs::read_to_string(&self.file)?;
            let mut tokenizer: Tokenizer = match &self.merges {
                Some(merges) => {
                    clip_tokenizer(serde_json::from_str(&text)?, &fs::read_to_string(merges)?)
                        .to_string()
                        .parse()?
                }
                None => text.parse()?,
            };
            let cut = TruncationParams {
                max_length: tokens,
                ..Default::default()
            };
            tokenizer.with_padding(None).with_truncation(Some(cut))?;
            Ok(tokenizer)
        };
        Ok(Splitter {
            tokenizer: load().map_err(|error| self.damaged(error))?,
            as_wan: self.family == "umt5",
        })
    }

    /// For each caption, `tokens` if it has more.
    pub fn cuts(&self, captions: &[&str], tokens: usize) -> Result<Vec<Option<usize>>, Error> {
        let splitter = self.load(tokens + 1)?;
        let cut = |caption: &&str| Ok((splitter.split(caption)?.len() > tokens).then_some(tokens));
        captions.iter().map(cut).collect()
    }

    fn damaged(&self, error: impl std::fmt::Display) -> Error {
        Error::Invalid(format!(
            "cannot read the tokenizer {}: {error}",
            self.file.display()
        ))
    }
}

/// What a `tokenizer.json` would say: lower-case words, split by byte-level BPE, between two marks.
fn clip_tokenizer(vocab: Value, merges: &str) -> Value {
    let merges: Vec<_> = merges
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with("#version"))
        .collect();
    let marks = ["<|startoftext|>", "<|endoftext|>"];
    let added = marks.map(|mark| {
        json!({ "id": vocab[mark], "content": mark, "special": true, "normalized": false,
                "single_word": false, "lstrip": false, "rstrip": false })
    });
    let [start, end] = marks.map(|mark| json!([mark, vocab[mark]]));
    json!({
        "added_tokens": added,
        "normalizer": { "type": "Sequence", "normalizers": [{ "type": "NFC" }, { "type": "Lowercase" }] },
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": [
            { "type": "Split", "pattern": { "Regex": CLIP_WORDS }, "behavior": "Removed", "invert": true },
            { "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false },
        ] },
        "post_processor": { "type": "BertProcessing", "cls": start, "sep": end },
        "model": { "type": "BPE", "vocab": vocab, "merges": merges,
                   "unk_token": marks[1], "end_of_word_suffix": "</w>" },
    })
}

impl Splitter {
    pub fn split(&self, caption: &str) -> Result<Vec<usize>, Error> {
        let caption = if self.as_wan {
            tidy(caption)
        } else {
            caption.to_owned()
        };
        let caption = caption.split_whitespace().collect::<Vec<_>>().join(" ");
        let tokens = self.tokenizer.encode_fast(caption, true);
        let tokens =
            tokens.map_err(|error| Error::Invalid(format!("the tokenizer failed: {error}")))?;
        Ok(tokens.get_ids().iter().map(|&id| id as usize).collect())
    }
}

/// Wan was trained on captions without HTML entities, curly quotes or full-width ASCII.
fn tidy(caption: &str) -> String {
    let plain = |c: char| match c {
        '\u{2bc}' | '\u{2018}'..='\u{201b}' => '\'',
        '\u{201c}'..='\u{201f}' => '"',
        '\u{ff01}'..='\u{ff5e}' => char::from((c as u32 - 0xfee0) as u8),
        _ => c,
    };
    let caption: String = decode_html_entities(&decode_html_entities(caption))
        .chars()
        .map(plain)
        .collect();
    NormalizedString::from(caption).nfc().get().to_owned()
}
