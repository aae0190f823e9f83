//! BERT's WordPiece.

use serde_json::Value;
use tokenizers::Token;

use super::vocabulary::Vocabulary;

/// Marks a piece that does not start its word.
pub(super) const CONTINUES: &str = "##";
/// BERT's own limit on the characters in a word.
pub(super) const LONGEST_WORD: usize = 100;

pub(super) struct WordPiece {
    pub(super) vocabulary: Vocabulary,
    /// Stands for a whole word that is too long or cannot be spelt.
    pub(super) unknown: u32,
}

impl WordPiece {
    /// `None` if the model in a tokenizer.json is not WordPiece with BERT's settings.
    pub(super) fn from_json(model: &Value) -> Option<Result<Self, String>> {
        let usual = model["continuing_subword_prefix"] == CONTINUES
            && model["max_input_chars_per_word"] == LONGEST_WORD;
        let tokens = model["vocab"].as_object().filter(|_| usual)?;
        let id = |id: &Value| id.as_u64().and_then(|id| id.try_into().ok()).unwrap_or(u32::MAX);
        let tokens = tokens.iter().map(|(text, number)| (id(number), text.as_str()));
        Some(Self::new(tokens, model["unk_token"].as_str().unwrap_or_default()))
    }

    pub(super) fn new<'a>(
        tokens: impl Iterator<Item = (u32, &'a str)>,
        unknown: &str,
    ) -> Result<Self, String> {
        let vocabulary = Vocabulary::of(tokens)?;
        let unknown = vocabulary.id(unknown).ok_or("it has no token for unknown words")?;
        Ok(Self { vocabulary, unknown })
    }

    pub(super) fn tokenize(&self, word: &str) -> Vec<Token> {
        let mut ids = Vec::new();
        let spelt = self.spell(word, &mut String::new(), &mut ids);
        let mut end = 0;
        let token = |id| {
            let (text, start) = (self.vocabulary.text(id).unwrap_or_default(), end);
            end = if spelt {
                start + text.len() - if start > 0 { CONTINUES.len() } else { 0 }
            } else {
                word.len()
            };
            Token::new(id, text.to_owned(), (start, end))
        };
        ids.into_iter().map(token).collect()
    }

    /// Appends the longest piece that fits, again and again. Returns false if the word is unknown.
    pub(super) fn spell(&self, word: &str, scratch: &mut String, ids: &mut Vec<u32>) -> bool {
        let (before, mut done) = (ids.len(), 0);
        let too_long = word.len() > LONGEST_WORD && word.chars().count() > LONGEST_WORD;
        while done < word.len() {
            let mark = if done == 0 { "" } else { CONTINUES };
            scratch.clear();
            scratch.extend([mark, &word[done..]]);
            let mut ends = (mark.len() + 1..=scratch.len()).rev().take_while(|_| !too_long);
            let Some((id, end)) = ends.find_map(|end| Some((self.vocabulary.id(scratch.get(..end)?)?, end)))
            else {
                ids.truncate(before);
                ids.push(self.unknown);
                return false;
            };
            ids.push(id);
            done += end - mark.len();
        }
        true
    }
}
