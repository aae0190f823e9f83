// OLD: use `generation`

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use surefoot_core::{Result, Sampling};
use surefoot_text::{GenerationDefaults, TextDecoder};

use crate::clock::Stopwatch;
use crate::generation::FinishReason;
use crate::language::Language;
use crate::logprobs::Logprobs;
use crate::model::Model;
use crate::reading::{Callable, Reader, Reading, StopStrings};
use crate::scheduler::{CacheSalt, End, Event, Request, RequestId, Steering, Task, check_sampling};
use surefoot_core::{Error, ErrorKind};
use surefoot_text::dialect::Thinking;

/// Room for this much text a token is made at the start, so that decoding seldom needs more.
const USUAL_TOKEN_BYTES: usize = 8;

/// How to reply. A sampling setting that is `None` comes from the model's files.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// By default as many as the context has room for.
    pub max_tokens: Option<usize>,
    /// 0 is greedy.
    pub temperature: Option<f32>,
    /// 0 keeps all.
    pub top_k: Option<u32>,
    /// 1 keeps all.
    pub top_p: Option<f32>,
    /// 0 keeps all.
    pub min_p: Option<f32>,
    /// 1 changes nothing.
    pub repeat_penalty: Option<f32>,
    /// Taken once from the logit of each token that the reply has.
    pub presence_penalty: f32,
    /// Taken from a token's logit for each time that the reply has it.
    pub frequency_penalty: f32,
    /// Added to these tokens' logits.
    pub logit_bias: Vec<(u32, f32)>,
    /// What the reply must match.
    #[cfg(feature = "grammar")]
    pub grammar: Option<crate::Grammar>,
    /// Asks for each token's log probability, and for this many of the likeliest tokens.
    pub logprobs: Option<usize>,
    /// Lets no token end the reply.
    pub ignore_eos: bool,
    /// By default a new one for each reply.
    pub seed: Option<u64>,
    /// Each ends the reply where the answer has it, and is left out of its text.
    pub stop: Vec<String>,
    /// The tools whose calls are read out of the reply.
    pub callable: Option<Callable>,
    /// Replies share the cache only with those that have the same salt.
    pub cache_salt: CacheSalt,
    /// The switch of chat templates that have one.
    pub think: Option<bool>,
    /// Which of the [choices](crate::Lora::Choices) that the model was loaded with applies.
    pub adapter: Option<u32>,
    /// Ends the reply when it is set.
    pub cancel: Option<Arc<AtomicBool>>,
}

impl Settings {
    /// Refuses what no model could accept, so that a caller can find out before loading one.
    pub fn check(&self) -> Result<()> {
        StopStrings::new(&self.stop)?;
        #[cfg(feature = "grammar")]
        self.grammar.as_ref().map(crate::Grammar::check).transpose()?;
        self.steering().check(usize::MAX)?;
        check_sampling(&self.sampling(&GenerationDefaults::default()))
    }

    fn steering(&self) -> Steering {
        let Self { presence_penalty, frequency_penalty, .. } = *self;
        Steering { presence_penalty, frequency_penalty, bias: self.logit_bias.clone(), guide: None }
    }

    #[cfg(feature = "grammar")]
    fn guided(&self, model: &Model, end_tokens: &[u32]) -> Result<Steering> {
        let Some(grammar) = &self.grammar else { return Ok(self.steering()) };
        let vocabulary = model.language(self.adapter)?.vocabulary(model.width)?;
        Ok(Steering { guide: Some(Box::new(vocabulary.guide(grammar, end_tokens)?)), ..self.steering() })
    }

    /// Whether the whole text is one JSON value, which leaves no room for thinking.
    fn is_json_alone(&self) -> bool {
        #[cfg(feature = "grammar")]
        return self.grammar.as_ref().is_some_and(crate::Grammar::is_json_alone);
        #[cfg(not(feature = "grammar"))]
        false
    }

    fn sampling(&self, defaults: &GenerationDefaults) -> Sampling {
        let model = defaults.over(Sampling::GREEDY);
        // Greedy decoding would ignore these, so to give one is to ask for sampling.
        let samples =
            self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some() || self.seed.is_some();
        let temperature = if samples && model.temperature == 0.0 { 1.0 } else { model.temperature };
        Sampling {
            temperature: self.temperature.unwrap_or(temperature),
            top_k: self.top_k.unwrap_or(model.top_k),
            top_p: self.top_p.unwrap_or(model.top_p),
            min_p: self.min_p.unwrap_or(model.min_p),
            repeat_penalty: self.repeat_penalty.unwrap_or(model.repeat_penalty),
            // 32 bits, so that it survives JSON readers whose numbers are doubles.
            seed: self.seed.unwrap_or_else(|| RandomState::new().hash_one(0) >> 32),
        }
    }
}

