//! A model that is ready on a device.

use std::collections::VecDeque;
use std::sync::Arc;

use surefoot_core::{
    CacheInfo, Error, ErrorKind, Footprint, Graph, Limits, Op, PAGE_TOKENS, Problem, Result,
};
use surefoot_devices::Opened;
use surefoot_models::Tokenizer;
use surefoot_models::dialect::Thinking;

use crate::engine::{Engine, without_pauses};
use crate::generation::{Generation, Reply, Settings};
use crate::language::Language;
use crate::logprobs::Logprobs;
use crate::scheduler::Activity;

/// What a decoding step must read from memory.
pub(crate) struct Traffic {
    matrices: u64,
    caches: Vec<CacheInfo>,
}

impl Traffic {
    pub fn of(graph: &Graph) -> Self {
        let products = graph.nodes().iter().filter(|node| !matches!(node.op, Op::Embed { .. }));
        let matrices = products.flat_map(|node| node.op.matrices()).map(|id| graph.weight(id).bytes()).sum();
        Self { matrices, caches: graph.caches().to_vec() }
    }

    /// Bytes in a step that has a token at `position` for each of `sequences`.
    pub fn step_bytes(&self, sequences: usize, position: usize) -> u64 {
        let seen = |cache: &CacheInfo| {
            (position + 1 - cache.first_visible(position)) as u64 * (cache.page_bytes() / PAGE_TOKENS as u64)
        };
        self.matrices + sequences as u64 * self.caches.iter().map(seen).sum::<u64>()
    }
}

