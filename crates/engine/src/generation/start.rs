//! The ways to ask a model for replies.

use std::collections::VecDeque;
#[cfg(feature = "grammar")]
use std::rc::Rc;
use std::sync::Arc;

use surefoot_core::{Error, Result};

use super::options::Options;
#[cfg(feature = "grammar")]
use super::prompt::Prepared;
use super::prompt::Prompt;
use super::refusal::Refusal;
use super::reply::{Logprob, Reply};
use super::stream::Stream;
use crate::driver::{cancelled, without_pauses};
use crate::logprobs::Logprobs;
use crate::model::Model;
#[cfg(feature = "grammar")]
use surefoot_text::dialect::Framing;
#[cfg(feature = "grammar")]
use surefoot_text::grammar::{Grammar, Shape, parse_schema};

/// Starts replies that have the same options.
struct Starter<'a> {
    model: &'a Arc<Model>,
    options: &'a Options,
    /// The latest rules, and what they compiled to. The next prompt's are as a rule the same.
    #[cfg(feature = "grammar")]
    compiled: Option<(String, Result<Rc<Grammar>>)>,
}

impl<'a> Starter<'a> {
    fn new(model: &'a Arc<Model>, options: &'a Options) -> Self {
        Self {
            model,
            options,
            #[cfg(feature = "grammar")]
            compiled: None,
        }
    }

    /// Queues `n` replies to `prompt`.
    fn start(&mut self, prompt: Prompt<'_>, n: usize) -> Result<Vec<Stream>, Refusal> {
        let finds_partings = self.model.engine.lock().work.takes_checkpoints();
        let prepared = prompt.prepare(self.model, self.options, self.model.context(), finds_partings)?;
        #[cfg(feature = "grammar")]
        let prepared = self.constrain(prepared)?;
        (0..n).map(|index| Ok(Stream::start(self.model, &prepared, self.options, index)?)).collect()
    }

    /// Adds the grammar that the schema and the tools ask for.
    #[cfg(feature = "grammar")]
    fn constrain(&mut self, mut prepared: Prepared) -> Result<Prepared, Refusal> {
        use super::options::Schema;
        let parsed;
        let schema = match &self.options.schema {
            Some(Schema::Alone(text)) => {
                parsed = parse_schema(text).map_err(Refusal::Schema)?;
                #[cfg(feature = "templates")]
                if prepared.framing.channels().is_some() {
                    prepared
                        .tokens
                        .extend(self.model.language(self.options.adapter)?.chat()?.answer_opening()?);
                }
                (prepared.thinking, prepared.framing) = (None, Framing::Plain);
                Some(&parsed)
            }
            Some(Schema::Answer(schema)) => Some(schema),
            None => None,
        };
        let shape = || Shape { thinking: prepared.thinking, framing: prepared.framing, schema, tools: None };
        #[cfg(not(feature = "templates"))]
        let grammar = self.compile(&shape())?;
        #[cfg(feature = "templates")]
        let grammar = {
            let (tools, callable) = (&self.options.chat.tools, prepared.callable.as_ref());
            let shape = |is_loose| Shape { tools: callable.map(|it| tools.shape(it, is_loose)), ..shape() };
            match self.compile(&shape(false)) {
                Err(error) if tools.can_loosen() => {
                    let grammar = self.compile(&shape(true))?;
                    let error = Error::from(error);
                    tracing::warn!("only strict tools are held to their schemas ({})", error.problem().why());
                    grammar
                }
                grammar => grammar?,
            }
        };
        Ok(Prepared { grammar, is_json: schema.is_some(), ..prepared })
    }

    #[cfg(feature = "grammar")]
    fn compile(&mut self, shape: &Shape) -> Result<Option<Rc<Grammar>>, Refusal> {
        let Some(rules) = shape.rules().map_err(Refusal::Schema)? else { return Ok(None) };
        self.compiled.take_if(|(latest, _)| *latest != rules);
        let vocabulary = self.model.language(self.options.adapter)?.vocabulary(self.model.placement.width)?;
        let (_, grammar) =
            self.compiled.get_or_insert_with(|| (rules.clone(), vocabulary.compile(&rules).map(Rc::new)));
        Ok(Some(grammar.clone().map_err(Refusal::Schema)?))
    }
}

