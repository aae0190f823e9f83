//! From an input to the tokens that the graph is given.

use std::borrow::Cow;

use surefoot_core::{Error, ErrorKind, Result, setting};
use surefoot_files::message::printable;
use surefoot_models::{Pooling, Task};
use surefoot_text::tokenizer::{EncodeOptions, Encoded};

use super::options::{INPUT_TYPES, Prefix};
use super::pack::Text;
use super::{EmbedOptions, Encoder, Token, TokenCount};
use crate::generation::Prompt;

/// What holds for every input of one call.
pub(super) struct Preparer<'a> {
    encoder: &'a Encoder,
    prompt: &'a str,
    /// Tokens at the start that are left out of the pooling.
    unpooled: usize,
    /// Comes before each text, as the first of a pair.
    query: Option<(&'a str, Encoded)>,
    options: EncodeOptions,
    truncate: bool,
    max_tokens_per_doc: usize,
}

impl Encoder {
    /// Whether `ids` have the special tokens around them that the model's tokenizer gives every text.
    pub fn is_framed(&self, ids: &[u32]) -> bool {
        self.tokenizer.is_framed(ids)
    }

    /// The model's prompt for texts of this type, if it lists one.
    fn prompt_for(&self, kind: &str) -> Result<Option<&str>> {
        let names = INPUT_TYPES.iter().find(|names| names.contains(&kind)).ok_or_else(|| {
            let what = format!("cannot use {}", setting("input_type").to(printable(kind)));
            let fix = format!("Give one of {}.", EmbedOptions::input_types().join(", "));
            Error::new(ErrorKind::Usage, what, "there is no such type", fix)
        })?;
        let prompts = &self.conventions.prompts;
        let named = |name: &str| prompts.iter().find(|(own, _)| own.eq_ignore_ascii_case(name));
        let listed = [kind].into_iter().chain(names.iter().copied()).filter_map(named);
        // sentence-transformers saves an empty "document" beside an author's "passage".
        Ok(listed.map(|(_, text)| text.as_str()).min_by_key(|text| text.is_empty()))
    }

    /// What `settings` put before each text.
    pub fn prompt<'a>(&'a self, settings: &'a EmbedOptions) -> Result<&'a str> {
        let prompts = &self.conventions.prompts;
        let typed = settings.input_type.as_deref().map_or(Ok(None), |kind| self.prompt_for(kind))?;
        match &settings.prompt {
            Prefix::Default => Ok(typed.unwrap_or(&self.conventions.default_prompt)),
            Prefix::Instruction(_) if self.format.is_none() => {
                let fix = "To put words before the text, give them as a prompt.";
                Err(Error::new(ErrorKind::Usage, "cannot use an instruction", "this model takes none", fix))
            }
            Prefix::Text(text) | Prefix::Instruction(text) => Ok(text),
            Prefix::Named(name) => prompts.get(name).map(String::as_str).ok_or_else(|| {
                let names: Vec<_> = prompts.keys().map(String::as_str).collect();
                let why = match names.is_empty() {
                    true => "this model names no prompts".to_owned(),
                    false => format!("this model's prompts are {}", printable(&names.join(", "))),
                };
                let fix = format!(
                    "If its documentation asks for a prefix such as \"query: \", give that as {}.",
                    setting("prompt")
                );
                Error::new(ErrorKind::Usage, format!("cannot use the prompt {name:?}"), why, fix)
            }),
        }
    }

    /// All the tokens of a text after its prompt, with their offsets in `text` itself. Those of the
    /// prompt, and special ones, have empty ranges.
    pub fn tokenize(&self, text: &str, settings: &EmbedOptions) -> Result<Vec<Token>> {
        let prompt = self.prompt(settings)?;
        let options = EncodeOptions { limit: None, offsets: true };
        if let Some(format) = self.format.as_ref().filter(|_| self.task == Task::Embed) {
            format.check_prompt(prompt)?;
            let own = self.tokenizer.encode_part(text, options)?;
            return Ok(located(format.encode(prompt, None, text, usize::MAX)?.ids, &own));
        }
        let Encoded { ids, offsets, .. } =
            self.tokenizer.encode_input(&joined(prompt, text), None, options)?;
        let in_text = |at: usize| at.saturating_sub(prompt.len());
        let ranges = offsets.iter().map(|range| in_text(range.start)..in_text(range.end));
        Ok(ids.into_iter().zip(ranges).map(|(id, range)| Token { id, range }).collect())
    }
}

/// The `ids` of a text in its template. The last of them that are the text's `own` have their ranges. A token that
/// joins an end of the text to the template counts as the template's.
fn located(ids: Vec<u32>, own: &Encoded) -> Vec<Token> {
    let mut tokens = Vec::from_iter(ids.iter().map(|&id| Token { id, range: 0..0 }));
    let len = own.ids.len();
    let parts = [0..len, 1..len, 0..len.saturating_sub(1), 1..len.saturating_sub(1)];
    let place = |part: std::ops::Range<usize>| {
        let wanted = own.ids.get(part.clone()).filter(|wanted| !wanted.is_empty())?;
        Some((ids.windows(wanted.len()).rposition(|window| window == wanted)?, part))
    };
    if let Some((at, part)) = parts.into_iter().find_map(place) {
        tokens[at..]
            .iter_mut()
            .zip(&own.offsets[part])
            .for_each(|(token, range)| token.range = range.clone());
    }
    tokens
}

