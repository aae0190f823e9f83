//! How a reply is made.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

/// Settings for a reply. One that is out of range is an error when it is used.
///
/// A sampling setting that is not given comes from the model's files. Where those ask for no
/// sampling, replies are greedy, unless a cut-off or a seed is given: the temperature is then 1.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options(pub(crate) surefoot_engine::Settings);

impl Options {
    /// The model's own settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most tokens in the reply. By default it goes on until it ends or fills the context.
    pub fn max_tokens(mut self, tokens: usize) -> Self {
        self.0.max_tokens = Some(tokens);
        self
    }

    /// Divides the logits. 0 always takes the likeliest token.
    pub fn temperature(mut self, temperature: f32) -> Self {
        self.0.temperature = Some(temperature);
        self
    }

    /// Keeps the `k` likeliest tokens. 0 keeps all.
    pub fn top_k(mut self, k: u32) -> Self {
        self.0.top_k = Some(k);
        self
    }

    /// Keeps the likeliest tokens that together have probability `p`. 1 keeps all.
    pub fn top_p(mut self, p: f32) -> Self {
        self.0.top_p = Some(p);
        self
    }

    /// Keeps the tokens that are at least `p` times as likely as the likeliest. 0 keeps all.
    pub fn min_p(mut self, p: f32) -> Self {
        self.0.min_p = Some(p);
        self
    }

    /// Makes tokens that are already in the prompt or the reply less likely. 1 changes nothing.
    pub fn repeat_penalty(mut self, penalty: f32) -> Self {
        self.0.repeat_penalty = Some(penalty);
        self
    }

    /// Takes `penalty` once from the logit of each token that the reply already has. From -100 to 100.
    pub fn presence_penalty(mut self, penalty: f32) -> Self {
        self.0.presence_penalty = penalty;
        self
    }

    /// Takes `penalty` from a token's logit for each time that the reply has it. From -100 to 100.
    pub fn frequency_penalty(mut self, penalty: f32) -> Self {
        self.0.frequency_penalty = penalty;
        self
    }

    /// Allows only tokens that lead to a value of this JSON Schema, and ends the reply with that value.
    ///
    /// `{"type": "object"}` asks for any object. A keyword that cannot be enforced is an error. The
    /// model does not see the schema, so describe it in the prompt too. The value is whole if the reply
    /// has no [`stop`](Self::stop) string and ends with [`FinishReason::Stop`](crate::FinishReason::Stop).
    #[cfg(feature = "grammar")]
    pub fn json_schema(mut self, schema: impl Into<String>) -> Self {
        self.0.grammar = Some(surefoot_engine::Grammar::Json(schema.into()));
        self
    }

    /// Draws the same tokens each time. By default each reply has a new seed.
    pub fn seed(mut self, seed: u64) -> Self {
        self.0.seed = Some(seed);
        self
    }

    /// Ends the reply before `text`, unless that comes in its thinking. Call it again to add another.
    pub fn stop(mut self, text: impl Into<String>) -> Self {
        self.0.stop.push(text.into());
        self
    }

    /// Turns thinking on or off. An error unless the prompt is a chat whose template has that switch.
    #[cfg(feature = "templates")]
    pub fn think(mut self, think: bool) -> Self {
        self.0.think = Some(think);
        self
    }

    /// Ends the reply within a step of `flag` being set, with the text so far and
    /// [`FinishReason::Cancelled`](crate::FinishReason::Cancelled).
    pub fn cancel_flag(mut self, flag: Arc<AtomicBool>) -> Self {
        self.0.cancel = Some(flag);
        self
    }
}
