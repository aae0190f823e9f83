//! Model files, tokenizers and templates. Internal to Surefoot: use the surefoot crate.

#![forbid(unsafe_code)]

mod adapter;
#[cfg(all(feature = "hub", not(target_family = "wasm")))]
pub mod catalog;
#[cfg(feature = "templates")]
pub mod chat;
mod checkpoint;
mod config;
mod contents;
mod decoder;
pub mod dialect;
mod disk;
#[cfg(not(target_family = "wasm"))]
pub mod draft;
mod embedding;
mod export;
mod family;
mod folder;
mod generation;
pub mod gguf;
#[cfg(all(feature = "hub", not(target_family = "wasm")))]
mod hub;
mod locate;
mod location;
mod ollama;
mod parameter;
mod parts;
#[cfg(not(target_family = "wasm"))]
pub mod quantize;
mod recipe;
mod rope;
pub mod safetensors;
mod source;
mod spec;
#[cfg(feature = "templates")]
mod template;
mod template_source;
mod tensor;
pub mod text_file;
pub mod tokenizer;
mod view;
mod weights;

pub use adapter::{ADAPTER_FILES, Adapter, Adapters, MOST_RANK, TextFiles, base_model, two_adapters};
pub use checkpoint::Checkpoint;
#[cfg(target_family = "wasm")]
pub use disk::mounted::mount;
pub use embedding::{Conventions, Embedding, Files, Pooling, Task};
pub use export::{Export, ExportedTensor};
pub use family::Family;
pub use generation::GenerationDefaults;
pub use locate::{Download, Fetch, Need, locate};
pub use location::Location;
pub use parts::Needed;
pub use recipe::{Outline, Recipe};
pub use rope::{Divisors, Rotary, Scaling};
pub use spec::{Biases, Spec};
#[cfg(feature = "templates")]
pub use template::{ChatOptions, ChatTemplate};
pub use tensor::StoredTensor;
pub use tokenizer::{EncodeOptions, Encoded, TextDecoder, Tokenizer};
pub use weights::Weights;
