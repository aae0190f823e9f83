//! Model files, tokenizers and templates. Internal to Surefoot: use the surefoot crate.

#![forbid(unsafe_code)]

pub mod gguf;
mod source;
mod tensor;

pub use tensor::StoredTensor;
mod recipe;

pub use recipe::{Outline, Recipe};