fn joined<'a>(prompt: &str, text: &'a str) -> Cow<'a, str> {
    if prompt.is_empty() { text.into() } else { [prompt, text].concat().into() }
}

impl<'a> Preparer<'a> {
    pub fn new(encoder: &'a Encoder, query: Option<&'a str>, settings: &'a EmbedOptions) -> Result<Self> {
        let (prompt, tokenizer) = (encoder.prompt(settings)?, &encoder.tokenizer);
        let mut unpooled = 0;
        if let Some(format) = &encoder.format {
            format.check_prompt(prompt)?;
        } else if !encoder.conventions.pools_prompt && !prompt.is_empty() {
            // As sentence-transformers counts them: the prompt alone, less a special token that ends it.
            let ids = tokenizer.encode_input(prompt, None, EncodeOptions::default())?.ids;
            unpooled = ids.len() - usize::from(ids.last().is_some_and(|&last| tokenizer.is_special(last)));
        }
        let options = EncodeOptions { limit: Some(encoder.max_tokens()), offsets: false };
        let encode = |query| tokenizer.encode_part(&joined(prompt, query), options).map(|ids| (query, ids));
        let query = query.map(encode).transpose()?;
        let max_tokens_per_doc = settings.max_tokens_per_doc.unwrap_or(usize::MAX);
        Ok(Self {
            encoder,
            prompt,
            unpooled,
            query,
            options,
            truncate: settings.truncate,
            max_tokens_per_doc,
        })
    }

    /// The tokens of a text to rank, and how many more it had than the caller wants to be read.
    fn document(&self, text: &str) -> Result<(Encoded, usize)> {
        let mut document = self.encoder.tokenizer.encode_part(text, self.options)?;
        let Some(excess) = document.ids.len().checked_sub(self.max_tokens_per_doc) else {
            return Ok((document, 0));
        };
        document.ids.truncate(self.max_tokens_per_doc);
        let unread = std::mem::take(&mut document.dropped);
        Ok((document, excess + unread))
    }

    /// The same as text, for a template.
    fn document_start<'t>(&self, text: &'t str) -> Result<(&'t str, usize)> {
        let most = self.max_tokens_per_doc;
        if most >= self.encoder.max_tokens() {
            return Ok((text, 0));
        }
        let all =
            self.encoder.tokenizer.encode_part(text, EncodeOptions { offsets: true, ..self.options })?;
        let end = all.offsets.get(most).map_or(text.len(), |range| range.start);
        Ok((text.get(..end).unwrap_or(text), all.ids.len().saturating_sub(most) + all.dropped))
    }

    /// The text is `None` if it leaves nothing to pool.
    pub fn prepare(&self, index: usize, input: Prompt<'_>) -> Result<(TokenCount, Option<Text>)> {
        let (encoder, tokenizer, options) = (self.encoder, &self.encoder.tokenizer, self.options);
        let mut unwanted = 0;
        let (encoded, unpooled) = match (input, &self.query, &encoder.format) {
            (Prompt::Text(text), _, Some(format)) => {
                let start;
                let query = self.query.as_ref().map(|&(query, _)| query);
                (start, unwanted) = self.document_start(text)?;
                (format.encode(self.prompt, query, start, encoder.max_tokens())?, 0)
            }
            (Prompt::Text(text), None, _) => {
                (tokenizer.encode_input(&joined(self.prompt, text), None, options)?, self.unpooled)
            }
            (Prompt::Text(text), Some((_, query)), _) => {
                let document;
                (document, unwanted) = self.document(text)?;
                (tokenizer.frame(query, Some(&document), options)?, 0)
            }
            (Prompt::Tokens(ids), ..) => (Encoded { ids: ids.to_vec(), ..Encoded::default() }, 0),
            #[cfg(feature = "templates")]
            (Prompt::Chat(_), ..) => {
                let why = "an input is a conversation";
                return Err(Error::new(ErrorKind::Usage, "cannot embed", why, "Give its text."));
            }
        };
        let Encoded { ids, type_ids: mut segments, dropped, is_estimate, .. } = encoded;
        let count = TokenCount { used: ids.len(), dropped: dropped + unwanted, is_estimate };
        if ids.len() > encoder.max_tokens() || dropped > 0 && !self.truncate {
            return Err(Error::new(
                ErrorKind::ContextLength,
                format!("cannot take the text at index {index}"),
                format!("it has {count}, and the limit is {}", encoder.max_tokens()),
                "Split it into shorter texts, or allow truncation.",
            ));
        }
        // Checked here, since a step that is refused would fail the other callers' texts too.
        let vocabulary = encoder.placement.vocabulary;
        if let Some(id) = ids.iter().find(|&&id| id as usize >= vocabulary) {
            let why = format!("it has the token {id}, and this model's are below {vocabulary}");
            let what = format!("cannot take the text at index {index}");
            return Err(Error::new(ErrorKind::Input, what, why, "Use this model's own tokenizer."));
        }
        if segments.iter().any(|&segment| segment as usize >= encoder.segments) {
            // RoBERTa has one type, and transformers gives it none whatever its tokenizer says.
            segments.clear();
        }
        let wanted = if encoder.pooling == Pooling::Last { ids.len().saturating_sub(1) } else { unpooled };
        Ok((count, (unpooled < ids.len()).then_some(Text { index, ids, segments, wanted })))
    }
}
