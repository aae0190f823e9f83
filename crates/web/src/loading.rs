//! Opens a device, and loads a model onto it.

use std::cell::RefCell;
use std::io;
use std::path::Path;
use std::sync::Arc;

use js_sys::{Function, Uint8Array};
use serde::Deserialize;
use serde_json::{Value, json};
use surefoot_core::{Error, ErrorKind, Result};
use surefoot_devices::Opened;
use surefoot_engine::{Encoder, EncoderSizing, LoadOptions, Progress, Sizing, Text};
use surefoot_models::{Files, Location, Task};
use wasm_bindgen::prelude::*;

use crate::running::{Kind, Model};
use crate::{parse, problem, thrown};

/// A browser does not tell how much memory is free, so the default is modest.
const DEFAULT_CONTEXT: usize = 4096;
/// Replies that are computed together, and rows of logits in a step.
const BATCH: usize = 4;
const SCORED_ROWS: usize = 16;

const FOLDER: &str = "model";

thread_local! {
    static ON_PROGRESS: RefCell<Option<Function>> = RefCell::default();
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    context: Option<usize>,
    quant: Option<String>,
    tokenizer: Option<bool>,
}

pub fn describe(opened: &Opened) -> Value {
    let device = opened.backend().describe();
    json!({ "id": device.id, "name": device.name, "kind": device.kind.name(), "kernels": device.kernels })
}

#[wasm_bindgen]
pub fn mount(name: &str, len: f64, read: Function) {
    surefoot_models::mount(Path::new(FOLDER).join(name), len as u64, move |offset, buffer| {
        let bytes = read.call2(&JsValue::NULL, &(offset as f64).into(), &buffer.len().into());
        let bytes = bytes.ok().and_then(|it| it.dyn_into::<Uint8Array>().ok());
        let whole = bytes.filter(|bytes| bytes.length() as usize == buffer.len());
        whole
            .map(|bytes| bytes.copy_to(buffer))
            .ok_or_else(|| io::Error::other("the browser could not read it"))
    });
}

#[wasm_bindgen]
pub struct Device(Opened);

#[wasm_bindgen]
pub async fn open(request: String) -> Result<Device, JsValue> {
    surefoot_devices::select_in_browser(&request).await.map(Device).map_err(thrown)
}

fn load(opened: Opened, Settings { context, quant, tokenizer }: Settings) -> Result<(Kind, Value)> {
    let report = |Progress { done, total, .. }: Progress<'_>| {
        let arguments = [done, total].map(|bytes| JsValue::from(bytes as f64));
        ON_PROGRESS.with_borrow(|report| {
            report.as_ref().map(|it| it.call2(&JsValue::NULL, &arguments[0], &arguments[1]))
        });
    };
    let quant = quant.as_deref().map(str::parse).transpose()?;
    let sizing = Sizing {
        quant,
        context,
        longest_context: DEFAULT_CONTEXT,
        sequences: BATCH,
        scored_rows: SCORED_ROWS,
        ..Sizing::default()
    };
    let text = if tokenizer == Some(false) { Text::None } else { Text::Tokenizer };
    let options = LoadOptions {
        sizing,
        text,
        threads: Some(1),
        progress: Some(Arc::new(report)),
        ..LoadOptions::default()
    };
    let (device, location) = (describe(&opened), Location::of_path(Path::new(FOLDER))?);
    let task = Task::of(&location)?;
    let (kind, context, warnings) = match task {
        Task::Generate => {
            let model = surefoot_engine::load_onto(opened, &location, &options)?;
            (Kind::Generator(Arc::clone(&model)), model.context(), model.warnings().to_vec())
        }
        Task::Embed if options.text == Text::None => {
            let (what, why) = ("cannot leave out the tokenizer", "this model is made to embed texts");
            return Err(Error::new(ErrorKind::Usage, what, why, "Leave out that option."));
        }
        Task::Embed => {
            let sizing = EncoderSizing { quant, max_tokens: context, batch_tokens: None };
            let encoder = Arc::new(Encoder::place(opened, Files::Disk(location), task, &options, sizing)?);
            (Kind::Embedder(Arc::clone(&encoder)), encoder.max_tokens(), encoder.warnings().to_vec())
        }
        Task::Rerank => {
            let why = "it is a cross-encoder, and the browser package does not rerank";
            return Err(Error::new(
                ErrorKind::Model,
                "cannot load this model",
                why,
                "Use an embedding model.",
            ));
        }
    };
    let warnings: Vec<_> = warnings.iter().map(problem).collect();
    Ok((kind, json!({ "task": task.name(), "device": device, "context": context, "warnings": warnings })))
}

#[wasm_bindgen]
impl Device {
    pub fn describe(&self) -> String {
        let passed_over: Vec<_> = self.0.passed_over().iter().map(|it| problem(it.problem())).collect();
        json!({ "device": describe(&self.0), "warnings": passed_over }).to_string()
    }

    pub fn load(self, settings: &str, on_progress: Function) -> Result<Model, JsValue> {
        ON_PROGRESS.set(Some(on_progress));
        let (kind, facts) = load(self.0, parse(settings)?).map_err(thrown)?;
        Ok(Model::new(kind, facts.to_string()))
    }
}
