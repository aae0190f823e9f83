//! From a model's files to its graph: families, the spec, adapters and quantizing. Internal to Surefoot: use the
//! surefoot crate.

#![forbid(unsafe_code)]

mod adapter;
#[cfg(all(feature = "hub", not(target_family = "wasm")))]
pub mod catalog;
mod checkpoint;
mod checks;
mod config;
mod decoder;
#[cfg(all(feature = "hub", not(target_family = "wasm")))]
mod download;
mod embedding;
mod export;
pub mod families;
mod file_table;
mod folder_warnings;
mod gguf_keys;
mod layout;
mod locate;
mod order;
mod origin;
mod parameter;
mod parts;
#[cfg(not(target_family = "wasm"))]
pub mod quantize;
mod recipe;
mod rope;
mod runs;
mod spec;
#[cfg(all(feature = "hub", not(target_family = "wasm")))]
pub mod store;
#[cfg(all(feature = "hub", not(target_family = "wasm")))]
pub mod summary;
mod value_scales;
mod view;
#[cfg(all(feature = "images", not(target_family = "wasm")))]
mod vision;
mod weights;

#[cfg(not(target_family = "wasm"))]
pub use adapter::Merge;
pub use adapter::{Adapter, Adapters, MOST_RANK, two_adapters};
pub use checkpoint::Checkpoint;
#[cfg(not(target_family = "wasm"))]
pub use checkpoint::head::PredictionHead;
pub use embedding::{Conventions, Embedding, Files, Pooling, Task};
pub use export::{Export, ExportedTensor};
pub use families::Family;
pub use locate::{base_model, locate};
pub use parts::Needed;
pub use recipe::{Outline, Recipe};
pub use rope::{Divisors, Rotary, Scaling};
pub use spec::{
    Attended, Attention, DeltaNet, Dense, Experts, FeedForward, Gate, Indexer, KeySource, Layer,
    LayerEmbeddings, Mixer, NGrams, Norm, Norms, Relative, Residual, Sigmoid, Spec, Streams,
};
#[cfg(all(feature = "images", not(target_family = "wasm")))]
pub use vision::{Patches, Tiling, Tower};
pub use weights::Weights;
