//! A reply in the making: its tokens as they turn into text and events.

use std::collections::VecDeque;
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::iter::FusedIterator;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Poll;
use std::time::Duration;

use surefoot_core::Result;
use surefoot_text::{TextDecoder, Tokenizer};

use super::options::Options;
use super::prompt::Prepared;
use super::reply::{FinishReason, Logprob, Reply};
use crate::clock::Stopwatch;
use crate::language::Language;
use crate::model::Model;
use crate::scheduler::{self, End, Request, RequestId, Task};
use surefoot_text::reading::{Bookmark, Reader, Reading, ToolCall};

/// Room for this much text a token is made at the start, so that decoding seldom needs more.
const USUAL_TOKEN_BYTES: usize = 8;
/// It is made for at most so many tokens, however long the context is.
const MOST_RESERVED_TOKENS: usize = 32_768;

/// One more part of a reply. Its text is never empty, and has none of the marks around thinking or a call.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// More of the [thinking](Reply::reasoning).
    Reasoning(String),
    /// More of the [answer](Reply::answer). Where the prompt is no conversation, that is all the text.
    Answer(String),
    /// A call of a tool begins.
    #[non_exhaustive]
    ToolCall {
        /// Its place among the reply's [calls](Reply::tool_calls).
        index: usize,
        /// Its [id](ToolCall::id).
        id: String,
        /// The tool's name.
        name: String,
    },
    /// More of a call's arguments.
    #[non_exhaustive]
    ToolArguments {
        /// The call's place.
        index: usize,
        /// The next piece of the JSON text.
        text: String,
    },
    /// The log probability of the next token, if those were [asked for](Options::logprobs).
    Logprob(Logprob),
    /// The last event.
    End(FinishReason),
}

/// A reply as it comes. Dropping it stops the work.
///
/// As an iterator it gives the whole [text](Reply::text), piece by piece. A piece is never empty, has whole
/// characters only, and has no part of a stop string. [`events`](Self::events) gives the same reply with its
/// thinking, answer and calls apart. Nothing follows an error.
#[must_use = "nothing is computed until a stream is read"]
pub struct Stream {
    ticket: Ticket,
    reply: Reply,
    end_tokens: Vec<u32>,
    decoder: Option<TextDecoder>,
    /// Only if log probabilities are wanted.
    tokenizer: Option<Tokenizer>,
    /// The text of the latest token.
    piece: String,
    reader: Reader,
    /// The bytes of text that the tokens have given.
    decoded: usize,
    cancel: Option<Arc<AtomicBool>>,
    clock: Stopwatch,
    ended: Option<Result<()>>,
    told: Told,
}

/// How much of a reply its reader has had.
#[derive(Default)]
struct Told {
    /// Bytes that were given as plain text.
    text: usize,
    /// What has been made into events, of which those in `unread` are still to be given.
    reading: Bookmark,
    calls: usize,
    logprobs: usize,
    unread: VecDeque<Event>,
    end: bool,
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

#[cfg(feature = "grammar")]
impl scheduler::Guide for surefoot_text::grammar::Matching {
    fn mask(&self) -> &[u32] {
        self.mask()
    }

    fn accept(&mut self, token: u32) -> Result<bool> {
        self.accept(token)
    }

    fn pass(&mut self, token: u32) -> Result<()> {
        self.pass(token)
    }