/// What a reply follows.
#[derive(Clone, Copy, Debug)]
pub enum Prompt<'a> {
    /// Ids, as they are.
    Tokens(&'a [u32]),
    /// A conversation that has been through the chat template.
    #[cfg(feature = "templates")]
    Rendered(&'a surefoot_models::chat::ChatPrompt),
    /// Text to continue, with whatever special tokens the tokenizer adds.
    Text(&'a str),
    /// A conversation, through the chat template.
    #[cfg(feature = "templates")]
    Chat(&'a [crate::Message]),
}

/// Weights, a KV cache and a compiled program on one device. Any number of threads may use it at
/// once, and their sequences are then computed in the same steps.
pub struct Model {
    pub(crate) engine: Engine,
    pub(crate) forward: crate::TensorProgram,
    pub(crate) language: Option<Language>,
    pub(crate) limits: Limits,
    pub(crate) vocabulary: usize,
    pub(crate) width: usize,
    pub(crate) footprint: Footprint,
    pub(crate) traffic: Traffic,
    pub(crate) warnings: Vec<Problem>,
    pub(crate) opened: Opened,
}

impl Model {
    /// The device, and those that were passed over.
    pub fn device(&self) -> &Opened {
        &self.opened
    }

    /// All that loading warned of.
    pub fn warnings(&self) -> &[Problem] {
        &self.warnings
    }

    /// The same graph and weights, for logits that stay on the device. It has a cache of its own.
    pub fn forward(&self) -> &crate::TensorProgram {
        &self.forward
    }

    /// Positions in a sequence.
    pub fn context(&self) -> usize {
        self.limits.context
    }

    /// Logits in a row.
    pub fn width(&self) -> usize {
        self.width
    }

    /// The memory that it takes on its device.
    pub fn footprint(&self) -> Footprint {
        self.footprint
    }

    /// What its scheduler is doing.
    pub fn activity(&self) -> Activity {
        self.engine.activity()
    }

    /// Returns when one more step is complete, which gives every running reply its next token. This is
    /// for a caller that [catches up](Generation::catch_up) with many replies in turn.
    pub fn advance(&self) {
        self.engine.advance(&[]);
    }

    /// Empties the cache of all that ended replies left there.
    pub fn forget_prefixes(&self) {
        self.engine.forget_prefixes();
    }

    /// What it knows of text with one of the [choices](crate::Lora::Choices) of adapter, or with none.
    pub fn language(&self, adapter: Option<u32>) -> Result<&Language> {
        self.language.as_ref().map(|language| language.with(adapter)).ok_or_else(|| {
            let why = "the model was loaded without its tokenizer";
            Error::new(
                ErrorKind::Usage,
                "cannot use text",
                why,
                "Give token ids, or load it with its tokenizer.",
            )
        })
    }

    /// Its tokenizer, if that was loaded.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        Ok(&self.language(None)?.tokenizer)
    }

    /// The ids that the model is given for `prompt`, however many. `think` is a switch of some chat templates.
    pub fn encode(&self, prompt: Prompt<'_>, think: Option<bool>) -> Result<Vec<u32>> {
        Ok(self.prepare(prompt, &Settings { think, ..Settings::default() }, usize::MAX)?.0)
    }

    /// The ids of `prompt`, unless it is far longer than `context`, and the thinking that may follow it.
    pub(crate) fn prepare(
        &self,
        prompt: Prompt<'_>,
        settings: &Settings,
        context: usize,
    ) -> Result<(Vec<u32>, Option<Thinking>)> {
        match (prompt, settings.think) {
            #[cfg(feature = "templates")]
            (Prompt::Chat(messages), think) => {
                let options = surefoot_models::ChatOptions { think, ..Default::default() };
                let prompt =
                    self.language(settings.adapter)?.chat()?.prompt(messages.to_vec(), &options, context)?;
                Ok((prompt.tokens, prompt.thinking))
            }
            #[cfg(feature = "templates")]
            (Prompt::Rendered(prompt), None) => Ok((prompt.tokens.clone(), prompt.thinking)),
            (Prompt::Tokens(tokens), None) => Ok((tokens.to_vec(), None)),
            (Prompt::Text(text), None) => Ok((self.language(settings.adapter)?.encode(text, context)?, None)),
            (_, Some(_)) => Err(Error::new(
                ErrorKind::Usage,
                "cannot turn thinking on or off",
                "that is a switch of the chat template, and this prompt does not use it",
                "Chat, or leave the setting out.",
            )),
        }
    }

    /// Queues a reply. Nothing is computed until it, or another one, is asked for its result.
    pub fn start(self: &Arc<Self>, prompt: Prompt<'_>, settings: &Settings) -> Result<Generation> {
        Generation::start(Arc::clone(self), prompt, settings)
    }

    /// Replies to all `prompts`, as many at a time as a step takes. The results are in their order.
    pub fn batch<'a>(
        self: &Arc<Self>,
        prompts: impl IntoIterator<Item = Prompt<'a>>,
        settings: &Settings,
    ) -> Vec<Result<Reply>> {
        let mut prompts = prompts.into_iter().enumerate();
        #[cfg(feature = "grammar")]
        let settings =
            &match settings.grammar.as_ref().map(|it| self.compile(it, settings.adapter)).transpose() {
                Ok(grammar) => Settings { grammar, ..settings.clone() },
                Err(error) => return prompts.map(|_| Err(error.clone())).collect(),
            };
        let (mut active, mut ids, mut replies) = (VecDeque::new(), vec![], vec![]);
        loop {
            // Some wait in the scheduler's queue, so that a place in the step never stays empty.
            for (index, prompt) in prompts.by_ref().take(2 * self.limits.sequences - active.len()) {
                active.push_back((index, self.start(prompt, settings)));
            }
            if active.is_empty() {
                break;
            }
            ids.clear();
            for _ in 0..active.len() {
                let Some((index, mut started)) = active.pop_front() else { break };
                if let Ok(generation) = &mut started
                    && !generation.catch_up()
                {
                    ids.push(generation.id());
                    active.push_back((index, started));
                } else {
                    replies.push((index, started.and_then(Generation::finish)));
                }
            }
            if !ids.is_empty() {
                self.engine.advance(&ids);
            }
        }
        replies.sort_by_key(|&(index, _)| index);
        replies.into_iter().map(|(_, reply)| reply).collect()
    }

    /// Gives `each` the logits that follow every token from `from` on, some rows at a time. At most
    /// `chunk` tokens are fed in a step.
    pub fn logits(
        &self,
        tokens: &[u32],
        from: usize,
        chunk: usize,
        each: impl FnMut(&[f32]) -> Result<()>,
    ) -> Result<()> {
        self.engine.score(tokens, from, chunk, each)
    }

    /// The logits after every token, for a caller that must `pause` between steps.
    pub async fn logits_with_pauses(
        &self,
        tokens: &[u32],
        chunk: usize,
        pause: impl AsyncFn() -> Result<()>,
    ) -> Result<Vec<f32>> {
        let mut logits = vec![];
        let keep = |rows: &[f32]| {
            logits.try_reserve(rows.len()).map(|()| logits.extend(rows)).map_err(|error| {
                Error::new(
                    ErrorKind::OutOfMemory,
                    "cannot hold the logits",
                    error.to_string(),
                    "Give fewer tokens.",
                )
            })
        };
        self.engine.score_with_pauses((tokens, None), (0, chunk), keep, pause).await.map(|()| logits)
    }

    /// Gives `each` the log probability of every token but the first, with the `top` likeliest in its place.
    pub fn logprobs(
        &self,
        tokens: &[u32],
        adapter: Option<u32>,
        top: usize,
        mut each: impl FnMut(Logprobs) -> Result<()>,
    ) -> Result<()> {
        let mut next = tokens.iter().skip(1);
        let each = |rows: &[f32]| {
            rows.chunks(self.width)
                .zip(&mut next)
                .try_for_each(|(row, &token)| each(Logprobs::new(row, token, top)))
        };
        without_pauses(
            self.engine.score_with_pauses((tokens, adapter), (0, usize::MAX), each, async || Ok(())),
        )
    }
}
