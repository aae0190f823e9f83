//! The engine, for the worker of the npm package. Values cross as JSON, and an error is thrown as JSON.
//!
//! A worker can read a `Blob` without waiting, so files are mounted and load as they do from a disk.

#![cfg(target_family = "wasm")]
#![allow(missing_docs, reason = "only package/worker.js calls the exports")]

mod loading;
mod running;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use surefoot_core::{Error, ErrorKind, Problem, Spelling};
use wasm_bindgen::prelude::*;

#[wasm_bindgen(start)]
fn start() {
    Spelling::JavaScript.adopt();
}

fn problem(problem: &Problem) -> Value {
    json!({ "what": problem.what(), "why": problem.why(), "fix": problem.fix() })
}

fn thrown(error: Error) -> JsValue {
    let mut fields = problem(error.problem());
    fields["kind"] = format!("{:?}", error.kind()).into();
    fields.to_string().into()
}

fn parse<T: DeserializeOwned>(json: &str) -> Result<T, JsValue> {
    serde_json::from_str(json).map_err(|error| {
        let why = error.to_string();
        let why = why.rsplit_once(" at line ").map_or(why.as_str(), |(start, _)| start);
        thrown(Error::new(ErrorKind::Usage, "cannot use those arguments", why, "See the package's types."))
    })
}
