//! Model files, tokenizers and templates. Internal to Surefoot: use the surefoot crate.

#![forbid(unsafe_code)]

pub mod gguf;
mod source;
mod tensor;

pub use tensor::StoredTensor;
mod recipe;

pub use recipe::{Outline, Recipe};

mod generation;
mod locate;
mod location;
mod ollama;
#[cfg(feature = "templates")]
mod template;
mod template_source;
pub mod text_file;
pub mod tokenizer;

pub use generation::GenerationDefaults;
pub use locate::{Download, Fetch, Need, locate};
pub use location::Location;
#[cfg(feature = "templates")]
pub use template::{ChatOptions, ChatTemplate};
pub use tokenizer::{TextDecoder, Tokenizer};
