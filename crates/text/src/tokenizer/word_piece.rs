//! BERT's WordPiece, with a short cut for plain ASCII.
//!
//! The `tokenizers` pipeline tracks the origin of every byte and makes a string of every word, which takes
//! longer than a GPU takes to embed the text.

use serde_json::{Map, Value, json};
use tokenizers::Token;

use super::Pipeline;
use super::from_json::Steps;
use super::model::Model;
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
        let mut vocabulary = Vocabulary::with_capacity(tokens.size_hint().0);
        for (id, text) in tokens {
            vocabulary.insert(id, text)?;
        }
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
    fn spell(&self, word: &str, scratch: &mut String, ids: &mut Vec<u32>) -> bool {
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

/// BERT's steps around the model, without a post-processor.
pub(super) fn steps(lowercase: bool, strip_accents: Option<bool>) -> Steps {
    Steps {
        normalizer: json!({
            "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true,
            "lowercase": lowercase, "strip_accents": strip_accents,
        }),
        pre_tokenizer: json!({"type": "BertPreTokenizer"}),
        decoder: json!({"type": "WordPiece", "prefix": CONTINUES, "cleanup": true}),
        ..Steps::default()
    }
}

/// As in transformers, tokenizer_config.json has the last word on BERT's normalizer.
pub(super) fn configure(normalizer: &mut Value, config: &Map<String, Value>) {
    if normalizer["type"] != "BertNormalizer" {
        return;
    }
    for (key, field) in [
        ("do_lower_case", "lowercase"),
        ("strip_accents", "strip_accents"),
        ("tokenize_chinese_chars", "handle_chinese_chars"),
    ] {
        if let Some(wanted) = config.get(key).and_then(Value::as_bool) {
            normalizer[field] = wanted.into();
        }
    }
}

/// What is needed to tokenize printable ASCII exactly as a BERT pipeline does.
pub(super) struct ShortCut {
    pub(super) lowercase: bool,
    /// The first byte of each added token.
    openers: Vec<u8>,
}

impl ShortCut {
    /// `None` unless the pipeline treats each stretch between spaces by itself, in BERT's way.
    pub(super) fn of(pipeline: &Pipeline, steps: &Steps) -> Option<Self> {
        let added = pipeline.get_added_vocabulary().get_added_tokens_decoder();
        let is_bert = steps.normalizer["type"] == "BertNormalizer"
            && steps.pre_tokenizer["type"] == "BertPreTokenizer"
            && added.values().all(|token| !token.normalized && !token.content.contains(char::is_whitespace));
        let mut openers: Vec<_> = added.values().filter_map(|token| token.content.bytes().next()).collect();
        openers.sort_unstable();
        openers.dedup();
        (is_bert && matches!(pipeline.get_model(), Model::WordPiece(_)))
            .then(|| Self { lowercase: steps.normalizer["lowercase"] == true, openers })
    }

    /// The ids of `text`. Each stretch that is not plain goes through `pipeline`.
    pub(super) fn encode<E>(
        &self,
        model: &WordPiece,
        text: &str,
        pipeline: impl Fn(&str, &mut Vec<u32>) -> Result<(), E>,
    ) -> Result<Vec<u32>, E> {
        let (mut ids, mut plain, mut scratch) =
            (Vec::with_capacity(text.len() / 4), String::new(), String::new());
        for stretch in text.split([' ', '\n', '\r', '\t']) {
            if !stretch.bytes().all(|byte| byte.is_ascii_graphic() && !self.openers.contains(&byte)) {
                pipeline(stretch, &mut ids)?;
                continue;
            }
            stretch.clone_into(&mut plain);
            if self.lowercase {
                plain.make_ascii_lowercase();
            }
            // Each punctuation mark is a word.
            let mut rest = plain.as_str();
            while !rest.is_empty() {
                let len = rest.bytes().position(|byte| byte.is_ascii_punctuation()).unwrap_or(rest.len());
                let (word, after) = rest.split_at(len.max(1));
                model.spell(word, &mut scratch, &mut ids);
                rest = after;
            }
        }
        Ok(ids)
    }
}
