//! Finds out that a text is far too long without tokenizing all of it.

use std::fmt::Display;

use surefoot_core::{Bytes, Error, ErrorKind, Result, setting};

use super::Tokenizer;

/// A text of up to this size is always tokenized whole, so its count is exact.
const COUNTED_BYTES: usize = 64 << 10;

/// A longer one is first measured in samples of this size, which are cut anywhere.
const SAMPLE_BYTES: usize = 8 << 10;
/// More than a cut adds to the count.
const SEAM_TOKENS: usize = 8;
/// More than a cut changes of the tokens before it: WordPiece's longest word has 100.
const MARGIN_TOKENS: usize = 128;

/// Blanks and unknown characters may make next to no tokens, so bytes are limited too. Prose has about 4 a token.
const MOST_BYTES_PER_TOKEN: usize = 32;
const LEAST_ALLOWANCE: usize = 128 << 10;

fn allowance(tokens: usize) -> usize {
    tokens.saturating_mul(MOST_BYTES_PER_TOKEN).max(LEAST_ALLOWANCE)
}

/// The error for a prompt that the context cannot hold. `size` is such as "900 tokens".
pub fn too_long(size: impl Display, context: usize) -> Error {
    let why = format!("it has {size}, and the context holds {context} tokens");
    let fix = format!("Shorten it, or raise {} if the model allows.", setting("context"));
    Error::new(ErrorKind::ContextLength, "cannot run the prompt", why, fix)
}

/// Refuses a prompt by its size alone.
pub(crate) fn check_bytes(bytes: usize, context: usize) -> Result<()> {
    if bytes <= allowance(context) {
        return Ok(());
    }
    Err(too_long(format_args!("{} of text", Bytes(bytes as u64)), context))
}

/// About `bytes` of the start of `text`, or of its end.
fn edge(text: &str, bytes: usize, is_end: bool) -> &str {
    match is_end {
        true => &text[text.floor_char_boundary(text.len().saturating_sub(bytes))..],
        false => &text[..text.ceil_char_boundary(bytes)],
    }
}

/// The tokens in `unread` bytes, if they are like the `read` ones that had `tokens`.
pub(super) fn estimate(tokens: usize, read: usize, unread: usize) -> usize {
    let alike = (tokens as f64 / read as f64 * unread as f64) as usize;
    alike.max(unread.div_ceil(MOST_BYTES_PER_TOKEN))
}

impl Tokenizer {
    /// Refuses a prompt that is far longer than `context`, in a time that depends on the context alone.
    /// One that passes may still be a little too long.
    pub fn check_length(&self, text: &str, context: usize) -> Result<()> {
        check_bytes(text.len(), context)?;
        let Some((read, tokens)) = self.excess(text, context, false)? else { return Ok(()) };
        let all = tokens + estimate(tokens, read, text.len() - read);
        Err(too_long(format_args!("about {all} tokens"), context))
    }

    /// The part of `text` that has to be tokenized for its first `limit` tokens, or for its last.
    pub(crate) fn needed<'a>(&self, text: &'a str, limit: usize, is_end: bool) -> Result<&'a str> {
        let excess = self.excess(text, limit, is_end)?;
        Ok(excess.map_or(text, |(read, _)| edge(text, read.max(COUNTED_BYTES), is_end)))
    }

    /// The bytes after which a long text is clearly past `limit`, and about how many tokens they have.
    fn excess(&self, text: &str, limit: usize, from_end: bool) -> Result<Option<(usize, usize)>> {
        if text.len() <= COUNTED_BYTES.max(limit) {
            return Ok(None);
        }
        let (mut rest, mut tokens, mut surely) = (text, 0, 0);
        while !rest.is_empty() {
            let read = text.len() - rest.len();
            if surely > limit + MARGIN_TOKENS || read >= allowance(limit) {
                return Ok(Some((read, tokens)));
            }
            let sample = edge(rest, SAMPLE_BYTES, from_end);
            let count = self.bare(sample, false)?.ids.len();
            (tokens, surely) = (tokens + count, surely + count.saturating_sub(SEAM_TOKENS));
            rest = if from_end { &rest[..rest.len() - sample.len()] } else { &rest[sample.len()..] };
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::EncodeOptions;

    fn tokenizer(name: &str, config: &str) -> Tokenizer {
        let file = std::fs::read(format!("testdata/tokenizers/{name}/tokenizer.json")).unwrap();
        Tokenizer::from_json_bytes(&file, Some(config.as_bytes())).unwrap()
    }

    const TEXTS: [&str; 3] = ["Hello, the world! 12 мир\n", "abcde", "日本"];

    #[test]
    fn a_long_text_is_cut_to_the_tokens_that_it_has_whole() {
        let sides = ["{}", r#"{"truncation_side": "left"}"#];
        for (name, side) in ["gpt-2", "llama", "bert", "xlm-roberta"].into_iter().zip(sides.iter().cycle()) {
            let tokenizer = tokenizer(name, side);
            for text in TEXTS.map(|text| text.repeat(80_000 / text.len())) {
                let options = EncodeOptions { limit: Some(50), offsets: false };
                let whole = tokenizer.bare(&text, false).unwrap();
                let cut = tokenizer.encode_input(&text, None, options).unwrap();
                let expected = tokenizer.frame(&whole, None, options).unwrap();
                assert_eq!(cut.ids, expected.ids, "{name}");
                assert_eq!(cut.is_estimate, expected.dropped > 0, "{name}");
                assert!(cut.dropped.abs_diff(expected.dropped) <= expected.dropped / 100, "{name}");
            }
        }
    }

    #[test]
    fn no_more_is_read_of_a_text_than_its_limit_calls_for() {
        for tokenizer in ["gpt-2", "llama", "bert", "xlm-roberta"].map(|name| tokenizer(name, "{}")) {
            for text in ["a", " ", "日", "a b"].map(|text| text.repeat(5_000_000)) {
                assert!(tokenizer.needed(&text, 512, false).unwrap().len() <= LEAST_ALLOWANCE + SAMPLE_BYTES);
                let refusal = tokenizer.check_length(&text, 32_768).unwrap_err();
                assert_eq!(refusal.kind(), ErrorKind::ContextLength);
            }
        }
    }

    #[test]
    fn a_prompt_that_fits_is_never_refused() {
        for tokenizer in ["gpt-2", "llama"].map(|name| tokenizer(name, "{}")) {
            for text in TEXTS.map(|text| text.repeat(80_000 / text.len())) {
                let tokens = tokenizer.encode(&text, false).unwrap().len();
                tokenizer.check_length(&text, tokens).unwrap();
                let refusal = tokenizer.check_length(&text, tokens / 2).unwrap_err();
                assert!(refusal.to_string().contains("it has about"), "{refusal}");
            }
        }
    }
}
