//! `/v1/completions`: continues texts as they are.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::{Map, Value, json};
use surefoot_core::{Error, ErrorKind};
use surefoot_engine::{Logprobs, Model, Prompt, Reading, Reply, Shape};
use surefoot_models::Tokenizer;

use super::output::{Choice, finish_reason, respond, spelling};
use super::parameters::{MOST_REPLIES, MOST_TOP_LOGPROBS, Parameters};
use super::tools::answer_schema;
use crate::App;
use crate::error::{ApiError, Result};
use crate::fields::{Fields, Input};
use crate::http::body::Response;
use crate::models::Task;
use crate::queue::blocking;

/// OpenAI's default for this route.
const DEFAULT_MAX_TOKENS: usize = 16;

/// Each choice echoes its prompt's, which takes memory and no computing.
const MOST_REPEATED_LOGPROBS: usize = 500_000;

pub async fn completions(app: &App, mut fields: Fields) -> Result<Response> {
    let offer = app.models.requested(&mut fields, Task::Generate)?;
    let inputs = fields.inputs("prompt", MOST_REPLIES)?;
    let mut parameters = Parameters::read(&mut fields)?;
    let (n, top) = (parameters.n, fields.count("logprobs", 0, MOST_TOP_LOGPROBS)?);
    (parameters.settings.logprobs, parameters.settings.adapter) = (top, offer.adapter);
    parameters.settings.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
    let schema = answer_schema(&mut fields)?;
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
    let adapter = parameters.settings.adapter;
    let tokenize = move || {
        let shape = Shape { schema: schema.as_ref(), ..Shape::default() };
        let grammar = shape.grammar().map_err(|error| ApiError::from(error).about("response_format"))?;
        let model = &held.generator()?.model;
        let language = model.language(adapter)?;
        let both = |input| match input {
            Input::Text(text) => Ok((language.encode(&text, model.context())?, text)),
            Input::Tokens(tokens) if echoes && tokens.len() <= model.context() => {
                Ok((tokens.clone(), language.tokenizer.decode(&tokens)))
            }
            Input::Tokens(tokens) => Ok((tokens, String::new())),
        };
        Ok((inputs.into_iter().map(both).collect::<Result<Vec<_>>>()?, grammar))
    };
    let prompts;
    (prompts, parameters.settings.grammar) = app.queue.prepare(tokenize).await?;
    let scored = prompts.iter().map(|(tokens, _)| tokens.len()).sum::<usize>() * top.map_or(0, |top| top + 1);
    if echoes && scored * (n - 1) > MOST_REPEATED_LOGPROBS {
        let why = format!("would repeat {} log probabilities of prompts", scored * (n - 1));
        return Err(ApiError::invalid("n", format!("{why}, and the limit is {MOST_REPEATED_LOGPROBS}")));
    }
    let held = lease.clone();
    let (parameters, replies, choices) = blocking(move |is_abandoned| {
        let (model, mut choices) = (&held.generator()?.model, vec![]);
        for (tokens, text) in &prompts {
            let mut choice = Completion::new(&model.language(adapter)?.tokenizer, top.is_some());
            if echoes {
                choice.echo = Some((text.clone(), score(model, tokens, &parameters.settings, is_abandoned)?));
            }
            choices.extend(std::iter::repeat_n(choice, n));
        }
        let replies = parameters.start(model, prompts.iter().map(|(tokens, _)| Prompt::Tokens(tokens)))?;
        Ok((parameters, replies, choices))
    })
    .await?;
    respond(lease, places, &parameters, replies, choices).await
}

/// The log probabilities of a prompt's tokens, if they are wanted. The first has none: that is NaN.
fn score(
    model: &Model,
    tokens: &[u32],
    settings: &surefoot_engine::Settings,
    is_abandoned: &AtomicBool,
) -> Result<Vec<Logprobs>> {
    let Some((top, &token)) = settings.logprobs.zip(tokens.first()) else { return Ok(vec![]) };
    let mut scored = vec![Logprobs { token, logprob: f32::NAN, top: vec![] }];
    model.logprobs(tokens, settings.adapter, top, |logprobs| {
        scored.push(logprobs);
        let abandoned =
            || Error::new(ErrorKind::Cancelled, "the prompt was not scored", "its client has gone", "");
        if is_abandoned.load(Relaxed) { Err(abandoned()) } else { Ok(()) }
    })?;
    Ok(scored)
}

#[derive(Clone)]
struct Completion {
    /// Only if log probabilities are wanted.
    tokenizer: Option<Tokenizer>,
    /// The prompt, until it has been written.
    echo: Option<(String, Vec<Logprobs>)>,
    /// Characters in the tokens that have been written.
    offset: usize,
}

impl Completion {
    fn new(tokenizer: &Tokenizer, has_logprobs: bool) -> Self {
        Self { tokenizer: has_logprobs.then(|| tokenizer.clone()), echo: None, offset: 0 }
    }

    fn write(&mut self, text: &str, logprobs: &[Logprobs], end: Option<&Reply>) -> Value {
        let logprobs = self.tokenizer.as_ref().map(|tokenizer| {
            let name = |token| match String::from_utf8(spelling(tokenizer, token)) {
                Ok(text) => text,
                Err(error) => format!("bytes:{}", error.as_bytes().escape_ascii()),
            };
            let top = |scored: &Logprobs| {
                let all = scored.top.iter().copied().chain([(scored.token, scored.logprob)]);
                let named: Map<_, _> = all.map(|(token, logprob)| (name(token), json!(logprob))).collect();
                (!scored.logprob.is_nan()).then_some(named)
            };
            let offset = |scored: &Logprobs| {
                let starts = tokenizer.bytes(scored.token).iter().filter(|&byte| byte & 0xc0 != 0x80).count();
                self.offset += starts;
                self.offset - starts
            };
            json!({
                "tokens": logprobs.iter().map(|scored| name(scored.token)).collect::<Value>(),
                "token_logprobs": logprobs.iter().map(|scored| scored.logprob).collect::<Value>(),
                "top_logprobs": logprobs.iter().map(top).collect::<Value>(),
                "text_offset": logprobs.iter().map(offset).collect::<Value>(),
            })
        });
        json!({ "text": text, "logprobs": logprobs, "finish_reason": end.map(finish_reason) })
    }
}

impl Choice for Completion {
    const ID_PREFIX: &str = "cmpl-";
    const OBJECTS: [&str; 2] = ["text_completion"; 2];

    fn opening(&mut self) -> Option<Value> {
        self.echo.take().map(|(text, logprobs)| self.write(&text, &logprobs, None))
    }

    fn chunk(&mut self, news: &Reading, logprobs: &[Logprobs], end: Option<&Reply>) -> Option<Value> {
        Some(self.write(&news.text, logprobs, end))
    }

    fn whole(&mut self, reply: &Reply, logprobs: &[Logprobs]) -> Value {
        let (text, mut scored) = self.echo.take().unwrap_or_default();
        scored.extend_from_slice(logprobs);
        self.write(&(text + &reply.reading.text), &scored, Some(reply))
    }
}
