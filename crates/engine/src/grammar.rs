//! Holds a reply to a grammar, by llguidance.

use std::fmt::Display;
use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};
use surefoot_core::{Bytes, Error, ErrorKind, Result};
use surefoot_models::Tokenizer;

use crate::scheduler::Guide;

/// The most bytes of a schema or a grammar.
const LARGEST_GRAMMAR: usize = 500_000;

/// What may stand between two parts of a JSON value. With no bound, a weak model writes blanks for ever.
const JSON_BLANKS: &str = r"\x20|\n[\x20\t]{0,32}";

/// What a reply must match.
#[derive(Clone, Debug)]
pub enum Grammar {
    /// A value that this JSON Schema accepts.
    Json(String),
    /// Rules in llguidance's form of Lark, for what follows any thinking.
    Lark(String, Option<Thinking>),
}

/// The tokens around a model's thinking, which no grammar constrains.
#[derive(Clone, Copy, Debug)]
pub struct Thinking {
    /// The token with which a reply may begin to think. `None` if the prompt has begun already.
    pub open: Option<u32>,
    /// The token that ends it.
    pub close: u32,
}

impl Grammar {
    /// A Lark expression for the values of `schema`. Unless it `is_strict`, keywords that cannot be
    /// enforced are passed over.
    pub fn json_rule(schema: &Value, is_strict: bool) -> Result<String> {
        let mut schema = match schema {
            Value::Object(_) => schema.clone(),
            Value::Bool(true) => json!({}),
            _ => return Err(unusable("the schema is not a JSON object")),
        };
        schema["x-guidance"] = json!({ "whitespace_pattern": JSON_BLANKS, "lenient": !is_strict });
        Ok(format!("%json {schema}"))
    }

    /// Its rules. This finds the faults that need no model to be found.
    pub(crate) fn lark(&self) -> Result<String> {
        let (Self::Json(text) | Self::Lark(text, _)) = self;
        if text.len() > LARGEST_GRAMMAR {
            return Err(unusable(format!(
                "it is larger than the limit of {}",
                Bytes(LARGEST_GRAMMAR as u64)
            )));
        }
        let Self::Json(_) = self else { return Ok(text.clone()) };
        let schema = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| unusable(format!("it is not JSON ({error})")))?;
        // SentencePiece starts a text with a space.
        Ok(format!("start: \" \"? value\nvalue: {}", Self::json_rule(&schema, true)?))
    }
}

fn unusable(why: impl Display) -> Error {
    let text = why.to_string();
    // Of llguidance's later lines, only the verdict on a regular expression is of use to a schema's author.
    let first = text.lines().next().unwrap_or_default();
    let first =
        first.strip_prefix("at ").and_then(|rest| rest.split_once("): ")).map_or(first, |(_, why)| why);
    let why = match text.lines().find_map(|line| line.trim().strip_prefix("error: ")) {
        Some(fault) => format!("a pattern cannot be used: {fault}"),
        None if first.starts_with("NoExtension") => "no token of this model's leads to a value of it".into(),
        None => first.into(),
    };
    Error::new(ErrorKind::Input, "cannot enforce the JSON Schema", why, "Correct the schema, or simplify it.")
}

/// A vocabulary, indexed for matching. It takes a moment to make, so a model makes it on first use.
pub(crate) struct Vocabulary {
    factory: ParserFactory,
    width: usize,
}

