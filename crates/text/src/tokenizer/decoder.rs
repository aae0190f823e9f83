//! Turns tokens into text one at a time.

use std::borrow::Cow;

use super::model::contained;
use super::steps::Spelling;
use super::{Parts, Tokenizer};

/// Hardly any token is longer.
const LONG_TOKEN_BYTES: usize = 512;

/// Streams text from tokens. Everything that it returns, joined, is the text of all the tokens.
#[derive(Clone, Debug)]
pub struct TextDecoder {
    tokenizer: Tokenizer,
    /// The start of a character whose other bytes have not come yet.
    pending: Vec<u8>,
    at_start: bool,
    previous: Option<u32>,
    /// Special tokens that are written by their names.
    shown: Vec<u32>,
}

impl TextDecoder {
    pub(super) fn new(tokenizer: Tokenizer, at_start: bool) -> Self {
        let pending = Vec::with_capacity(LONG_TOKEN_BYTES);
        Self { tokenizer, pending, at_start, previous: None, shown: vec![] }
    }

    /// Writes these special tokens by their names, as if they were ordinary ones.
    pub fn showing(self, shown: Vec<u32>) -> Self {
        Self { shown, ..self }
    }

    /// The text that `token` completes. Special tokens, and ids past the vocabulary, have none.
    pub fn push(&mut self, token: u32) -> String {
        let mut text = String::new();
        self.push_to(token, &mut text);
        text
    }

    /// Appends what [`Self::push`] would return. With BPE and SentencePiece, it allocates only to grow `text`.
    pub fn push_to(&mut self, token: u32, text: &mut String) {
        self.spell(token);
        if self.at_start && !self.pending.is_empty() {
            self.at_start = false;
            if self.tokenizer.0.spelling == (Spelling::Pieces { dummy_space: true })
                && self.pending[0] == b' '
            {
                self.pending.remove(0);
            }
        }
        let unfinished =
            |bytes: &&[u8]| str::from_utf8(bytes).is_err_and(|error| error.error_len().is_none());
        let held = self.pending.utf8_chunks().last().map(|chunk| chunk.invalid()).filter(unfinished);
        let ready = self.pending.len() - held.map_or(0, <[u8]>::len);
        for chunk in self.pending.drain(..ready).as_slice().utf8_chunks() {
            text.push_str(chunk.valid());
            text.extend(chunk.invalid().first().map(|_| char::REPLACEMENT_CHARACTER));
        }
    }

    /// Ends the text: U+FFFD if it stops within a character, and otherwise nothing.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.pending)).into_owned()
    }

    fn spell(&mut self, token: u32) {
        let parts = &*self.tokenizer.0;
        if let Some(added) = parts.added(token).filter(|_| self.shown.contains(&token)) {
            return self.pending.extend(added.content.bytes());
        }
        let before = self.pending.len();
        parts.spell(token, &mut self.pending);
        if parts.spelling != Spelling::Other || self.pending.len() == before {
            return;
        }
        // What such a token adds depends on whether one came before, so it is decoded after that one.
        let decode = |tokens: &[u32]| contained(|| parts.pipeline.decode(tokens, true)).ok();
        let previous = self.previous.replace(token).unwrap_or(token);
        let after_previous =
            || Some(decode(&[previous, token])?.strip_prefix(&decode(&[previous])?)?.to_owned());
        let text = (!self.at_start).then(after_previous).flatten().or_else(|| decode(&[token]));
        if let Some(text) = text {
            self.pending.splice(before.., text.bytes());
        }
    }
}

impl Parts {
    /// Appends the bytes of a token.
    pub(super) fn spell(&self, token: u32, bytes: &mut Vec<u8>) {
        let (text, added) = match self.added(token) {
            Some(added) if added.special => return,
            Some(added) => (Cow::from(&added.content), true),
            None if self.unused.binary_search(&token).is_ok() => return,
            None => (self.pipeline.get_model().text(token).unwrap_or_default(), false),
        };
        match (self.spelling, lone_byte(&text)) {
            (Spelling::Bytes, _) if !added && text.chars().all(|character| byte_of(character).is_some()) => {
                bytes.extend(text.chars().filter_map(byte_of));
            }
            (Spelling::Pieces { .. }, Some(byte)) => bytes.push(byte),
            (Spelling::Pieces { .. }, None) => {
                bytes.extend(text.split('▁').flat_map(|part| [" ", part]).skip(1).flat_map(str::bytes));
            }
            (Spelling::Bytes | Spelling::Other, _) => bytes.extend(text.bytes()),
        }
    }
}

/// The byte that a SentencePiece token such as `<0x0A>` stands for.
pub(super) fn lone_byte(text: &str) -> Option<u8> {
    let digits = text.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// GPT-2's printable character for a byte.
pub(super) fn character_of(byte: u8) -> char {
    let number = match byte {
        0..=0x20 => byte,
        0x7f..=0xa0 => byte - 0x7f + 0x21,
        0xad => 0x43,
        _ => return byte.into(),
    };
    char::from_u32(0x100 + u32::from(number)).unwrap_or_default()
}

/// Printable Latin-1 bytes stand for themselves, and the other 68 are numbered in order from U+0100.
fn byte_of(character: char) -> Option<u8> {
    match u32::from(character) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    }
}
