//! How a reply is made.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use surefoot_core::{Result, Sampling};
use surefoot_text::GenerationDefaults;

#[cfg(feature = "templates")]
use super::chat::TemplateOptions;
use super::refusal::Refusal;
#[cfg(feature = "templates")]
use super::tools::{Tool, ToolChoice};
use crate::scheduler::{CacheSalt, Steering, check_sampling};
use surefoot_text::reading::StopStrings;

/// The JSON Schema that a reply is held to.
#[cfg(feature = "grammar")]
#[derive(Clone, Debug)]
pub(super) enum Schema {
    /// Its text, for the whole reply, which leaves no room for thinking.
    Alone(String),
    /// For what follows any thinking.
    Answer(serde_json::Value),
}

/// Settings for a reply. One that is out of range is an error when it is used.
///
/// A sampling setting that is not given comes from the model's files. Where those ask for no
/// sampling, replies are greedy, unless a cut-off or a seed is given: the temperature is then 1.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    pub(super) max_tokens: Option<usize>,
    temperature: Option<f32>,
    default_temperature: Option<f32>,
    top_k: Option<u32>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repeat_penalty: Option<f32>,
    presence_penalty: f32,
    frequency_penalty: f32,
    logit_bias: Vec<(u32, f32)>,
    pub(super) logprobs: Option<usize>,
    pub(super) ignore_eos: bool,
    seed: Option<u64>,
    pub(super) stop: Vec<String>,
    pub(super) cache_salt: CacheSalt,
    pub(super) adapter: Option<u32>,
    pub(super) cancel: Option<Arc<AtomicBool>>,
    #[cfg(feature = "grammar")]
    pub(super) schema: Option<Schema>,
    #[cfg(feature = "templates")]
    pub(super) chat: TemplateOptions,
}

impl Options {
    /// The model's own settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most tokens in the reply. By default it goes on until it ends or fills the context.
    pub fn max_tokens(mut self, tokens: usize) -> Self {
        self.max_tokens = Some(tokens);
        self
    }

    /// Divides the logits. 0 always takes the likeliest token.
    pub fn temperature(mut self, temperature: f32) -> Self {
        self.temperature = Some(temperature);
        self
    }

    /// Keeps the `k` likeliest tokens. 0 keeps all.
    pub fn top_k(mut self, k: u32) -> Self {
        self.top_k = Some(k);
        self
    }

    /// Keeps the likeliest tokens that together have probability `p`. 1 keeps all.
    pub fn top_p(mut self, p: f32) -> Self {
        self.top_p = Some(p);
        self
    }

    /// Keeps the tokens that are at least `p` times as likely as the likeliest. 0 keeps all.
    pub fn min_p(mut self, p: f32) -> Self {
        self.min_p = Some(p);
        self
    }

    /// Makes tokens that are already in the prompt or the reply less likely. 1 changes nothing.
    pub fn repeat_penalty(mut self, penalty: f32) -> Self {
        self.repeat_penalty = Some(penalty);
        self
    }

    /// Takes `penalty` once from the logit of each token that the reply already has. From -100 to 100.
    pub fn presence_penalty(mut self, penalty: f32) -> Self {
        self.presence_penalty = penalty;
        self
    }

    /// Takes `penalty` from a token's logit for each time that the reply has it. From -100 to 100.
    pub fn frequency_penalty(mut self, penalty: f32) -> Self {
        self.frequency_penalty = penalty;
        self
    }

    /// Allows only tokens that lead to a value of this JSON Schema, and ends the reply with that value.
    ///
    /// `{"type": "object"}` asks for any object. A keyword that cannot be enforced is an error. The
    /// model does not see the schema, so describe it in the prompt too. The value is whole if the reply
    /// has no [`stop`](Self::stop) string and ends with [`FinishReason::Stop`](super::FinishReason::Stop).
    #[cfg(feature = "grammar")]
    pub fn json_schema(mut self, schema: impl Into<String>) -> Self {
        self.schema = Some(Schema::Alone(schema.into()));
        self
    }

    /// Holds the [answer](super::Reply::answer) to this JSON Schema, and leaves a model that thinks free to
    /// do so first. It is otherwise as [`json_schema`](Self::json_schema), and each replaces the other.
    #[cfg(feature = "grammar")]
    pub fn answer_schema(mut self, schema: serde_json::Value) -> Self {
        self.schema = Some(Schema::Answer(schema));
        self
    }

    /// Adds `bias`, from -100 to 100, to the logit of `token`. Call it again for another token.
    pub fn logit_bias(mut self, token: u32, bias: f32) -> Self {
        self.logit_bias.push((token, bias));
        self
    }

    /// Asks for the log probability of each token, and of the `top` likeliest tokens in its place.
    pub fn logprobs(mut self, top: usize) -> Self {
        self.logprobs = Some(top);
        self
    }

    /// Lets no token end the reply, which then goes on to its limit.
    pub fn ignore_eos(mut self, ignore: bool) -> Self {
        self.ignore_eos = ignore;
        self
    }

    /// Applies one of the adapters that the model was loaded with, by its place in their list.
    pub fn adapter(mut self, index: u32) -> Self {
        self.adapter = Some(index);
        self
    }

    /// Shares the cache only with replies that have the same salt. Give each user their own, so that none can
    /// tell from a reply's speed what another has sent.
    pub fn cache_salt(mut self, salt: [u8; 32]) -> Self {
        self.cache_salt = salt;
        self
    }

