//! The public API, as an application uses it.

mod adapters;
mod allocation;
mod card;
mod checkpoints;
mod conversations;
mod devices;
mod embedding;
mod embedding_files;
mod encoders;
mod encoders_gguf;
mod examples;
mod loading;
mod prompt_cache;
mod replies;
mod speculation;
mod splitting;
mod tensors;
mod tiny;
mod toolkit;
#[cfg(feature = "images")]
mod vision;
