//! A quick way from a long text to the tokens of byte-level BPE.
//!
//! The pipeline allocates about ten times for each word, to keep offsets that a prompt has no use for. An agent sends its
//! whole conversation on every turn, and with the prefix cached that would take longer than computing the turn on a GPU.

use std::ops::Range;
use std::sync::OnceLock;

use ahash::AHashMap;
use tokenizers::utils::SysRegex;

use super::decoder::character_of;
use super::splitting::Splitting;

/// Every pattern ends with this and `\s+`: white space, but for the last character before a word. Without it a pattern
/// needs no backtracking, and that character is given back by hand.
const LOOKAHEAD: &str = r"\s+(?!\S)|";

/// Bounds the memory of [`Merged`].
const MOST_WORDS: usize = 1 << 16;

/// Cuts a text into words, as a [`Splitting`]'s pre-tokenizer does.
pub(super) struct Words {
    pattern: &'static str,
    /// Each digit is first made a word of its own.
    lone_digits: bool,
    /// It takes some milliseconds to compile, so that waits for a long text.
    regex: OnceLock<Result<SysRegex, String>>,
}

impl Words {
    pub(super) fn new(splitting: &'static Splitting) -> Option<Self> {
        let (pattern, lone_digits) = splitting.as_one_pattern()?;
        Some(Self { pattern, lone_digits, regex: OnceLock::new() })
    }

    pub(super) fn split(
        &self,
        mut text: &str,
        mut each: impl FnMut(&str) -> tokenizers::Result<()>,
    ) -> tokenizers::Result<()> {
        let pattern = self.pattern;
        let compile = || SysRegex::new(&pattern.replace(LOOKAHEAD, "")).map_err(|error| error.to_string());
        let regex = self.regex.get_or_init(compile).as_ref().map_err(String::as_str)?;
        let keeps_line_ends = pattern.contains(r"\s*[\r\n]+");
        while !text.is_empty() {
            let digit = self.lone_digits.then(|| text.match_indices(char::is_numeric).next()).flatten();
            let mut piece;
            (piece, text) =
                text.split_at(digit.map_or(text.len(), |(at, digit)| if at == 0 { digit.len() } else { at }));
            while !piece.is_empty() {
                let found = regex.find_iter(piece).next();
                let mut end = found.map_or(piece.len(), |(start, end)| if start > 0 { start } else { end });
                let word = &piece[..end];
                if end < piece.len()
                    && word.trim_start().is_empty()
                    && !(keeps_line_ends && word.ends_with(['\r', '\n']))
                {
                    end = word.char_indices().skip(1).last().map_or(end, |(at, _)| at);
                }
                each(&piece[..end])?;
                piece = &piece[end..];
            }
        }
        Ok(())
    }
}

/// The tokens of the words that one text has had so far. It ends with that text, or its speed would tell one client
/// of another's words.
#[derive(Default)]
pub(super) struct Merged {
    places: AHashMap<Box<str>, Range<usize>>,
}

impl Merged {
    /// Adds the tokens of `word` to `ids`, which has those of all before it. `merge` takes it as the vocabulary writes it.
    pub(super) fn append(
        &mut self,
        word: &str,
        ids: &mut Vec<u32>,
        merge: impl FnOnce(&str) -> tokenizers::Result<Vec<tokenizers::Token>>,
    ) -> tokenizers::Result<()> {
        if let Some(place) = self.places.get(word) {
            ids.extend_from_within(place.clone());
            return Ok(());
        }
        let start = ids.len();
        ids.extend(merge(&String::from_iter(word.bytes().map(character_of)))?.iter().map(|token| token.id));
        if self.places.len() < MOST_WORDS {
            self.places.insert(word.into(), start..ids.len());
        }
        Ok(())
    }
}