    fn fork(&self) -> Box<dyn scheduler::Guide> {
        Box::new(self.clone())
    }
}

impl Stream {
    /// Queues the reply that is `index` among those to its prompt.
    pub(super) fn start(
        model: &Arc<Model>,
        prompt: &Prepared,
        options: &Options,
        index: usize,
    ) -> Result<Self> {
        let Options { adapter, logprobs, cache_salt: salt, ref stop, .. } = *options;
        let reader = Reader::new(prompt.thinking, prompt.framing, prompt.callable.clone(), stop)?
            .with_json(prompt.is_json);
        let language = match model.language(adapter) {
            Err(error) if !stop.is_empty() => return Err(error),
            language => language.ok(),
        };
        let mut sampling = options.sampling(&language.map(|it| it.defaults.clone()).unwrap_or_default());
        sampling.seed = sampling.seed.wrapping_add(index as u64);
        let end_tokens =
            language.filter(|_| !options.ignore_eos).map(Language::reply_ends).unwrap_or_default();
        let steering = options.steering();
        #[cfg(feature = "grammar")]
        let steering = match &prompt.grammar {
            Some(grammar) => {
                scheduler::Steering { guide: Some(Box::new(grammar.guide(&end_tokens)?)), ..steering }
            }
            None => steering,
        };
        let (max_tokens, ends) = (options.max_tokens.unwrap_or(usize::MAX), end_tokens.clone());
        let partings = prompt.partings;
        let task =
            Task::Generate { sampling, max_tokens, end_tokens: ends, steering, logprobs, salt, partings };
        let request = Request { tokens: prompt.tokens.clone(), adapter, images: Default::default(), task };
        #[cfg(all(feature = "images", not(target_family = "wasm")))]
        let request = model.see(&prompt.images, request)?;
        let id = model.engine.submit(request)?;

        let room = max_tokens.min(model.context()).min(MOST_RESERVED_TOKENS);
        let [text, answer] = [(); 2].map(|()| String::with_capacity(room * USUAL_TOKEN_BYTES));
        let reply = Reply {
            reading: Reading { text, answer, ..Reading::default() },
            tokens: Vec::with_capacity(room),
            logprobs: vec![],
            prompt_tokens: prompt.tokens.clone(),
            cached_tokens: 0,
            tally: scheduler::Tally::default(),
            reasoning_tokens: 0,
            finish_reason: FinishReason::Cancelled,
            stop_string: None,
            has_described_tools: prompt.describes_tools,
            sampling,
            prefill: Duration::ZERO,
            decode: Duration::ZERO,
        };
        Ok(Self {
            ticket: Ticket { model: Arc::clone(model), id },
            reply,
            end_tokens,
            decoder: language.map(|language| language.decoder(prompt.continues, stop)),
            tokenizer: logprobs.and(language).map(|language| language.tokenizer.clone()),
            piece: String::new(),
            reader,
            decoded: 0,
            cancel: options.cancel.clone(),
            clock: Stopwatch::start(),
            ended: None,
            told: Told::default(),
        })
    }

    pub(crate) fn id(&self) -> RequestId {
        self.ticket.id
    }

    /// Takes in the tokens that are ready, without waiting for any. Returns whether the reply has ended.
    #[doc(hidden)]
    pub fn catch_up(&mut self) -> bool {
        use scheduler::Event;
        while self.ended.is_none() {
            match self.ticket.model.engine.poll(self.ticket.id) {
                Some(Event::Token(token)) => self.accept(token),
                Some(Event::Scored(scored)) => {
                    self.accept(scored.token);
                    self.reply.logprobs.push(Logprob::new(scored, self.tokenizer.as_ref()));
                }
                Some(Event::End(Ok(End::EndToken))) => self.end(FinishReason::Stop),
                Some(Event::End(Ok(End::Complete))) => self.end(FinishReason::Length),
                Some(Event::End(Ok(End::ContextFull))) => self.end(FinishReason::Context),
                Some(Event::End(Err(error))) => self.ended = Some(Err(error)),
                _ if self.cancel.as_ref().is_some_and(|flag| flag.load(Relaxed)) => {
                    self.end(FinishReason::Cancelled)
                }
                Some(Event::Rows(_)) | None => break,
            }
        }
        for call in self.reply.reading.calls.iter_mut().rev().take_while(|call| call.id.is_empty()) {
            call.id = format!("call_{:016x}", RandomState::new().hash_one(0));
        }
        self.ended.is_some()
    }

    fn accept(&mut self, token: u32) {
        self.reply.tally = self.ticket.model.engine.lock().work.tally(self.ticket.id);
        let Reply {
            reading, tokens, prompt_tokens, cached_tokens, reasoning_tokens, prefill, decode, ..
        } = &mut self.reply;
        if tokens.is_empty() {
            *prefill = self.clock.elapsed();
            *cached_tokens = self.ticket.model.engine.reused(self.ticket.id);
        } else {
            *decode = self.clock.elapsed() - *prefill;
        }
        tokens.push(token);
        let Some(decoder) = self.decoder.as_mut().filter(|_| !self.end_tokens.contains(&token)) else {
            return;
        };
        self.piece.clear();
        decoder.push_to(token, &mut self.piece);
        self.decoded += self.piece.len();
        let was_thinking = self.reader.is_thinking();
        let has_stopped = self.reader.push(&self.piece, false, reading);
        if was_thinking || self.reader.is_thinking() {
            *reasoning_tokens = tokens.len();
        }
        if has_stopped {
            // The next turn repeats the reply without its stop string, so that is where the cache must end it.
            let (mut kept, mut len) = (tokens.len(), self.decoded);
            while kept > 0 && len > reading.text.len() {
                kept -= 1;
                len = len.saturating_sub(decoder.push(tokens[kept]).len());
            }
            self.ticket.model.engine.lock().work.shorten(self.ticket.id, prompt_tokens.len() + kept);
            self.end(FinishReason::Stop);
        }
    }

