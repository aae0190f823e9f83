//! Opens a device, and loads a model onto it.

use std::cell::RefCell;
use std::io;
use std::path::Path;

use js_sys::{Function, Uint8Array};
use serde::Deserialize;
use serde_json::json;
use surefoot::browser::{self, Selection};
use surefoot::devices::json::{device, problem};
use surefoot::{AnyModel, Progress, given};
use wasm_bindgen::prelude::*;

use crate::json::{parse, thrown};
use crate::running::Model;

const FOLDER: &str = "model";

thread_local! {
    static ON_PROGRESS: RefCell<Option<Function>> = RefCell::default();
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LoadArguments {
    context: Option<usize>,
    quant: Option<String>,
    tokenizer: Option<bool>,
}

#[wasm_bindgen]
pub fn mount(name: &str, len: f64, read: Function) {
    browser::mount(Path::new(FOLDER).join(name), len as u64, move |offset, buffer| {
        let bytes = read.call2(&JsValue::NULL, &(offset as f64).into(), &buffer.len().into());
        let bytes = bytes.ok().and_then(|it| it.dyn_into::<Uint8Array>().ok());
        let whole = bytes.filter(|bytes| bytes.length() as usize == buffer.len());
        whole
            .map(|bytes| bytes.copy_to(buffer))
            .ok_or_else(|| io::Error::other("the browser could not read it"))
    });
}

#[wasm_bindgen]
pub struct Device(Selection);

#[wasm_bindgen]
pub async fn open(request: String) -> Result<Device, JsValue> {
    Selection::open(&request).await.map(Device).map_err(thrown)
}

fn report(progress: Progress<'_>) {
    let [done, total] = [progress.done(), progress.total()].map(|bytes| JsValue::from(bytes as f64));
    ON_PROGRESS.with_borrow(|report| report.as_ref().map(|it| it.call2(&JsValue::NULL, &done, &total)));
}

#[wasm_bindgen]
impl Device {
    pub fn describe(&self) -> String {
        let opened = self.0.device();
        let passed_over: Vec<_> = opened.passed_over().iter().map(|it| problem(it.problem())).collect();
        json!({ "device": device(&opened), "warnings": passed_over }).to_string()
    }

    pub fn load(self, settings: &str, on_progress: Function) -> Result<Model, JsValue> {
        ON_PROGRESS.set(Some(on_progress));
        let LoadArguments { context, quant, tokenizer } = parse(settings)?;
        let builder = given!(AnyModel::builder(FOLDER), context: context, max_tokens: context, quant: quant);
        let builder = if tokenizer == Some(false) { builder.without_tokenizer() } else { builder };
        self.0.load(builder.on_progress(report)).map(Model).map_err(thrown)
    }
}