impl Vocabulary {
    pub fn new(tokenizer: &Tokenizer, width: usize, end_tokens: &[u32]) -> Result<Self> {
        if cfg!(target_family = "wasm") {
            let (what, why) = ("cannot enforce a grammar", "that needs a clock, and WebAssembly has none");
            return Err(Error::new(ErrorKind::Usage, what, why, "Leave the setting out."));
        }
        let special =
            |token: u32| [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<[{token}]>").as_bytes()].concat();
        // One more token stands for every way to end, since a model may have several end tokens or none.
        let spell = |token: u32| {
            let ends = token as usize == width || end_tokens.contains(&token);
            if ends || tokenizer.is_special(token) { special(token) } else { tokenizer.bytes(token) }
        };
        let words: Vec<_> = (0..=width as u32).map(spell).collect();
        let factory = std::panic::catch_unwind(|| {
            let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, width as u32), &words);
            let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
            ParserFactory::new_simple(&environment).ok()
        });
        let mut factory = factory.ok().flatten().ok_or_else(|| {
            let (what, why) = ("cannot enforce a grammar", "this model's vocabulary cannot be indexed");
            Error::new(ErrorKind::Model, what, why, "Use another model.")
        })?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { factory, width })
    }

    /// A guide for one reply, which `end_tokens` may end wherever the grammar is satisfied.
    pub fn guide(&self, grammar: &Grammar, end_tokens: &[u32]) -> Result<Box<dyn Guide>> {
        let matcher = Matcher::new(self.factory.create_parser(TopLevelGrammar::from_lark(grammar.lark()?)));
        matcher.get_error().map_or(Ok(()), |why| Err(unusable(why)))?;
        let end_tokens = end_tokens.iter().copied().filter(|&token| (token as usize) < self.width).collect();
        let thinking = if let Grammar::Lark(_, thinking) = grammar { *thinking } else { None };
        let mask = vec![0; self.width.div_ceil(32)];
        let mut guide = Matching { matcher, mask, width: self.width, end_tokens, thinking };
        match thinking {
            Some(Thinking { open: None, .. }) => guide.free(),
            _ if guide.constrain()? => return Err(unusable("this model's tokens cannot begin a match")),
            Some(Thinking { open: Some(open), .. }) => set(&mut guide.mask, open, true),
            None => {}
        }
        Ok(Box::new(guide))
    }
}

struct Matching {
    matcher: Matcher,
    mask: Vec<u32>,
    width: usize,
    end_tokens: Vec<u32>,
    /// `None` once the time for thinking is over.
    thinking: Option<Thinking>,
}

/// Does nothing for a token that the mask has no bit for.
fn set(mask: &mut [u32], token: u32, is_allowed: bool) {
    if let Some(word) = mask.get_mut(token as usize / 32) {
        *word = *word & !(1 << (token % 32)) | u32::from(is_allowed) << (token % 32);
    }
}

impl Matching {
    /// Allows all but an end.
    fn free(&mut self) {
        self.mask.fill(u32::MAX);
        (self.width as u32..self.width as u32 + 32).for_each(|token| set(&mut self.mask, token, false));
        self.end_tokens.iter().for_each(|&token| set(&mut self.mask, token, false));
    }

    /// Allows what the grammar does. Returns whether that is nothing but an end.
    fn constrain(&mut self) -> Result<bool> {
        let allowed = self.matcher.compute_mask_or_eos().map_err(unusable)?;
        self.mask.iter_mut().zip(allowed.as_slice()).for_each(|(word, allowed)| *word = *allowed);
        set(&mut self.mask, self.width as u32, false);
        let is_complete = self.mask.iter().all(|&word| word == 0);
        let may_end = allowed.is_allowed(self.width as u32);
        self.end_tokens.iter().for_each(|&token| set(&mut self.mask, token, may_end));
        Ok(is_complete)
    }
}

impl Guide for Matching {
    fn mask(&self) -> &[u32] {
        &self.mask
    }

    fn accept(&mut self, token: u32) -> Result<bool> {
        match self.thinking.take() {
            Some(Thinking { open: None, close }) if token == close => {}
            Some(Thinking { open, close }) if open.is_none_or(|open| token == open) => {
                self.thinking = Some(Thinking { open: None, close });
                self.free();
                return Ok(false);
            }
            _ => self.matcher.consume_token(token).map_err(unusable)?,
        }
        self.constrain()
    }
}
