//! Work on a loaded model. Between steps it awaits the worker's `pause`, which says whether to stop.

use js_sys::{Function, Promise};
use serde::Deserialize;
use serde_json::json;
use surefoot::devices::json::problem;
use surefoot::{AnyModel, EmbedOptions, Error, ErrorKind, Message, Options, Result, browser, given};
use wasm_bindgen::prelude::*;
use wasm_bindgen_futures::JsFuture;

use crate::json::{parse, thrown};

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
struct GenerateArguments {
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
    think: Option<Think>,
    continue_reply: bool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "think must be true, false, \"low\", \"medium\" or \"high\"")]
enum Think {
    Switch(bool),
    Level(String),
}

impl From<GenerateArguments> for Options {
    fn from(it: GenerateArguments) -> Self {
        let options =
            Self::new().presence_penalty(it.presence_penalty).frequency_penalty(it.frequency_penalty);
        let options = match it.think {
            Some(Think::Switch(is_on)) => options.think(is_on),
            Some(Think::Level(level)) => options.think(true).reasoning_effort(level),
            None => options,
        };
        given!(it.stop.into_iter().fold(options, Self::stop), max_tokens: it.max_tokens,
            temperature: it.temperature, top_k: it.top_k, top_p: it.top_p, min_p: it.min_p,
            repeat_penalty: it.repeat_penalty, seed: it.seed, continue_reply: Some(it.continue_reply))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct EmbedArguments {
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
pub struct Model(pub(crate) AnyModel);

#[wasm_bindgen(getter_with_clone)]
pub struct Matrix {
    pub values: Vec<f32>,
    pub width: usize,
    pub truncated: usize,
}

impl Model {
    fn generator(&self) -> Result<&surefoot::Model, JsValue> {
        if let AnyModel::Generator(model) = &self.0 { Ok(model) } else { Err(wrong_task("generate")) }
    }
}

#[wasm_bindgen]
impl Model {
    pub fn describe(&self) -> String {
        let warnings: Vec<_> = self.0.warnings().iter().map(problem).collect();
        json!({ "task": self.0.task().name(), "context": self.0.context(), "warnings": warnings }).to_string()
    }

    /// Tells `on_text` of each new piece, which may be empty, of the tokens so far, and of what is new in the thinking and
    /// in the answer.
    pub async fn generate(
        &self,
        prompt: String,
        options: String,
        pause: Function,
        on_text: Function,
    ) -> Result<String, JsValue> {
        let (model, options) = (self.generator()?, parse::<GenerateArguments>(&options)?.into());
        let started = match parse(&prompt)? {
            Given::Text(text) => model.stream(&text, &options),
            Given::Chat(turns) => {
                let messages: Vec<_> =
                    turns.into_iter().map(|turn| Message::new(&turn.role, turn.content)).collect();
                model.stream(&messages, &options)
            }
        };
        let (mut stream, mut told, mut read) = (started.map_err(thrown)?, 0, [0; 2]);
        loop {
            let (has_ended, tokens) = (stream.catch_up(), stream.so_far().tokens().len());
            let (text, reply) = (JsValue::from(stream.take_text()), stream.so_far());
            if std::mem::replace(&mut told, tokens) < tokens || has_ended {
                let mut new = |part: usize, all: &str| {
                    JsValue::from(
                        all.get(std::mem::replace(&mut read[part], all.len())..).unwrap_or_default(),
                    )
                };
                let (thought, answer) =
                    (new(0, reply.reasoning().unwrap_or_default()), new(1, reply.answer()));
                on_text.call4(&JsValue::NULL, &text, &tokens.into(), &thought, &answer)?;
            }
            if has_ended {
                break;
            }
            wait(&pause).await.map_err(thrown)?;
            model.advance();
        }
        let reply = stream.finish().map_err(thrown)?;
        let reply = json!({
            "text": reply.text(),
            "reasoning": reply.reasoning(),
            "answer": reply.answer(),
            "tokens": reply.tokens(),
            "promptTokens": reply.prompt_tokens(),
            "finishReason": reply.finish_reason().name(),
            "stopString": reply.stop_string(),
            "seed": reply.seed(),
        });
        Ok(reply.to_string())
    }

    pub async fn logits(&self, tokens: String, step: usize, pause: Function) -> Result<Matrix, JsValue> {
        let (model, tokens) = (self.generator()?, parse::<Vec<u32>>(&tokens)?);
        let values =
            browser::logits(model, &tokens, step, async || wait(&pause).await).await.map_err(thrown)?;
        Ok(Matrix { values, width: model.logits_width(), truncated: 0 })
    }

    pub async fn embed(&self, texts: String, options: String, pause: Function) -> Result<Matrix, JsValue> {
        let AnyModel::Embedder(model) = &self.0 else { return Err(wrong_task("embed")) };
        let (texts, EmbedArguments { prompt_name, dimensions, normalize, truncate }) =
            (parse::<Vec<String>>(&texts)?, parse(&options)?);
        let options = EmbedOptions::new().normalize(normalize).truncate(truncate);
        let options = given!(options, prompt_name: prompt_name, dimensions: dimensions);
        let vectors =
            browser::embed(model, &texts, &options, async || wait(&pause).await).await.map_err(thrown)?;
        let truncated = vectors.token_counts().filter(|count| count.dropped() > 0).count();
        Ok(Matrix { width: vectors.dimensions(), values: vectors.into_flat(), truncated })
    }
}
