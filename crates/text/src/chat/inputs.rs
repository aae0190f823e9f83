//! The input of a model that embeds or ranks through a chat template, as sentence-transformers makes it.

use serde_json::json;
use surefoot_core::{Error, ErrorKind, Result};

use super::marks::{Marks, Reach, Rendered};
use crate::{ChatOptions, ChatTemplate, Encoded, Tokenizer};

/// Words that no template has by chance: a prompt, a query and a text.
const PROBES: [&str; 3] = ["Zq1prompt", "Zq2query", "Zq3text"];

/// A template and a tokenizer. No name of a special token in a prompt or a text becomes that token.
pub struct InputFormat {
    template: ChatTemplate,
    tokenizer: Tokenizer,
    marks: Marks,
    takes_prompt: bool,
}

impl InputFormat {
    /// Refuses a template that would leave out a text, or with `is_pair`, the query.
    pub fn new(source: &str, tokenizer: Tokenizer, is_pair: bool) -> Result<Self> {
        let template = ChatTemplate::from_bytes(source.as_bytes())?;
        let [prompt, query, text] = PROBES;
        let sample = |prompt| render(&template, prompt, is_pair.then_some(query), text);
        let plain = sample("")?;
        if !plain.contains(text) || is_pair && !plain.contains(query) {
            let roles = if is_pair { "roles query and document" } else { "role user" };
            let (why, fix) =
                (format!("it leaves out the {roles}"), "Save the model with one that writes them.");
            return Err(Error::new(ErrorKind::Model, "cannot use the model's chat template", why, fix));
        }
        let takes_prompt = sample(prompt).is_ok_and(|written| written.contains(prompt));
        Ok(Self {
            marks: Marks::new(&tokenizer, &(template.literals() + &plain))?,
            template,
            tokenizer,
            takes_prompt,
        })
    }

    /// Refuses a prompt that the template would leave out.
    pub fn check_prompt(&self, prompt: &str) -> Result<()> {
        if prompt.is_empty() || self.takes_prompt {
            return Ok(());
        }
        let (why, fix) = ("this model's template has no place for it", "Leave it out, or give an empty one.");
        Err(Error::new(ErrorKind::Usage, "cannot use a prompt or an instruction", why, fix))
    }

    /// At most `limit` tokens. A longer input loses its end, but for what the template writes after the text.
    pub fn encode(&self, prompt: &str, query: Option<&str>, text: &str, limit: usize) -> Result<Encoded> {
        let needed = |text| self.tokenizer.needed(text, limit, false);
        let (read_query, read_text) = (query.map(needed).transpose()?, needed(text)?);
        let mut ids = self.ids(prompt, read_query, read_text)?;
        let bytes = |query: Option<&str>, text: &str| query.map_or(0, str::len) + text.len();
        let (read, all) = (bytes(read_query, read_text), bytes(query, text));
        let unread = ((all - read) as f64 * ids.len() as f64 / read.max(1) as f64).ceil() as usize;
        let dropped = ids.len().saturating_sub(limit) + unread;
        if ids.len() > limit {
            let closing = self.closing(prompt, query.is_some())?;
            let closing = &closing[closing.len().saturating_sub(limit)..];
            ids.splice(limit - closing.len().., closing.iter().copied());
        }
        Ok(Encoded { ids, dropped, is_estimate: all > read, ..Encoded::default() })
    }

    /// The tokens with which an input ends, whatever its texts.
    fn closing(&self, prompt: &str, is_pair: bool) -> Result<Vec<u32>> {
        let [one, other] = ["0", "1 2 3 4"].map(|text| self.ids(prompt, is_pair.then_some(text), text));
        let (mut one, other) = (one?, other?);
        let shared = one.iter().rev().zip(other.iter().rev()).take_while(|(one, other)| one == other).count();
        Ok(one.split_off(one.len() - shared))
    }

    fn ids(&self, prompt: &str, query: Option<&str>, text: &str) -> Result<Vec<u32>> {
        let tag = |text| self.marks.tag(text, Reach::Starts);
        let output = render(&self.template, &tag(prompt), query.map(tag).as_deref(), &tag(text))?;
        self.marks.encode(&self.tokenizer, &Rendered::new(output, &[]).0)
    }
}

fn render(template: &ChatTemplate, prompt: &str, query: Option<&str>, text: &str) -> Result<String> {
    let turns = [
        Some(("system", prompt)).filter(|_| !prompt.is_empty()),
        query.map(|query| ("query", query)),
        Some((if query.is_some() { "document" } else { "user" }, text)),
    ];
    let messages =
        turns.into_iter().flatten().map(|(role, content)| json!({"role": role, "content": content}));
    template.render(
        &Vec::from_iter(messages),
        &ChatOptions { generation_prompt: false, ..ChatOptions::default() },
    )
}
