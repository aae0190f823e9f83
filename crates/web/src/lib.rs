//! The engine, for the worker of the npm package. Values cross as JSON, and an error is thrown as JSON.
//!
//! A worker can read a `Blob` without waiting, so files are mounted and load as they do from a disk.

#![cfg(target_family = "wasm")]
#![allow(missing_docs, reason = "only package/worker.js calls the exports")]

mod json;
mod loading;
mod running;

use wasm_bindgen::prelude::*;

#[wasm_bindgen(start)]
fn start() {
    surefoot::Spelling::JavaScript.adopt();
}
