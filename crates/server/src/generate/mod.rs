//! The two routes that generate text.

mod chat;
mod completions;
mod dialect;
mod driver;
mod messages;
mod output;
mod parameters;
mod parts;
mod tools;

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use surefoot_core::Result;
use surefoot_engine::Model;

pub use self::chat::chat;
pub use self::completions::completions;
use self::dialect::Dialect;
use self::driver::Driver;

/// A model that generates, with what serving it takes.
pub struct Generator {
    pub model: Arc<Model>,
    dialect: Dialect,
    driver: Driver,
}

impl Generator {
    pub fn new(model: Arc<Model>) -> Result<Self> {
        Ok(Self { dialect: Dialect::of(&model)?, driver: Driver::start()?, model })
    }
}

/// A name for a response or a call, which no other has.
fn new_id(prefix: &str) -> String {
    format!("{prefix}{:016x}", RandomState::new().hash_one(0))
}
