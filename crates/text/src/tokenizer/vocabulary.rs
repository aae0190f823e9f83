//! The tokens' texts in one allocation, found by id or by text.

use std::ops::Range;

use ahash::RandomState;
use hashbrown::HashTable;

/// No model has more tokens. Gemma 3 has 262,208.
pub(super) const MOST_TOKENS: usize = 1 << 21;

#[derive(Default)]
pub(super) struct Vocabulary {
    texts: String,
    /// Empty for an id that no token has.
    spans: Vec<Range<u32>>,
    ids: HashTable<u32>,
    hasher: RandomState,
}

impl Vocabulary {
    pub(super) fn with_capacity(tokens: usize) -> Self {
        let tokens = tokens.min(MOST_TOKENS);
        Self { spans: Vec::with_capacity(tokens), ids: HashTable::with_capacity(tokens), ..Self::default() }
    }

    /// Of tokens with their ids.
    pub(super) fn of<T: AsRef<str>>(mut tokens: impl Iterator<Item = (u32, T)>) -> Result<Self, String> {
        let mut vocabulary = Self::with_capacity(tokens.size_hint().0);
        tokens.try_for_each(|(id, text)| vocabulary.insert(id, text.as_ref())).and(Ok(vocabulary))
    }

    /// Of two tokens with one text, the later is the one that [`Self::id`] finds.
    pub(super) fn insert(&mut self, id: u32, text: &str) -> Result<(), String> {
        let (index, start) = (id as usize, self.texts.len() as u32);
        if index >= MOST_TOKENS {
            return Err(format!("it has a token with the id {id}, and the limit is {MOST_TOKENS}"));
        }
        if let Some(other) = self.text(id) {
            return Err(format!("the tokens {other:?} and {text:?} both have the id {id}"));
        }
        if index >= self.spans.len() {
            self.spans.resize(index + 1, 0..0);
        }
        self.texts.push_str(text);
        self.spans[index] = start..self.texts.len() as u32;
        if !text.is_empty() {
            let Self { texts, spans, ids, hasher } = self;
            let text_of = |id: &u32| cut(texts, &spans[*id as usize]);
            ids.entry(hasher.hash_one(text), |id| text_of(id) == text, |id| hasher.hash_one(text_of(id)))
                .insert(id);
        }
        Ok(())
    }

    pub(super) fn id(&self, text: &str) -> Option<u32> {
        let same = |id: &u32| cut(&self.texts, &self.spans[*id as usize]) == text;
        self.ids.find(self.hasher.hash_one(text), same).copied()
    }

    pub(super) fn text(&self, id: u32) -> Option<&str> {
        self.spans.get(id as usize).filter(|span| !span.is_empty()).map(|span| cut(&self.texts, span))
    }

    /// One more than the largest id.
    pub(super) fn len(&self) -> usize {
        self.spans.len()
    }
}

fn cut<'a>(texts: &'a str, span: &Range<u32>) -> &'a str {
    &texts[span.start as usize..span.end as usize]
}