    /// Draws the same tokens each time. By default each reply has a new seed.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }

    /// Ends the reply before `text`, unless that comes in its thinking. Call it again to add another.
    pub fn stop(mut self, text: impl Into<String>) -> Self {
        self.stop.push(text.into());
        self
    }

    /// Ends the reply within a step of `flag` being set, with the text so far and
    /// [`FinishReason::Cancelled`](super::FinishReason::Cancelled).
    pub fn cancel_flag(mut self, flag: Arc<AtomicBool>) -> Self {
        self.cancel = Some(flag);
        self
    }

    /// The temperature where neither these options nor the model's files give one.
    #[doc(hidden)]
    pub fn default_temperature(mut self, temperature: f32) -> Self {
        self.default_temperature = Some(temperature);
        self
    }

    /// Refuses what no model could accept, so that a caller can find out before loading one.
    pub fn check(&self) -> Result<()> {
        Ok(self.refusal()?)
    }

    /// As [`check`](Self::check), with the field that is at fault.
    #[doc(hidden)]
    pub fn refusal(&self) -> Result<(), Refusal> {
        StopStrings::new(&self.stop)?;
        #[cfg(feature = "templates")]
        self.checked_chat()?;
        #[cfg(feature = "grammar")]
        if let Some(Schema::Alone(text)) = &self.schema {
            surefoot_text::grammar::json_alone(text).map_err(Refusal::Schema)?;
        }
        self.steering().check(usize::MAX)?;
        Ok(check_sampling(&self.sampling(&GenerationDefaults::default()))?)
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.cancel.as_ref().is_some_and(|flag| flag.load(Relaxed))
    }

    pub(super) fn steering(&self) -> Steering {
        let Self { presence_penalty, frequency_penalty, .. } = *self;
        Steering { presence_penalty, frequency_penalty, bias: self.logit_bias.clone(), guide: None }
    }

    pub(super) fn sampling(&self, defaults: &GenerationDefaults) -> Sampling {
        let model = defaults.over(Sampling::GREEDY);
        // Greedy decoding would ignore these, so to give one is to ask for sampling.
        let samples =
            self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some() || self.seed.is_some();
        let temperature = if samples && model.temperature == 0.0 { 1.0 } else { model.temperature };
        let fallback = self.default_temperature.map(|fallback| defaults.temperature.unwrap_or(fallback));
        Sampling {
            temperature: self.temperature.or(fallback).unwrap_or(temperature),
            top_k: self.top_k.unwrap_or(model.top_k),
            top_p: self.top_p.unwrap_or(model.top_p),
            min_p: self.min_p.unwrap_or(model.min_p),
            repeat_penalty: self.repeat_penalty.unwrap_or(model.repeat_penalty),
            // 32 bits, so that it survives JSON readers whose numbers are doubles.
            seed: self.seed.unwrap_or_else(|| RandomState::new().hash_one(0) >> 32),
        }
    }
}

/// Settings of the chat template. Each is an error unless the prompt is a conversation.
#[cfg(feature = "templates")]
impl Options {
    pub(super) fn checked_chat(&self) -> Result<&TemplateOptions, Refusal> {
        self.chat.check()?;
        #[cfg(feature = "grammar")]
        if self.chat.continues && self.schema.is_some() {
            let why = "cannot be used with a schema, which holds a reply from its start";
            return Ok(super::refusal::unsupported(super::chat::CONTINUE, why)?);
        }
        Ok(&self.chat)
    }

    /// Turns thinking on or off. An error unless the template has that switch.
    pub fn think(mut self, think: bool) -> Self {
        self.chat.think = Some(think);
        self
    }

    /// How hard to think: `none`, `minimal`, `low`, `medium`, `high`, `xhigh` or `max`.
    ///
    /// A template that has levels is given the nearest that it knows. `none` turns its switch off, and any
    /// other turns it on, unless [`think`](Self::think) has turned it off.
    pub fn reasoning_effort(mut self, effort: impl Into<String>) -> Self {
        self.chat.effort = Some(effort.into());
        self
    }

    /// Goes on with the last message, which is the assistant's, in place of starting a new turn. The reply has
    /// only what follows that message's text.
    pub fn continue_reply(mut self, continues: bool) -> Self {
        self.chat.continues = continues;
        self
    }

    /// Gives the template a variable of its own. Call it again to add another.
    pub fn template_argument(mut self, name: impl Into<String>, value: impl Into<serde_json::Value>) -> Self {
        self.chat.arguments.insert(name.into(), value.into());
        self
    }

    /// Adds tools that the model may call. Its calls are then in [`Reply::tool_calls`](super::Reply::tool_calls),
    /// and each names one of them.
    ///
    /// If the template has no tools, they are described in the system message. The `grammar` feature must be on.
    pub fn tools(mut self, tools: impl IntoIterator<Item = Tool>) -> Self {
        self.chat.tools.all.extend(tools);
        self
    }

    /// Whether the reply must call a tool. By default the model decides.
    pub fn tool_choice(mut self, choice: ToolChoice) -> Self {
        self.chat.tools.choice = choice;
        self
    }

    /// Lets the reply call only the tools of these names. The model is still told of all, so that the
    /// start of the prompt stays in the cache.
    pub fn allowed_tools(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.chat.tools.allowed = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Whether one reply may make several calls, as it may by default.
    pub fn parallel_tool_calls(mut self, parallel: bool) -> Self {
        self.chat.tools.one_call = !parallel;
        self
    }
}
