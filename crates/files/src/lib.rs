//! A model's files: names in, byte ranges and metadata out. Internal to Surefoot: use the surefoot crate.

#![forbid(unsafe_code)]

pub mod contents;
mod disk;
#[cfg(not(target_family = "wasm"))]
pub mod draft;
pub mod folder;
pub mod gguf;
#[cfg(all(feature = "hub", not(target_family = "wasm")))]
pub mod hub;
pub mod locate;
pub mod location;
pub mod message;
#[cfg(not(target_family = "wasm"))]
pub mod names;
pub mod ollama;
#[cfg(not(target_family = "wasm"))]
pub mod rewrite;
pub mod safetensors;
#[cfg(not(target_family = "wasm"))]
pub mod scaled;
pub mod source;
pub mod tensor;
pub mod text_file;

#[cfg(target_family = "wasm")]
pub use disk::mounted::mount;
pub use folder::ADAPTER_FILES;
pub use locate::{Download, Fetch, Images, Need};
pub use location::Location;
pub use tensor::StoredTensor;
