//! Runs transformer models on the best device in the machine, and never falls back silently.
//!
//! ```no_run
//! use surefoot::{Model, Options};
//!
//! let model = Model::builder("model.gguf").device("gpu").load()?;
//! let reply = model.generate("The sky is blue because", &Options::new().max_tokens(40))?;
//! println!("{} (on {})", reply.text(), model.device().name());
//! # Ok::<(), surefoot::Error>(())
//! ```
//!
//! A [`Model`] is loaded onto one device and stays there. Every [`Error`] says what failed, why and
//! what to do. The library never prints and installs no signal handler: warnings go to `tracing` (or
//! to `log`, if no subscriber is set) and are also values, in [`Model::warnings`].
//!
//! # Features
//!
//! All are on by default.
//!
//! | Feature | Adds |
//! |---|---|
//! | `cuda` | NVIDIA cards, through the driver alone |
//! | `wgpu` | Vulkan, Metal and DX12 |
//! | `grammar` | Replies that follow a JSON Schema: `Options::json_schema` |
//! | `opencl` | OpenCL, for FreeBSD, AMD Instinct and older cards |
//! | `hub` | Downloads from Hugging Face |
//! | `templates` | Chat: `Message`, `Model::chat` and `Options::think` |

#![forbid(unsafe_code)]

mod builder;
pub mod devices;
mod encoders;
mod model;
mod options;
mod prompt;
mod reply;

pub use builder::{ModelBuilder, Progress};
pub use encoders::{EmbedOptions, Embedder, Embeddings, EncoderBuilder, Ranked, Reranker, Token, TokenCount};
pub use model::{ActiveDevice, Model};
pub use options::Options;
#[cfg(feature = "templates")]
pub use prompt::Message;
pub use prompt::Prompt;
pub use reply::{Reply, Stream};
pub use surefoot_core::{DeviceKind, Error, ErrorKind, Problem, Result};
pub use surefoot_devices::{PassedOver, serve_probes as isolate_probes};
pub use surefoot_engine::FinishReason;
