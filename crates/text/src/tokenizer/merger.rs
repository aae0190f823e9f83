//! Byte-pair merging, by a list of merges or by SentencePiece's scores.
//!
//! The `tokenizers` crate cannot merge by scores, and its BPE keeps several heap strings for each token
//! and each merge, which makes loading the largest part of the time to a first token.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use ahash::AHashMap;
use tokenizers::Token;

use super::vocabulary::Vocabulary;

/// Which neighbours merge, and which of them first.
pub(super) enum Rule {
    /// For a pair of ids, its place in the list of merges and the id that it becomes.
    Ranks(AHashMap<(u32, u32), (u32, u32)>),
    /// Any pair that spells a token, the highest score first.
    Scores(Vec<f32>),
}

impl Rule {
    pub(super) fn ranks<'a>(
        vocabulary: &Vocabulary,
        merges: impl ExactSizeIterator<Item = Result<(&'a str, &'a str), String>>,
    ) -> Result<Self, String> {
        let mut ranks = AHashMap::with_capacity(merges.len());
        let mut joined = String::new();
        for (rank, merge) in merges.enumerate() {
            let (left, right) = merge?;
            joined.clear();
            joined.extend([left, right]);
            let id = |text| {
                vocabulary.id(text).ok_or_else(|| format!("merge {rank} needs {text:?}, which is no token"))
            };
            ranks.insert((id(left)?, id(right)?), (rank as u32, id(&joined)?));
        }
        Ok(Self::Ranks(ranks))
    }
}

/// The halves of a merge written as "left right".
pub(super) fn halves(merge: &str) -> Result<(&str, &str), String> {
    merge.split_once(' ').ok_or_else(|| format!("the merge {merge:?} has only one half"))
}

pub(super) struct Merger {
    pub(super) vocabulary: Vocabulary,
    pub(super) rule: Rule,
    /// A word that is a token is taken whole, even if no merges lead to it.
    pub(super) whole_words: bool,
    /// A character that is no token is spelt with the tokens `<0x00>` to `<0xFF>`.
    pub(super) byte_fallback: bool,
    /// Stands for a character that cannot be spelt.
    pub(super) unknown: Option<u32>,
    /// One unknown token stands for a whole run of such characters.
    pub(super) fuse_unknown: bool,
}

/// A stretch of a word, in a list linked by index. One that was merged into its neighbour is empty.
#[derive(Clone, Copy)]
struct Symbol {
    id: Option<u32>,
    start: usize,
    end: usize,
    previous: usize,
    next: usize,
}

impl Merger {
    pub(super) fn tokenize(&self, word: &str) -> Vec<Token> {
        let token = |id, start, end| {
            Token::new(id, self.vocabulary.text(id).unwrap_or_default().to_owned(), (start, end))
        };
        if let Some(id) = self.whole_words.then(|| self.vocabulary.id(word)).flatten() {
            return vec![token(id, 0, word.len())];
        }
        let mut symbols = self.characters(word);
        self.merge(word, &mut symbols);
        let mut tokens: Vec<Token> = Vec::new();
        for Symbol { id, start, end, .. } in symbols.into_iter().filter(|symbol| symbol.start < symbol.end) {
            if let Some(id) = id {
                tokens.push(token(id, start, end));
            } else if let Some(bytes) = self.bytes(&word[start..end]) {
                tokens.extend(bytes.into_iter().map(|id| token(id, start, end)));
            } else if let Some(unknown) = self.unknown {
                match tokens.last_mut() {
                    Some(last) if self.fuse_unknown && last.id == unknown => last.offsets.1 = end,
                    _ => tokens.push(token(unknown, start, end)),
                }
            }
        }
        tokens
    }

    /// Whether merging the characters of a token arrives at that token.
    pub(super) fn reaches(&self, id: u32) -> bool {
        let Some(word) = self.vocabulary.text(id) else { return true };
        let mut symbols = self.characters(word);
        self.merge(word, &mut symbols);
        symbols.first().is_some_and(|symbol| symbol.id == Some(id))
    }

    fn characters(&self, word: &str) -> Vec<Symbol> {
        let mut symbols: Vec<Symbol> = Vec::with_capacity(word.len());
        let mut left_out = false;
        for (start, character) in word.char_indices() {
            let end = start + character.len_utf8();
            let id = self.vocabulary.id(&word[start..end]);
            if id.is_none() && self.unknown.is_none() && self.bytes(&word[start..end]).is_none() {
                left_out = true;
                continue;
            }
            let index = symbols.len();
            symbols.push(Symbol { id, start, end, previous: index.wrapping_sub(1), next: index + 1 });
        }
        if left_out {
            tracing::warn!("a character of the text is left out: this model's vocabulary cannot spell it");
        }
        symbols
    }

    fn bytes(&self, text: &str) -> Option<Vec<u32>> {
        let id = |byte| self.vocabulary.id(&format!("<0x{byte:02X}>"));
        self.byte_fallback.then(|| text.bytes().map(id).collect())?
    }

    /// The rank of merging symbol `left` with the next (the lowest goes first), and the resulting id.
    fn candidate(&self, word: &str, symbols: &[Symbol], left: usize) -> Option<(u32, u32)> {
        let left = symbols.get(left).filter(|symbol| symbol.start < symbol.end)?;
        let right = symbols.get(left.next)?;
        match &self.rule {
            Rule::Ranks(ranks) => ranks.get(&(left.id?, right.id?)).copied(),
            Rule::Scores(scores) => {
                let id = self.vocabulary.id(&word[left.start..right.end])?;
                // Adding zero makes -0 into +0. The bits are then ordered from the highest score down.
                let bits = (scores.get(id as usize)? + 0.0).to_bits();
                Some((if bits >> 31 == 0 { i32::MAX as u32 - bits } else { bits }, id))
            }
        }
    }

    fn merge(&self, word: &str, symbols: &mut [Symbol]) {
        let entry = |symbols: &[Symbol], left| {
            self.candidate(word, symbols, left).map(|(rank, id)| Reverse((rank, left, id)))
        };
        let mut queue: BinaryHeap<_> = (0..symbols.len()).filter_map(|left| entry(symbols, left)).collect();
        while let Some(Reverse((rank, left, id))) = queue.pop() {
            if self.candidate(word, symbols, left) != Some((rank, id)) {
                continue;
            }
            let right = symbols[left].next;
            let Symbol { start, end, next, .. } = symbols[right];
            symbols[right].end = start;
            symbols[left] = Symbol { id: Some(id), end, next, ..symbols[left] };
            if let Some(next) = symbols.get_mut(next) {
                next.previous = left;
            }
            queue.extend([symbols[left].previous, left].into_iter().filter_map(|left| entry(symbols, left)));
        }
    }
}