/// How long a reply took, as its reader saw it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Timings {
    /// Prompt tokens that were found in the cache.
    pub cached_tokens: usize,
    /// Prompt tokens that were computed.
    pub prefill_tokens: usize,
    /// From the request to the first token.
    pub prefill: Duration,
    /// Tokens after the first.
    pub decode_tokens: usize,
    /// From the first token to the last.
    pub decode: Duration,
}

impl Timings {
    /// Prompt tokens a second, if any were timed.
    pub fn prefill_rate(&self) -> Option<f64> {
        rate(self.prefill_tokens, self.prefill)
    }

    /// New tokens a second, if any were timed.
    pub fn decode_rate(&self) -> Option<f64> {
        rate(self.decode_tokens, self.decode)
    }
}

fn rate(tokens: usize, time: Duration) -> Option<f64> {
    (tokens > 0 && !time.is_zero()).then(|| tokens as f64 / time.as_secs_f64())
}

/// A reply that has ended.
#[derive(Clone, Debug)]
pub struct Reply {
    /// Without the end token or the stop string. Empty if the model has no tokenizer.
    pub reading: Reading,
    /// Every token that was drawn, the one that ended the reply included.
    pub tokens: Vec<u32>,
    /// What the model was given.
    pub prompt_tokens: Vec<u32>,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// The settings that it was drawn with.
    pub sampling: Sampling,
    /// How long it took.
    pub timings: Timings,
}

/// A reply in the making. Dropping it stops its work.
pub struct Generation {
    ticket: Ticket,
    reply: Reply,
    end_tokens: Vec<u32>,
    decoder: Option<TextDecoder>,
    /// The text of the latest token.
    piece: String,
    logprobs: Vec<Logprobs>,
    reader: Reader,
    /// The bytes of text that the tokens have given.
    decoded: usize,
    cancel: Option<Arc<AtomicBool>>,
    clock: Stopwatch,
    /// Bytes of the text that [`Generation::take_text`] has given.
    given: usize,
    ended: Option<Result<()>>,
}

/// A place in the scheduler, which is given up on drop.
struct Ticket {
    model: Arc<Model>,
    id: RequestId,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.model.engine.release(self.id);
    }
}

impl Generation {
    pub(crate) fn start(model: Arc<Model>, prompt: Prompt<'_>, settings: &Settings) -> Result<Self> {
        let (prompt_tokens, thinking) = model.prepare(prompt, settings, model.context())?;
        let thinking = thinking.filter(|_| !settings.is_json_alone());
        let reader = Reader::new(thinking, settings.callable.clone(), &settings.stop)?;
        let language = match model.language(settings.adapter) {
            Err(error) if !settings.stop.is_empty() => return Err(error),
            language => language.ok(),
        };
        let defaults = language.map(|language| language.defaults.clone()).unwrap_or_default();
        let sampling = settings.sampling(&defaults);
        let end_tokens =
            language.filter(|_| !settings.ignore_eos).map(Language::end_tokens).unwrap_or_default();
        let continues = matches!(prompt, Prompt::Tokens(_) | Prompt::Text(_));
        let decoder = language.map(|language| language.decoder(continues, &settings.stop));

        let max_tokens = settings.max_tokens.unwrap_or(usize::MAX);
        #[cfg(feature = "grammar")]
        let steering = settings.guided(&model, &end_tokens)?;
        #[cfg(not(feature = "grammar"))]
        let steering = settings.steering();
        let logprobs = settings.logprobs;
        let (ends, salt) = (end_tokens.clone(), settings.cache_salt);
        let task = Task::Generate { sampling, max_tokens, end_tokens: ends, steering, logprobs, salt };
        let id = model.engine.submit(Request {
            tokens: prompt_tokens.clone(),
            adapter: settings.adapter,
            task,
        })?;
        let room = max_tokens.min(model.context());
        let [text, answer] = [(); 2].map(|()| String::with_capacity(room * USUAL_TOKEN_BYTES));
        let reply = Reply {
            reading: Reading { text, answer, ..Reading::default() },
            tokens: Vec::with_capacity(room),
            prompt_tokens,
            finish_reason: FinishReason::Cancelled,
            sampling,
            timings: Timings::default(),
        };
        Ok(Self {
            ticket: Ticket { model, id },
            reply,
            end_tokens,
            decoder,
            piece: String::new(),
            logprobs: vec![],
            reader,
            decoded: 0,
            cancel: settings.cancel.clone(),
            clock: Stopwatch::start(),
            given: 0,
            ended: None,
        })
    }

