//! Images in a conversation.
//!
//! A template is given an image as a part of a message's content, as under transformers, and writes a *mark* for it.
//! In a role whose parts it would drop or refuse, the text itself gets what the template writes for a user's image.
//! Each mark in the output then gives way to its image's *expansion*, which has the tokens that the model needs.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use serde_json::{Map, Value, json};
use surefoot_core::{Error, ErrorKind, Result, setting};
use surefoot_images::Image;

use super::marks::{IMAGE, Rendered};
use super::message::{Placed, Spelling};
use super::probe::{probe, simple_tool};
use super::{ChatFormat, Message};
use crate::tokenizer::too_long;
use crate::{ChatOptions, ChatTemplate};

/// The most images in a conversation. An agent sends all its screenshots again with every turn.
pub const MOST_IMAGES: usize = 1_000;

/// The most tokens that they may take together, even where they are only counted.
const MOST_IMAGE_TOKENS: usize = 1_000_000;

/// Images that take more than so many contexts are refused without an exact count.
const COUNTED_CONTEXTS: usize = 2;

/// How a template writes images.
pub(super) struct ImageLayout {
    /// What stands for one in a user's turn: the mark, and whatever the template puts around that.
    inline: String,
    /// The roles whose parts it writes.
    roles: Vec<&'static str>,
}

impl ImageLayout {
    /// `None` if it writes no `mark` even for a user's image.
    fn of(template: &ChatTemplate, mark: &str) -> Option<Self> {
        let (before, after) = (probe(1), probe(2));
        let parts = parts(&[&before, IMAGE, &after].concat());
        let (user, tool) = (json!({ "role": "user", "content": "Go on." }), simple_tool("Any."));
        let function = json!({ "name": tool["function"]["name"], "arguments": { "a": "b" } });
        let call = json!({ "id": "call00000", "type": "function", "function": function });
        let written = |role: &str| {
            let mut turn = json!({ "role": role, "content": parts });
            let messages = match role {
                "system" => vec![turn, user.clone()],
                "user" => vec![turn],
                "assistant" => vec![user.clone(), turn, user.clone()],
                _ => {
                    (turn["tool_call_id"], turn["name"]) = (call["id"].clone(), function["name"].clone());
                    vec![
                        user.clone(),
                        json!({ "role": "assistant", "content": "", "tool_calls": [call] }),
                        turn,
                    ]
                }
            };
            let tools = (role == "tool").then(|| vec![tool.clone()]);
            let text = template.render(&messages, &ChatOptions { tools, ..ChatOptions::default() }).ok()?;
            (text.contains(&before) && text.contains(&after) && text.matches(mark).count() == 1)
                .then_some(text)
        };
        let text = written("user")?;
        let between = text.split_once(&before).and_then(|(_, rest)| Some(rest.split_once(&after)?.0));
        let others = ["system", "assistant", "tool"].into_iter().filter(|role| written(role).is_some());
        Some(Self {
            inline: between.filter(|text| text.contains(mark)).unwrap_or(mark).into(),
            roles: others.chain(["user"]).collect(),
        })
    }
}

/// A content that has [`IMAGE`]s, as transformers gives it to a template.
fn parts(content: &str) -> Value {
    let piece = |(index, text): (usize, &str)| {
        let image = (index > 0).then(|| json!({ "type": "image" }));
        image.into_iter().chain((!text.is_empty()).then(|| json!({ "type": "text", "text": text })))
    };
    content.split(IMAGE).enumerate().flat_map(piece).collect()
}

/// The names in angle brackets that `text` has, which are an expansion's tokens.
fn names(text: &str) -> impl Iterator<Item = &str> {
    text.split_inclusive('>').filter_map(|piece| piece.rfind('<').map(|start| &piece[start..]))
}

pub(super) fn placed(messages: &[Message]) -> impl Iterator<Item = &Placed> {
    messages.iter().flat_map(|message| &message.images)
}

