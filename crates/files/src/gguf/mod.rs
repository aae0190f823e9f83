//! GGUF, the file format of llama.cpp and Ollama.

mod header;
mod metadata;
mod reader;
mod types;
#[cfg(not(target_family = "wasm"))]
pub mod writer;

pub use metadata::{Metadata, Scalar, Value, ValueType};
pub use reader::Gguf;

/// The first bytes of every GGUF file.
pub const MAGIC: [u8; 4] = *b"GGUF";

/// Tensors start at multiples of this many bytes, unless `general.alignment` says otherwise.
pub const DEFAULT_ALIGNMENT: u64 = 32;
