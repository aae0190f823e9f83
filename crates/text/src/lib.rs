//! Tokenizers, chat templates, grammars, and the reading of replies. Internal to Surefoot: use the
//! surefoot crate.

#![forbid(unsafe_code)]

#[cfg(feature = "templates")]
mod beside;
#[cfg(feature = "templates")]
pub mod chat;
pub mod dialect;
mod generation;
#[cfg(feature = "grammar")]
pub mod grammar;
pub mod reading;
#[cfg(feature = "templates")]
mod template;
pub mod template_source;
mod text_files;
pub mod tokenizer;

pub use generation::GenerationDefaults;
#[cfg(feature = "templates")]
pub use template::{ChatOptions, ChatTemplate};
pub use text_files::TextFiles;
pub use tokenizer::{EncodeOptions, Encoded, TextDecoder, Tokenizer};
