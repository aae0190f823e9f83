//! Work on a loaded model. Between steps it awaits the worker's `pause`, which says whether to stop.

use std::sync::Arc;

use js_sys::{Function, Promise};
use serde::Deserialize;
use serde_json::json;
use surefoot_core::{Error, ErrorKind, Result};
use surefoot_engine::{EncodeSettings, Encoder, Input, Message, Prefix, Prompt, Reading, Settings};
use wasm_bindgen::prelude::*;
use wasm_bindgen_futures::JsFuture;

use crate::{parse, thrown};

pub enum Kind {
    Generator(Arc<surefoot_engine::Model>),
    Embedder(Arc<Encoder>),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Turn {
    role: String,
    content: String,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a text, or messages that each have a role and a content")]
enum Given {
    Text(String),
    Chat(Vec<Turn>),
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct GenerateOptions {
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_k: Option<u32>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repeat_penalty: Option<f32>,
    presence_penalty: f32,
    frequency_penalty: f32,
    seed: Option<u64>,
    stop: Vec<String>,
    think: Option<bool>,
}

impl From<GenerateOptions> for Settings {
    fn from(given: GenerateOptions) -> Self {
        let GenerateOptions {
            max_tokens, temperature, top_k, top_p, min_p, repeat_penalty, seed, think, ..
        } = given;
        let GenerateOptions { presence_penalty, frequency_penalty, stop, .. } = given;
        let sampling = Self { temperature, top_k, top_p, min_p, repeat_penalty, seed, ..Self::default() };
        Self { max_tokens, presence_penalty, frequency_penalty, stop, think, ..sampling }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct EmbedOptions {
    prompt_name: Option<String>,
    dimensions: Option<usize>,
    normalize: bool,
    truncate: bool,
}

async fn wait(pause: &Function) -> Result<()> {
    let promise = Promise::resolve(&pause.call0(&JsValue::NULL).unwrap_or_default());
    match JsFuture::from(promise).await {
        Ok(stops) if stops.is_falsy() => Ok(()),
        _ => {
            Err(Error::new(ErrorKind::Cancelled, "the work was stopped", "it was aborted", "Start it again."))
        }
    }
}

fn wrong_task(asked: &str) -> JsValue {
    let what = format!("cannot {asked} with this model");
    thrown(Error::new(ErrorKind::Usage, what, "it is made for another task", "See its `task`."))
}

#[wasm_bindgen]
pub struct Model {
    kind: Kind,
    facts: String,
}

#[wasm_bindgen(getter_with_clone)]
pub struct Matrix {
    pub values: Vec<f32>,
    pub width: usize,
    pub truncated: usize,
}

impl Model {
    pub fn new(kind: Kind, facts: String) -> Self {
        Self { kind, facts }
    }

    fn generator(&self) -> Result<&Arc<surefoot_engine::Model>, JsValue> {
        if let Kind::Generator(model) = &self.kind { Ok(model) } else { Err(wrong_task("generate")) }
    }
}

#[wasm_bindgen]
impl Model {
    pub fn describe(&self) -> String {
        self.facts.clone()
    }

    /// Tells `on_text` of each new piece, which may be empty, and of the tokens so far.
    pub async fn generate(
        &self,
        prompt: String,
        options: String,
        pause: Function,
        on_text: Function,
    ) -> Result<String, JsValue> {
        let (model, settings) = (self.generator()?, parse::<GenerateOptions>(&options)?.into());
        let started = match parse(&prompt)? {
            Given::Text(text) => model.start(Prompt::Text(&text), &settings),
            Given::Chat(turns) => {
                let messages: Vec<_> =
                    turns.into_iter().map(|turn| Message::new(&turn.role, turn.content)).collect();
                model.start(Prompt::Chat(&messages), &settings)
            }
        };
        let (mut generation, mut told) = (started.map_err(thrown)?, 0);
        loop {
            let (has_ended, tokens) = (generation.catch_up(), generation.so_far().tokens.len());
            let text = generation.take_text();
            if std::mem::replace(&mut told, tokens) < tokens || !text.is_empty() {
                on_text.call2(&JsValue::NULL, &text.into(), &tokens.into())?;
            }
            if has_ended {
                break;
            }
            wait(&pause).await.map_err(thrown)?;
            model.advance();
        }
        let reply = generation.finish().map_err(thrown)?;
        let (reason, seed) = (reply.finish_reason.name(), reply.sampling.seed);
        let Reading { text, reasoning, answer, .. } = reply.reading;
        Ok(json!({ "text": text, "reasoning": reasoning, "answer": answer, "tokens": reply.tokens, "promptTokens": reply.prompt_tokens, "finishReason": reason, "seed": seed }).to_string())
    }

    pub async fn logits(&self, tokens: String, step: usize, pause: Function) -> Result<Matrix, JsValue> {
        let (model, tokens) = (self.generator()?, parse::<Vec<u32>>(&tokens)?);
        let values =
            model.logits_with_pauses(&tokens, step, async || wait(&pause).await).await.map_err(thrown)?;
        Ok(Matrix { values, width: model.width(), truncated: 0 })
    }

    pub async fn embed(&self, texts: String, options: String, pause: Function) -> Result<Matrix, JsValue> {
        let Kind::Embedder(encoder) = &self.kind else { return Err(wrong_task("embed")) };
        let (texts, EmbedOptions { prompt_name, dimensions, normalize, truncate }) =
            (parse::<Vec<String>>(&texts)?, parse(&options)?);
        let prompt = prompt_name.map_or(Prefix::Default, Prefix::Named);
        let settings =
            EncodeSettings { prompt, dimensions, normalize, truncate, ..EncodeSettings::default() };
        let inputs: Vec<_> = texts.iter().map(|text| Input::Text(text)).collect();
        let vectors = encoder
            .embed_with_pauses(&inputs, &settings, async || wait(&pause).await)
            .await
            .map_err(thrown)?;
        let truncated = vectors.counts.iter().filter(|count| count.dropped > 0).count();
        Ok(Matrix { values: vectors.values, width: vectors.width, truncated })
    }
}
