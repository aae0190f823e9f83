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
//! A [`Model`] is loaded onto one device, or split across several, and stays there. Every [`Error`] says what failed, why and
//! what to do. The library never prints and installs no signal handler: warnings go to `tracing` (or
//! to `log`, if no subscriber is set) and are also values, in [`Model::warnings`].
//!
//! The parts are here too, under the same rule: a [`Device`], [`Tensor`]s on it, [`Quantized`] matrices,
//! a [`Transformer`] built by hand, [`sample`], and a [`backend`] of one's own.
//!
//! # Features
//!
//! All are on by default.
//!
//! | Feature | Adds |
//! |---|---|
//! | `cuda` | NVIDIA cards, through the driver alone |
//! | `wgpu` | Vulkan, Metal and DX12 |
//! | `grammar` | Replies that follow a JSON Schema (`Options::json_schema`), and with `templates`, tools |
//! | `opencl` | OpenCL, for FreeBSD, AMD Instinct and older cards |
//! | `hub` | Downloads from Hugging Face |
//! | `images` | Images in a conversation: `Image` and `Message::with_image` |
//! | `templates` | Chat: `Message`, `Model::chat` and `Options::think` |
//! | `training` | Fine-tuning with LoRA: `Finetune` |
//! | `parquet` | Its data as Parquet |

#![forbid(unsafe_code)]

mod any_model;
pub mod backend;
#[cfg(target_family = "wasm")]
#[doc(hidden)]
pub mod browser;
mod builder;
pub mod devices;
mod encoders;
#[cfg(all(feature = "training", not(target_family = "wasm")))]
mod finetune;
mod model;
#[cfg(all(feature = "grammar", feature = "hub", feature = "templates", not(target_family = "wasm")))]
#[doc(hidden)]
pub mod serving;
#[cfg(all(feature = "grammar", feature = "hub", feature = "training", not(target_family = "wasm")))]
mod size;
#[cfg(all(feature = "grammar", feature = "hub", feature = "training", not(target_family = "wasm")))]
#[doc(hidden)]
pub mod tools;
mod transformer;

pub use any_model::AnyModel;
pub use builder::{EncoderBuilder, ModelBuilder};
pub use encoders::{Embedder, Reranker};
#[cfg(all(feature = "training", not(target_family = "wasm")))]
pub use finetune::Finetune;
pub use model::Model;
pub use serde_json::{Value, json};
pub use surefoot_core::array::DType;
pub use surefoot_core::{DeviceKind, Error, ErrorKind, Format, Problem, Result};
#[doc(hidden)]
pub use surefoot_core::{Spelling, setting};
pub use surefoot_devices::{PassedOver, serve_probes as isolate_probes};
#[cfg(feature = "templates")]
#[doc(hidden)]
pub use surefoot_engine::generation::Fault;
#[doc(hidden)]
pub use surefoot_engine::generation::Refusal;
#[cfg(feature = "templates")]
pub use surefoot_engine::generation::{ChatAbilities, Message, Tool, ToolChoice};
pub use surefoot_engine::generation::{
    Event, FinishReason, Logprob, Options, Prompt, Reply, Stream, ToolCall,
};
pub use surefoot_engine::{
    EmbedOptions, Embeddings, ExpertCacheCounts, Progress, Ranked, Share, Token, TokenCount,
};
#[cfg(all(feature = "images", not(target_family = "wasm")))]
pub use surefoot_images::Image;
pub use surefoot_models::Task;
#[cfg(not(target_family = "wasm"))]
pub use surefoot_tensor::save_safetensors;
pub use surefoot_tensor::{
    Conv2d, Device, Element, Kernel, Operand, Quantized, QuantizedMatrix, Scheme, Strategy, Tensor,
    load_safetensors, sample,
};
#[cfg(all(feature = "training", not(target_family = "wasm")))]
pub use surefoot_train::{Finetuned, TrainingStep};
pub use transformer::{Form, Transformer, TransformerConfig};
