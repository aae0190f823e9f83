//! Holds a reply to a grammar, by llguidance.

mod calls;
mod lark;
mod limits;
mod shape;
mod strings;
#[cfg(all(test, feature = "templates"))]
mod style_tests;
#[cfg(test)]
mod tests;
mod values;

use std::fmt::Display;
use std::sync::Arc;

use crate::Tokenizer;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use surefoot_core::{Error, ErrorKind, Result};

pub use self::calls::ToolShape;
pub use self::shape::Shape;

/// Room for the rules around a reply's schemas.
const OWN_RULES_BYTES: usize = 4_000_000;

/// llguidance compiles by recursion, through references too, and gives up after so many schemas.
const MOST_LEVELS: usize = 50_000;
/// The stack that it needs besides, and for each level. Pages that are not reached cost nothing.
const STACK_BYTES: usize = 16 << 20;
const LEVEL_BYTES: usize = 12 << 10;

/// Reads the text of a JSON Schema.
pub fn parse_schema(text: &str) -> Result<serde_json::Value> {
    if text.len() > limits::MOST_BYTES {
        return Err(limits::too_large());
    }
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| unusable(format!("it is not JSON ({error})")))
}

/// The rules for nothing but a value of the JSON Schema in `text`.
pub fn json_alone(text: &str) -> Result<String> {
    let rules = Shape { schema: Some(&parse_schema(text)?), ..Shape::default() }.rules()?;
    rules.ok_or_else(|| unusable("it has no rules"))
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
pub struct Vocabulary {
    factory: ParserFactory,
    width: usize,
}

impl Vocabulary {
    /// The special tokens that are `shown` match as their names, so a grammar need not know how a mark is written.
    pub fn new(tokenizer: &Tokenizer, width: usize, end_tokens: &[u32], shown: &[u32]) -> Result<Self> {
        if cfg!(target_family = "wasm") {
            let (what, why) = ("cannot enforce a grammar", "that needs a clock, and WebAssembly has none");
            return Err(Error::new(ErrorKind::Usage, what, why, "Leave the setting out."));
        }
        let special =
            |token: u32| [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<[{token}]>").as_bytes()].concat();
        // One more token stands for every way to end, since a model may have several end tokens or none.
        let spell = |token: u32| match token {
            _ if token as usize == width || end_tokens.contains(&token) => special(token),
            _ if shown.contains(&token) => tokenizer.name(token).unwrap_or_default().into_bytes(),
            _ if tokenizer.is_special(token) => special(token),
            _ => tokenizer.bytes(token),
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

    /// Compiles the rules of a [`Shape`].
    pub fn compile(&self, rules: &str) -> Result<Grammar> {
        if rules.len() > limits::MOST_BYTES + OWN_RULES_BYTES {
            return Err(limits::too_large());
        }
        let references = rules.matches("\"$ref\"").count() * limits::DEEPEST_NESTING;
        let levels = (references + rules.lines().count()).min(MOST_LEVELS);
        let builder = std::thread::Builder::new().stack_size(STACK_BYTES + levels * LEVEL_BYTES);
        let compile = || Matcher::new(self.factory.create_parser(TopLevelGrammar::from_lark(rules.into())));
        let matcher = std::thread::scope(|scope| {
            let thread = builder.name("surefoot-grammar".into()).spawn_scoped(scope, compile);
            let thread =
                thread.map_err(|error| unusable(format!("no thread can start to compile it ({error})")))?;
            thread.join().map_err(|_| unusable("it cannot be compiled"))
        })?;
        matcher.get_error().map_or(Ok(Grammar { matcher, width: self.width }), |why| Err(unusable(why)))
    }
}

/// What a reply must match, ready for any number of one model's replies.
pub struct Grammar {
    matcher: Matcher,
    width: usize,
}

impl Grammar {
    /// A guide for one reply, which `end_tokens` may end wherever the grammar is satisfied.
    pub fn guide(&self, end_tokens: &[u32]) -> Result<Matching> {
        let end_tokens = end_tokens.iter().copied().filter(|&token| (token as usize) < self.width).collect();
        let mask = vec![0; self.width.div_ceil(32)];
        let mut guide = Matching { matcher: self.matcher.deep_clone(), mask, width: self.width, end_tokens };
        if guide.constrain()? {
            return Err(unusable("this model's tokens cannot begin a match"));
        }
        Ok(guide)
    }
}

/// One reply's way through a grammar.
#[derive(Clone)]
pub struct Matching {
    matcher: Matcher,
    mask: Vec<u32>,
    width: usize,
    end_tokens: Vec<u32>,
}

/// Does nothing for a token that the mask has no bit for.
fn set(mask: &mut [u32], token: u32, is_allowed: bool) {
    if let Some(word) = mask.get_mut(token as usize / 32) {
        *word = *word & !(1 << (token % 32)) | u32::from(is_allowed) << (token % 32);
    }
}

impl Matching {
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

    /// A bit for each token that may come next.
    pub fn mask(&self) -> &[u32] {
        &self.mask
    }

    /// Moves past `token`, and returns whether nothing may follow it.
    pub fn accept(&mut self, token: u32) -> Result<bool> {
        self.pass(token)?;
        self.constrain()
    }

    /// Moves past a token that another will follow, and leaves the mask as it is.
    pub fn pass(&mut self, token: u32) -> Result<()> {
        self.matcher.consume_token(token).map_err(unusable)
    }
}