    /// Takes in the tokens that are ready, without waiting for any. Returns whether the reply has ended.
    pub fn catch_up(&mut self) -> bool {
        while self.ended.is_none() {
            match self.ticket.model.engine.poll(self.ticket.id) {
                Some(Event::Token(token)) => self.accept(token),
                Some(Event::Scored(scored)) => {
                    self.accept(scored.token);
                    self.logprobs.push(scored);
                }
                Some(Event::End(Ok(End::EndToken))) => self.end(FinishReason::Stop),
                Some(Event::End(Ok(End::Complete))) => self.end(FinishReason::Length),
                Some(Event::End(Ok(End::ContextFull))) => self.end(FinishReason::Context),
                Some(Event::End(Err(error))) => self.ended = Some(Err(error)),
                _ if self.cancel.as_ref().is_some_and(|flag| flag.load(Relaxed)) => {
                    self.end(FinishReason::Cancelled)
                }
                Some(Event::Rows(_)) | None => return false,
            }
        }
        true
    }

    fn accept(&mut self, token: u32) {
        let Reply { reading, tokens, prompt_tokens, timings, .. } = &mut self.reply;
        if tokens.is_empty() {
            timings.prefill = self.clock.elapsed();
            timings.cached_tokens = self.ticket.model.engine.reused(self.ticket.id);
            timings.prefill_tokens = prompt_tokens.len() - timings.cached_tokens;
        } else {
            timings.decode = self.clock.elapsed() - timings.prefill;
            timings.decode_tokens += 1;
        }
        tokens.push(token);
        let Some(decoder) = self.decoder.as_mut().filter(|_| !self.end_tokens.contains(&token)) else {
            return;
        };
        self.piece.clear();
        decoder.push_to(token, &mut self.piece);
        self.decoded += self.piece.len();
        if self.reader.push(&self.piece, false, reading) {
            // The next turn repeats the reply without its stop string, so that is where the cache must end it.
            let (mut kept, mut len) = (tokens.len(), self.decoded);
            while kept > 0 && len > reading.text.len() {
                kept -= 1;
                len = len.saturating_sub(decoder.push(tokens[kept]).len());
            }
            self.ticket.model.engine.shorten(self.ticket.id, prompt_tokens.len() + kept);
            self.end(FinishReason::Stop);
        }
    }

    fn end(&mut self, reason: FinishReason) {
        self.ticket.model.engine.release(self.ticket.id);
        let rest = self.decoder.take().map(|mut decoder| decoder.finish()).unwrap_or_default();
        let stopped = self.reader.push(&rest, true, &mut self.reply.reading);
        self.reply.finish_reason = if stopped { FinishReason::Stop } else { reason };
        self.ended = Some(Ok(()));
    }

    /// Waits for more text. `None` when the reply has ended; [`Generation::finish`] then says how.
    pub fn next_text(&mut self) -> Option<&str> {
        while !self.catch_up() && self.given == self.reply.reading.text.len() {
            self.ticket.model.engine.advance(&[self.ticket.id]);
        }
        Some(self.take_text()).filter(|text| !text.is_empty())
    }

    /// The text that has come since the last call.
    pub fn take_text(&mut self) -> &str {
        let from = std::mem::replace(&mut self.given, self.reply.reading.text.len());
        &self.reply.reading.text[from..]
    }

    /// The log probabilities of the tokens that have come since the last call, if they were asked for.
    pub fn take_logprobs(&mut self) -> Vec<Logprobs> {
        std::mem::take(&mut self.logprobs)
    }

    /// The reply as far as it has come.
    pub fn so_far(&self) -> &Reply {
        &self.reply
    }

    /// The error that ended the reply, if one did.
    pub fn error(&self) -> Option<&surefoot_core::Error> {
        self.ended.as_ref()?.as_ref().err()
    }

    /// Waits for the end, and gives the whole reply.
    pub fn finish(mut self) -> Result<Reply> {
        while self.next_text().is_some() {}
        self.ended.transpose()?;
        self.reply.reading.text.shrink_to_fit();
        self.reply.reading.answer.shrink_to_fit();
        self.reply.tokens.shrink_to_fit();
        Ok(self.reply)
    }
}

/// What a reply follows.
#[derive(Clone, Copy, Debug)]
pub enum Prompt<'a> {
    /// Ids, as they are.
    Tokens(&'a [u32]),
    /// A conversation that has been through the chat template.
    #[cfg(feature = "templates")]
    Rendered(&'a surefoot_text::chat::ChatPrompt),
    /// Text to continue, with whatever special tokens the tokenizer adds.
    Text(&'a str),
    /// A conversation, through the chat template.
    #[cfg(feature = "templates")]
    Chat(&'a [crate::Message]),
}

impl Model {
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
                let options = surefoot_text::ChatOptions { think, ..Default::default() };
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

    /// The same grammar, ready for any number of this model's replies with `adapter`.
    #[cfg(feature = "grammar")]
    pub fn compile(&self, grammar: &crate::Grammar, adapter: Option<u32>) -> Result<crate::Grammar> {
        self.language(adapter)?.vocabulary(self.width)?.compile(grammar)
    }
}
