//! What only the server needs of the library. No promise covers it.

pub mod catalog;

pub use surefoot_core::Bytes;
use surefoot_core::Memory;
pub use surefoot_engine::Nesting;
use surefoot_engine::scheduler::Activity;
pub use surefoot_files::text_file::decode as decode_text;

use crate::devices::Request;
use crate::{AnyModel, Device, Embedder, Error, ModelBuilder, Result};

/// A builder of the same settings for the model `name`.
pub fn renamed(builder: &ModelBuilder<AnyModel>, name: &str) -> ModelBuilder<AnyModel> {
    let mut builder = builder.clone();
    builder.name = name.into();
    builder
}

/// The devices that `builder` asks for.
pub fn device_request(builder: &ModelBuilder<AnyModel>) -> Result<Request> {
    builder.options.request()
}

/// Opens the first of those that works. The builder's other settings are checked on the way.
pub fn open_device(builder: &ModelBuilder<AnyModel>) -> Result<Device> {
    Ok(Device::of(&builder.load_options()?.open_device()?))
}

/// What the scheduler of a model that generates is doing.
pub fn activity(model: &AnyModel) -> Option<Activity> {
    let AnyModel::Generator(model) = model else { return None };
    Some(model.inner.activity())
}

/// Why the model's device cannot be used any more.
pub fn failure(model: &AnyModel) -> Option<Error> {
    match model {
        AnyModel::Generator(model) => model.inner.activity().failure,
        AnyModel::Embedder(model) => model.inner.failure(),
        AnyModel::Reranker(model) => model.inner.failure(),
    }
}

/// The memory of the model's device, as it is now.
pub fn memory(model: &AnyModel) -> Option<Memory> {
    model.opened().memory()
}

/// Whether `tokens` have the special tokens that the model's tokenizer puts around a text.
pub fn is_framed(model: &Embedder, tokens: &[u32]) -> bool {
    model.inner.is_framed(tokens)
}
