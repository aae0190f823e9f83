//! Loading, the KV cache, scheduling and generation. Internal to Surefoot: use the `surefoot` crate.
//!
//! [`load`] sizes a model for a device and moves its weights there. The [`Model`] that it gives turns
//! prompts into requests for the [`scheduler`], whose steps run whenever some caller needs a result.

#![forbid(unsafe_code)]

mod bench;
#[cfg(all(feature = "images", not(target_family = "wasm")))]
mod blindness;
mod clock;
#[cfg(not(target_family = "wasm"))]
mod companions;
#[cfg(not(target_family = "wasm"))]
mod drafting;
mod driver;
mod encoder;
mod engine;
mod fit;
pub mod generation;
mod language;
mod load;
mod load_options;
mod logprobs;
mod model;
pub mod names;
mod perplexity;
mod placement;
mod placing;
mod preflight;
mod profile;
#[cfg(not(target_family = "wasm"))]
pub mod prompt_cache;
pub mod scheduler;
mod sizing;
#[cfg(not(target_family = "wasm"))]
mod split;
mod tensor_program;
#[cfg(test)]
mod toy;
mod upload;
mod verify;
#[cfg(all(feature = "images", not(target_family = "wasm")))]
mod vision;

pub use bench::{Bench, Speeds, median};
pub use encoder::{EmbedOptions, Embeddings, Encoder, EncoderSizing, Ranked, Token, TokenCount};
pub use fit::{Chosen, DeviceFit, Fit, Sizes, fit};
pub use language::Language;
pub use load::{load, load_onto, unicode};
pub use load_options::{LoadOptions, Lora, OnProgress, Progress, Speculate, Text};
pub use model::Model;
pub use perplexity::{Perplexity, perplexity};
pub use placement::{ExpertCacheCounts, Placement, Share};
pub use preflight::Place;
pub use profile::is_requested as is_profiled;
pub use sizing::{CacheSize, Sizing};
#[cfg(not(target_family = "wasm"))]
pub use split::Split;
pub use surefoot_files::Images;
pub use tensor_program::{Feed, TensorProgram};
pub use upload::{upload, upload_some};
pub use verify::{Difference, Verdict, verify};
