//! The one request for replies, into which every API's is translated, and the one way of answering it.

mod blocks;
mod content;
mod conversation;
mod output;
pub mod sampling;
pub mod tools;

use std::borrow::Cow;
use std::sync::Arc;

use surefoot::{Message, Model, Options, Prompt, Refusal, Stream};

pub use self::blocks::{Block, Blocks, Change, Kind};
pub use self::content::{Content, Setting, read_image};
pub use self::conversation::{Conversation, seal, unseal};
pub use self::output::{Head, Started, Writer, new_id};
use crate::app::App;
use crate::error::{ApiError, Result};
use crate::fields::Input;
use crate::models::Offer;

/// What the replies follow.
pub enum Subject {
    Chat(Vec<Message>),
    /// Text or ids to continue as they are.
    Raw(Input),
}

/// An API's own names for the fields that the library's refusals are about.
#[derive(Clone, Copy)]
pub struct Names {
    /// The field that has the schema of the answer, if the request has one.
    pub schema: Option<&'static str>,
    /// The field that sets the level of thinking.
    pub effort: &'static str,
}

impl Names {
    pub fn blame(self, refusal: Refusal) -> ApiError {
        match refusal {
            Refusal::Field(mut fault) => {
                match fault.field.as_str() {
                    "reasoning_effort" => fault.field = self.effort.into(),
                    "continue_reply" => {
                        fault.why =
                            format!("ends with a turn of the assistant's to go on with, which {}", fault.why);
                        fault.field = "messages".into();
                    }
                    _ => {}
                }
                fault.into()
            }
            Refusal::Schema(error) => ApiError::from(error).about(self.schema.unwrap_or("tools")),
            Refusal::Other(error) => error.into(),
        }
    }

    /// Queues `n` replies to each prompt. With 0 it only refuses what it would not queue.
    pub fn start<'a>(
        self,
        model: &Model,
        prompts: impl IntoIterator<Item = Prompt<'a>>,
        n: usize,
        options: &Options,
    ) -> Result<Vec<Stream>> {
        model.try_streams(prompts, n, options).map_err(|refusal| self.blame(refusal))
    }
}

/// A request for replies.
pub struct Exchange {
    pub offer: Arc<Offer>,
    pub subject: Subject,
    pub options: Options,
    pub names: Names,
    /// Asks for no thinking, or for the least where the model cannot go without.
    pub avoids_thinking: bool,
    pub n: usize,
    pub is_streamed: bool,
}

impl Exchange {
    /// A request for one whole reply.
    pub fn new(offer: Arc<Offer>, subject: Subject, options: Options, names: Names) -> Self {
        Self { offer, subject, options, names, avoids_thinking: false, n: 1, is_streamed: false }
    }

    /// Takes places in the queue, loads the model if it must, and sets the replies going.
    pub async fn start(self: &Arc<Self>, app: &App) -> Result<Started> {
        self.options.refusal().map_err(|refusal| self.names.blame(refusal))?;
        let places = app.queue.enter(self.n)?;
        let lease = app.models.lease(Arc::clone(&self.offer)).await?;
        let this = Arc::clone(self);
        let start = move || {
            let model = lease.generator()?;
            let options = this.options_for(model)?;
            let replies = this.with_prompt(|prompt| this.names.start(model, [prompt], this.n, &options))?;
            Started::new(lease, places, replies, this.is_streamed)
        };
        app.queue.prepare(start).await
    }

    /// The tokens of the prompt, and those of the context. With `must_fit`, a prompt that is far longer than the context
    /// is refused before it is tokenized.
    pub async fn count(self: &Arc<Self>, app: &App, must_fit: bool) -> Result<[usize; 2]> {
        self.options.refusal().map_err(|refusal| self.names.blame(refusal))?;
        let place = app.queue.enter(1)?;
        let lease = app.models.lease(Arc::clone(&self.offer)).await?;
        let this = Arc::clone(self);
        let count = move || {
            let (_place, model) = (place, lease.generator()?);
            let options = this.options_for(model)?;
            let tokens = this.with_prompt(|prompt| match must_fit {
                true => model.tokenize_to_fit(prompt, &options),
                false => model.tokenize_with(prompt, &options),
            });
            Ok([tokens?.len(), model.context()])
        };
        app.queue.prepare(count).await
    }

    fn with_prompt<T>(&self, take: impl FnOnce(Prompt<'_>) -> T) -> T {
        match &self.subject {
            Subject::Chat(messages) => take(Prompt::Chat(&self.offer.instructed(messages))),
            Subject::Raw(input) => take(input.as_prompt()),
        }
    }

    fn options_for(&self, model: &Model) -> Result<Cow<'_, Options>> {
        if matches!(self.subject, Subject::Chat(_)) {
            self.offer.require_template(model)?;
        }
        if !self.avoids_thinking || matches!(self.subject, Subject::Raw(_)) {
            return Ok(Cow::Borrowed(&self.options));
        }
        let abilities = model.chat_abilities(&self.options)?;
        let effort = if abilities.thinks && !abilities.can_skip_thinking { "minimal" } else { "none" };
        Ok(Cow::Owned(self.options.clone().reasoning_effort(effort)))
    }
}
