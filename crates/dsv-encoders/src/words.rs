//! A caption embedding without parameters: a fixed random vector for each word.

use dsv_random::Key;

use crate::{Error, TextEncoder};

/// How strongly a word's place marks its vector, beside the word itself.
const PLACE_WEIGHT: f32 = 0.3;

/// Gives each word a vector drawn from its spelling, plus a smaller one for its place. Case and
/// punctuation do not count. It knows no synonyms: the model learns each word from the data.
#[derive(Clone, Debug)]
pub struct WordEmbedding {
    tokens: usize,
    dim: usize,
}

impl WordEmbedding {
    /// Embeds the first `tokens` words in `dim` values each.
    pub fn new(tokens: usize, dim: usize) -> Self {
        Self { tokens, dim }
    }
}

fn words(caption: &str) -> impl Iterator<Item = &str> {
    let parts = caption.split(|c: char| !c.is_alphanumeric());
    parts.filter(|word| !word.is_empty())
}

impl TextEncoder for WordEmbedding {
    fn cuts(&self, captions: &[&str]) -> Result<Vec<Option<usize>>, Error> {
        let cut = |caption: &&str| words(caption).nth(self.tokens).map(|_| self.tokens);
        Ok(captions.iter().map(cut).collect())
    }

    fn id(&self) -> String {
        "words-v1".into()
    }

    fn shape(&self) -> [usize; 2] {
        [self.tokens, self.dim]
    }

    fn encode(&self, caption: &str) -> Result<Vec<f32>, Error> {
        let mut values = Vec::with_capacity(self.tokens * self.dim);
        for (place, word) in words(caption).take(self.tokens).enumerate() {
            let word = Key::new(1, &word.to_lowercase());
            let place = Key::new(0, "word place").with(place as u64);
            values.extend(
                (0..self.dim as u64).map(|at| word.normal(at) + PLACE_WEIGHT * place.normal(at)),
            );
        }
        values.resize(self.tokens * self.dim, 0.0);
        Ok(values)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn embed(caption: &str) -> Vec<f32> {
        WordEmbedding::new(3, 256).encode(caption).unwrap()
    }

    #[test]
    fn a_word_stays_recognisable_in_another_place() {
        let (a, b) = (embed("red circle"), embed("circle red"));
        let likeness =
            |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>() / 256.0;
        assert_ne!(a[..256], b[256..512]);
        assert!(likeness(&a[..256], &b[256..512]) > 0.7);
        assert!(likeness(&a[..256], &b[..256]) < 0.3);
    }

    #[test]
    fn captions_are_folded_cut_and_padded() {
        assert_eq!(embed("A red,\nCAFÉ. More words"), embed("a red café"));
        assert_eq!(embed("one")[256..], [0.0; 512]);
        assert_eq!(embed(""), [0.0; 768]);
    }
}
