//! What goes into the scheduler, and what comes out.

use surefoot_core::{Error, ErrorKind, Result, Sampling, setting};
use surefoot_text::tokenizer::too_long;

use super::kv_cache::{CacheSalt, Scope};
use super::{Images, Partings, Steering, is_image_key};
use crate::logprobs::Logprobs;

/// Tokens, and what to do with them.
pub struct Request {
    /// The prompt.
    pub tokens: Vec<u32>,
    /// The adapter that applies to it.
    pub adapter: Option<u32>,
    /// The images whose keys are among those.
    pub images: Images,
    /// What is wanted.
    pub task: Task,
}

/// What a [`Request`] wants.
pub enum Task {
    /// New tokens.
    Generate {
        /// How each is drawn. The repeat penalty applies to the prompt and to all that follows it.
        sampling: Sampling,
        /// The most that are wanted.
        max_tokens: usize,
        /// Tokens that end the sequence.
        end_tokens: Vec<u32>,
        /// What acts on single tokens.
        steering: Steering,
        /// Asks for [`Event::Scored`], with this many of the likeliest tokens.
        logprobs: Option<usize>,
        /// It shares prefixes only with requests that have the same.
        salt: CacheSalt,
        /// Where checkpoints are worth having.
        partings: Partings,
    },
    /// The graph's output for each token, computed afresh.
    Score {
        /// The first token whose output is wanted.
        from: usize,
        /// The most tokens to feed in one step.
        chunk: usize,
    },
}

/// Why a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// Its last token is one of its end tokens, or completes its grammar.
    EndToken,
    /// It has all that it asked for.
    Complete,
    /// No position is left for another token.
    ContextFull,
}

/// The next thing that a request has for its owner.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// A new token.
    Token(u32),
    /// A new token of a request that asked for log probabilities.
    Scored(Logprobs),
    /// Rows of output, end to end.
    Rows(Vec<f32>),
    /// The last event.
    End(Result<End>),
}

impl Request {
    /// `None` if it neither takes prefixes from the cache nor leaves any.
    pub(crate) fn scope(&self) -> Option<Scope> {
        let Task::Generate { salt, .. } = self.task else { return None };
        Some(Scope { adapter: self.adapter, salt })
    }

    pub(crate) fn check(&self, vocabulary: usize, adapters: usize, context: usize) -> Result<()> {
        if let Some(index) = self.adapter.filter(|&index| index as usize >= adapters) {
            let (what, why) =
                (format!("cannot use adapter {index}"), format!("the model has {adapters} to choose from"));
            let fix = format!("Give a place, counted from 0, in the list of {}.", setting("adapters"));
            return Err(Error::new(ErrorKind::Usage, what, why, fix));
        }
        if let Task::Generate { sampling, steering, .. } = &self.task {
            check_sampling(sampling)?;
            steering.check(vocabulary)?;
        }
        let what = "cannot run the prompt";
        if self.tokens.is_empty() {
            return Err(Error::new(ErrorKind::Input, what, "it has no tokens", "Give some text."));
        }
        let is_key = |at, token| is_image_key(token) && self.images.at(at).is_some();
        if let Some((_, token)) = self
            .tokens
            .iter()
            .enumerate()
            .find(|&(at, &token)| token as usize >= vocabulary && !is_key(at, token))
        {
            let why = format!("it has token {token}, and this model's ids are below {vocabulary}");
            let fix = "Use the ids of this model's own tokenizer.";
            return Err(Error::new(ErrorKind::Input, what, why, fix));
        }
        if self.tokens.len() > context {
            return Err(too_long(format_args!("{} tokens", self.tokens.len()), context));
        }
        Ok(())
    }
}

/// Refuses a setting that is out of range, by name.
pub fn check_sampling(sampling: &Sampling) -> Result<()> {
    sampling.out_of_range().map_or(Ok(()), |(name, range)| {
        let why = format!("{name} is out of range");
        Err(Error::new(ErrorKind::Usage, "cannot sample", why, format!("Give a {name} that is {range}.")))
    })
}
