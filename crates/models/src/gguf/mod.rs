//! GGUF, the file format of llama.cpp and Ollama.

mod header;
mod metadata;
mod reader;
mod spec;
mod types;
#[cfg(not(target_family = "wasm"))]
pub(crate) mod writer;

pub use metadata::{Metadata, Scalar, Value, ValueType};
pub use reader::Gguf;
pub(crate) use spec::{Stated, read_spec, state_spec};
pub use types::type_code;

/// The first bytes of every GGUF file.
pub const MAGIC: [u8; 4] = *b"GGUF";

/// Tensors start at multiples of this many bytes, unless `general.alignment` says otherwise.
pub const DEFAULT_ALIGNMENT: u64 = 32;