    fn end(&mut self, reason: FinishReason) {
        self.ticket.model.engine.release(self.ticket.id);
        let rest = self.decoder.take().map(|mut decoder| decoder.finish()).unwrap_or_default();
        let stopped = self.reader.push(&rest, true, &mut self.reply.reading);
        self.reply.finish_reason = if stopped { FinishReason::Stop } else { reason };
        self.reply.stop_string = self.reader.stop_string().map(String::from);
        self.ended = Some(Ok(()));
    }

    fn advance(&self) {
        self.ticket.model.engine.advance(&[self.ticket.id]);
    }

    /// How the reply ended, if it has and its reader does not yet know.
    fn take_end(&mut self) -> Option<Result<()>> {
        self.ended.clone().filter(|_| !std::mem::replace(&mut self.told.end, true))
    }

    /// The text that has come since the last call.
    #[doc(hidden)]
    pub fn take_text(&mut self) -> &str {
        let from = std::mem::replace(&mut self.told.text, self.reply.reading.text.len());
        &self.reply.reading.text[from..]
    }

    /// The next event if it is ready, and `Ready(None)` after the last. This never computes and never waits, so
    /// one thread can follow many streams: call the model's `advance` when all of them are pending.
    pub fn poll_event(&mut self) -> Poll<Option<Result<Event>>> {
        if self.told.unread.is_empty() {
            self.catch_up();
            self.told.add_events(&self.reply);
        }
        match self.told.unread.pop_front() {
            Some(event) => Poll::Ready(Some(Ok(event))),
            None if self.ended.is_none() => Poll::Pending,
            None => {
                Poll::Ready(self.take_end().map(|end| end.map(|()| Event::End(self.reply.finish_reason))))
            }
        }
    }

    /// Waits for the next event. `None` after the last.
    pub fn next_event(&mut self) -> Option<Result<Event>> {
        loop {
            match self.poll_event() {
                Poll::Ready(event) => return event,
                Poll::Pending => self.advance(),
            }
        }
    }

    /// The events that are still to come.
    pub fn events(&mut self) -> impl Iterator<Item = Result<Event>> {
        std::iter::from_fn(|| self.next_event())
    }

    /// The reply as far as it has been read. Until it ends, its finish reason is `Cancelled`.
    pub fn so_far(&self) -> &Reply {
        &self.reply
    }

    /// Waits for the end, and gives the whole reply, with the pieces that were already read.
    pub fn finish(mut self) -> Result<Reply> {
        while !self.catch_up() {
            self.advance();
        }
        self.ended.transpose()?;
        self.reply.reading.text.shrink_to_fit();
        self.reply.reading.answer.shrink_to_fit();
        self.reply.tokens.shrink_to_fit();
        Ok(self.reply)
    }
}

impl Told {
    /// Makes events of all that is new in `reply`.
    fn add_events(&mut self, reply: &Reply) {
        let Reading { reasoning, answer, calls, .. } = reply.reading.since(&mut self.reading);
        let some = |text: String| Some(text).filter(|text| !text.is_empty());
        self.unread.extend(reply.logprobs[self.logprobs..].iter().cloned().map(Event::Logprob));
        self.logprobs = reply.logprobs.len();
        // The rest of a call that had begun comes before whatever follows that call.
        let mut calls = calls.into_iter().peekable();
        let rest = calls.next_if(|call| call.name.is_empty()).and_then(|call| some(call.arguments));
        self.unread.extend(rest.map(|text| Event::ToolArguments { index: self.calls - 1, text }));
        self.unread.extend(reasoning.and_then(some).map(Event::Reasoning));
        self.unread.extend(some(answer).map(Event::Answer));
        for ToolCall { id, name, arguments, .. } in calls {
            self.unread.push_back(Event::ToolCall { index: self.calls, id, name });
            self.calls += 1;
            self.unread
                .extend(some(arguments).map(|text| Event::ToolArguments { index: self.calls - 1, text }));
        }
    }
}

impl Iterator for Stream {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        while !self.catch_up() && self.told.text == self.reply.reading.text.len() {
            self.advance();
        }
        match self.take_text() {
            "" => self.take_end()?.err().map(Err),
            text => Some(Ok(text.into())),
        }
    }
}

impl FusedIterator for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").finish_non_exhaustive()
    }
}
