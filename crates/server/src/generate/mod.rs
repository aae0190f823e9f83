//! The two routes that generate text.

mod chat;
mod completions;
mod driver;
mod output;
mod parameters;
mod tools;

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use surefoot_core::Result;
use surefoot_engine::Model;

pub use self::chat::chat;
pub use self::completions::completions;
use self::driver::Driver;
pub use self::parameters::OWNERS;

/// A model that generates, with what serving it takes.
pub struct Generator {
    pub model: Arc<Model>,
    driver: Driver,
}

impl Generator {
    pub fn new(model: Arc<Model>) -> Result<Self> {
        Ok(Self { driver: Driver::start()?, model })
    }
}

/// A name for a response or a call, which no other has.
fn new_id(prefix: &str) -> String {
    format!("{prefix}{:016x}", RandomState::new().hash_one(0))
}
