//! `/v1/completions`: continues texts as they are.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde_json::{Map, Value, json};
use surefoot::{Event, Logprob, Prompt, Reply, Task, given};

use super::output::{Choice, Output, finish_reason};
use super::parameters::{MOST_REPLIES, Parameters};
use crate::app::App;
use crate::error::{ApiError, Result};
use crate::exchange::Started;
use crate::exchange::sampling::MOST_TOP_LOGPROBS;
use crate::fields::{Fields, Input};
use crate::queue::blocking;

/// OpenAI's default for this route.
const DEFAULT_MAX_TOKENS: usize = 16;

/// Each choice echoes its prompt's, which takes writing and no computing.
const MOST_REPEATED_LOGPROBS: usize = 500_000;

pub async fn completions(State(app): State<Arc<App>>, mut fields: Fields) -> Result<Response> {
    let offer = app.models.requested(&mut fields, Task::Generate)?;
    let inputs = fields.inputs("prompt", MOST_REPLIES)?;
    let mut parameters = Parameters::read(&mut fields, &offer)?;
    let (delivery, n) = (parameters.delivery, parameters.delivery.n);
    let top = fields.count("logprobs", 0, MOST_TOP_LOGPROBS)?;
    let max_tokens = fields.count("max_tokens", 0, usize::MAX)?.unwrap_or(DEFAULT_MAX_TOKENS);
    parameters.options = given!(parameters.options.max_tokens(max_tokens), logprobs: top);
    let echoes = fields.flag("echo")?.unwrap_or(false);
    if fields.count("best_of", 1, usize::MAX)?.is_some_and(|best_of| best_of != n && best_of != 1) {
        return Err(ApiError::unsupported("best_of", "is supported only when it equals 'n'"));
    }
    fields.only("suffix", json!(""))?;
    fields.finish()?;
    if inputs.len() * n > MOST_REPLIES {
        let why = format!("asks for {} replies in all, and the limit is {MOST_REPLIES}", inputs.len() * n);
        return Err(ApiError::invalid("n", why));
    }

    let places = app.queue.enter(inputs.len() * n)?;
    let lease = app.models.lease(offer).await?;
    let held = lease.clone();
    let tokenize = move || {
        let (model, options) = (held.generator()?, &parameters.options);
        let both = |input: Input| {
            let tokens = model.tokenize_to_fit(input.as_prompt(), options)?;
            let text = match input {
                Input::Text(text) => text,
                _ if echoes && tokens.len() <= model.context() => model.detokenize_with(&tokens, options)?,
                _ => String::new(),
            };
            Ok((tokens, text))
        };
        Ok((inputs.into_iter().map(both).collect::<Result<(Vec<_>, Vec<_>)>>()?, parameters))
    };
    let ((prompts, texts), parameters) = app.queue.prepare(tokenize).await?;
    let scored = prompts.iter().map(Vec::len).sum::<usize>() * top.map_or(0, |top| top + 1);
    if echoes && scored * (n - 1) > MOST_REPEATED_LOGPROBS {
        let why = format!("would repeat {} log probabilities of prompts", scored * (n - 1));
        return Err(ApiError::invalid("n", format!("{why}, and the limit is {MOST_REPEATED_LOGPROBS}")));
    }
    let held = lease.clone();
    let (replies, choices) = blocking(move |is_abandoned| {
        let (model, has_logprobs, mut choices) = (held.generator()?, top.is_some(), vec![]);
        let scoring = (echoes && has_logprobs)
            .then(|| parameters.options.clone().cancel_flag(Arc::clone(is_abandoned)));
        let start =
            |n| parameters.names.start(model, prompts.iter().map(Prompt::from), n, &parameters.options);
        if scoring.is_some() {
            // Scoring takes long, so a bad schema is refused first.
            start(0)?;
        }
        for (tokens, text) in prompts.iter().zip(texts) {
            let scored = scoring.as_ref().map_or(Ok(vec![]), |options| model.logprobs(tokens, options))?;
            let echo = echoes.then(|| Arc::new((text, scored)));
            choices.extend(std::iter::repeat_n(Completion { has_logprobs, echo, offset: 0 }, n));
        }
        Ok((start(n)?, choices))
    })
    .await?;
    Started::new(lease, places, replies, delivery.is_streamed)?
        .respond(|head| Output::new(head, delivery, choices))
        .await
}

#[derive(Clone)]
struct Completion {
    has_logprobs: bool,
    /// The prompt, until it has been written.
    echo: Option<Arc<(String, Vec<Logprob>)>>,
    /// Characters in the tokens that have been written.
    offset: usize,
}

impl Completion {
    fn write<'a>(
        &mut self,
        text: &str,
        logprobs: impl Iterator<Item = &'a Logprob> + Clone,
        end: Option<&Reply>,
    ) -> Value {
        let logprobs = self.has_logprobs.then(|| {
            let name = |scored: &Logprob| match str::from_utf8(&scored.bytes) {
                Ok(text) => text.to_owned(),
                Err(_) => format!("bytes:{}", scored.bytes.escape_ascii()),
            };
            let top = |scored: &Logprob| {
                let named = scored.top.iter().chain([scored]).map(|it| (name(it), json!(it.logprob)));
                (!scored.logprob.is_nan()).then(|| named.collect::<Map<_, _>>())
            };
            let offset = |scored: &Logprob| {
                let shown = if scored.is_special { &[][..] } else { &scored.bytes };
                let starts = shown.iter().filter(|&byte| byte & 0xc0 != 0x80).count();
                self.offset += starts;
                self.offset - starts
            };
            json!({
                "tokens": logprobs.clone().map(name).collect::<Value>(),
                "token_logprobs": logprobs.clone().map(|scored| scored.logprob).collect::<Value>(),
                "top_logprobs": logprobs.clone().map(top).collect::<Value>(),
                "text_offset": logprobs.map(offset).collect::<Value>(),
            })
        });
        json!({ "text": text, "logprobs": logprobs, "finish_reason": end.map(finish_reason) })
    }
}

impl Choice for Completion {
    const ID_PREFIX: &str = "cmpl-";
    const OBJECTS: [&str; 2] = ["text_completion"; 2];

    fn opening(&mut self) -> Option<Value> {
        self.echo.take().map(|echo| self.write(&echo.0, echo.1.iter(), None))
    }

    fn chunk(&mut self, events: Vec<Event>, end: Option<&Reply>) -> Value {
        let (mut text, mut logprobs) = (String::new(), vec![]);
        for event in events {
            match event {
                Event::Answer(more) => text += &more,
                Event::Logprob(scored) => logprobs.push(scored),
                _ => {}
            }
        }
        self.write(&text, logprobs.iter(), end)
    }

    fn whole(&mut self, reply: &Reply) -> Value {
        let (text, scored) = &*self.echo.take().unwrap_or_default();
        self.write(&format!("{text}{}", reply.text()), scored.iter().chain(reply.logprobs()), Some(reply))
    }
}