impl Model {
    /// The ids that the model is given for `prompt`. One that is far longer than `context` is refused.
    pub fn tokenize(&self, prompt: Prompt<'_>, options: &Options, context: usize) -> Result<Vec<u32>> {
        Ok(prompt.prepare(self, options, context, false)?.tokens)
    }

    /// The text of `tokens`.
    pub fn detokenize(&self, tokens: &[u32], options: &Options) -> Result<String> {
        Ok(self.language(options.adapter)?.tokenizer.decode(tokens))
    }

    /// Queues `n` replies to each prompt. Those to one prompt have seeds that count up from the given one.
    /// Nothing is computed until some reply is asked for its result.
    pub fn streams<'a>(
        self: &Arc<Self>,
        prompts: impl IntoIterator<Item = Prompt<'a>>,
        n: usize,
        options: &Options,
    ) -> Result<Vec<Stream>, Refusal> {
        let (mut starter, mut streams) = (Starter::new(self, options), vec![]);
        for prompt in prompts {
            streams.extend(starter.start(prompt, n)?);
        }
        Ok(streams)
    }

    /// Replies to all `prompts`, as many at a time as a step takes. The results are in their order.
    pub fn batch<'a>(
        self: &Arc<Self>,
        prompts: impl IntoIterator<Item = Prompt<'a>>,
        options: &Options,
    ) -> Vec<Result<Reply>> {
        let (mut prompts, mut starter) = (prompts.into_iter().enumerate(), Starter::new(self, options));
        let (mut active, mut ids, mut replies) = (VecDeque::new(), vec![], vec![]);
        loop {
            // Some wait in the scheduler's queue, so that a place in the step never stays empty.
            for (index, prompt) in prompts.by_ref().take(2 * self.placement.limits.sequences - active.len()) {
                active.push_back((index, starter.start(prompt, 1).map(|mut one| one.remove(0))));
            }
            if active.is_empty() {
                break;
            }
            ids.clear();
            for _ in 0..active.len() {
                let Some((index, mut started)) = active.pop_front() else { break };
                if let Ok(stream) = &mut started
                    && !stream.catch_up()
                {
                    ids.push(stream.id());
                    active.push_back((index, started));
                } else {
                    replies.push((index, started.map_err(Error::from).and_then(Stream::finish)));
                }
            }
            if !ids.is_empty() {
                self.engine.advance(&ids);
            }
        }
        replies.sort_by_key(|&(index, _)| index);
        replies.into_iter().map(|(_, reply)| reply).collect()
    }

    /// The log probability of each token after those before it. That of the first is NaN.
    pub fn score(&self, tokens: &[u32], options: &Options) -> Result<Vec<Logprob>> {
        let Some((&token, rest)) = tokens.split_first() else { return Ok(vec![]) };
        let tokenizer = self.language(options.adapter).ok().map(|language| &language.tokenizer);
        let mut scored = vec![Logprob::new(Logprobs { token, logprob: f32::NAN, top: vec![] }, tokenizer)];
        let (mut next, top) = (rest.iter(), options.logprobs.unwrap_or(0));
        let each = |rows: &[f32]| {
            let rows = rows.chunks(self.placement.width).zip(&mut next);
            scored.extend(rows.map(|(row, &token)| Logprob::new(Logprobs::new(row, token, top), tokenizer)));
            Ok(())
        };
        let pause = async || match options.is_cancelled() {
            true => Err(cancelled("the tokens were not scored")),
            false => Ok(()),
        };
        let input = (tokens, options.adapter);
        without_pauses(self.engine.score_with_pauses(input, (0, usize::MAX), each, pause))?;
        Ok(scored)
    }
}