impl ChatFormat {
    /// Readies the images of `messages` for a [prompt](Self::prompt). `spell` gives an image's mark and its expansion,
    /// which may depend on nothing but its size. Nothing is decoded.
    pub fn spell_images(
        &self,
        messages: &mut [Message],
        context: usize,
        spell: impl Fn(&Image) -> Result<(String, String)>,
    ) -> Result<()> {
        let past_limit = |why| {
            let (what, fix) = ("cannot run the prompt", "Leave out the earlier images.");
            Err(Error::new(ErrorKind::ContextLength, what, why, fix))
        };
        let count = placed(messages).count();
        if count > MOST_IMAGES {
            return past_limit(format!("it has {count} images, and the limit is {MOST_IMAGES}"));
        }
        let most = context.saturating_mul(COUNTED_CONTEXTS).min(MOST_IMAGE_TOKENS);
        let (mut by_size, mut total) = (HashMap::new(), 0);
        for placed in messages.iter_mut().flat_map(|message| &mut message.images) {
            let size = (placed.image.width(), placed.image.height());
            let (tokens, spelling) = match by_size.remove(&size) {
                Some(known) => known,
                None => {
                    let (mark, expansion) = spell(&placed.image)?;
                    self.check_layout(&mark)?;
                    let tokens = names(&expansion).count();
                    (tokens, (total <= most).then(|| Arc::new(Spelling { mark, expansion })))
                }
            };
            (total, placed.spelling) = (total + tokens, Option::clone(&spelling));
            by_size.insert(size, (tokens, spelling));
        }
        match total {
            _ if total <= most => Ok(()),
            _ if total > context => Err(too_long(format_args!("about {total} tokens of images"), context)),
            _ => past_limit(format!(
                "its images take about {total} tokens, and the limit is {MOST_IMAGE_TOKENS}"
            )),
        }
    }

    fn check_layout(&self, mark: &str) -> Result<()> {
        match self.findings.image_layout.get_or_init(|| ImageLayout::of(&self.template, mark)) {
            Some(_) => Ok(()),
            None => Err(self.cannot_write(format!("it does not write {mark} for an image"))),
        }
    }

    fn cannot_write(&self, why: String) -> Error {
        let what = format!("{} cannot write this conversation", self.template.title());
        let fix = format!("Give a template that writes images with {}.", setting("chat_template").to("FILE"));
        Error::new(ErrorKind::Input, what, why, fix)
    }

    /// Writes the images of `message` into its `content`, unless the template takes them as parts.
    pub(super) fn inline_images(&self, message: &Message, content: &mut String) {
        let Some(Some(layout)) = self.findings.image_layout.get() else { return };
        let is_plain = message.thought.is_none() && message.calls.is_empty();
        if !(message.images.is_empty() || is_plain && layout.roles.contains(&message.role.as_str())) {
            *content = content.replace(IMAGE, &layout.inline);
        }
    }

    /// Makes parts of a content that still has images.
    pub(super) fn part_images(message: &Message, fields: &mut Map<String, Value>) {
        let content = fields.get_mut("content").filter(|_| !message.images.is_empty());
        if let Some(content) = content
            && let Some(text) = content.as_str().filter(|text| text.contains(IMAGE))
        {
            *content = parts(text);
        }
    }

    /// What the template wrote for `messages`, with each image's expansion in place of its mark.
    pub(super) fn expanded(&self, rendered: Rendered, messages: &[Message]) -> Result<Rendered> {
        let spellings: Option<Vec<_>> = placed(messages).map(|it| it.spelling.as_deref()).collect();
        let spellings =
            spellings.ok_or_else(|| Error::internal("cannot write an image", "it has no expansion"))?;
        let Some(Spelling { mark, .. }) = spellings.first() else { return Ok(rendered) };
        let places = rendered.untagged(mark);
        if places.len() != spellings.len() {
            let why = format!("it would write {} images, and there are {}", places.len(), spellings.len());
            return Err(self.cannot_write(why));
        }
        let expansions = spellings.iter().map(|it| it.expansion.as_str());
        let names = BTreeSet::from_iter(BTreeSet::from_iter(expansions.clone()).into_iter().flat_map(names));
        // No template writes these, so wherever they stand before the expansions do, they are a client's text.
        let unlisted = names.into_iter().filter_map(|name| Some((self.tokenizer.id(name)?, name)));
        let unlisted = unlisted.filter(|&(id, _)| !self.marks.has(id));
        Ok(rendered.replaced(mark.len(), places.into_iter().zip(expansions).collect(), unlisted))
    }
}

impl Message {
    /// Puts an [`IMAGE`] at each image's place, so that images stay with their text however turns are joined. Since
    /// they were placed, the content has lost `removed` bytes of its start.
    pub(super) fn embed_images(&mut self, removed: usize) {
        if self.images.is_empty() {
            return;
        }
        let (text, mut done) = (std::mem::take(&mut self.content), 0);
        for at in Vec::from_iter(self.images.iter().map(|it| it.at.saturating_sub(removed))) {
            let at = text.floor_char_boundary(at);
            self.content += &text[done..at];
            self.push_own(IMAGE);
            done = at;
        }
        self.content += &text[done..];
    }
}
