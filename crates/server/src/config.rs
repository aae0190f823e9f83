//! What to serve, where, and to whom.

use std::sync::Arc;
use std::time::Duration;

use surefoot::{AnyModel, ModelBuilder, Options};

/// What to serve, where, and to whom. Messages name a setting by its field.
#[derive(Clone)]
pub struct Config {
    /// Models, which are loaded at once, and folders of models, which are loaded on demand.
    pub models: Vec<String>,
    /// `[NAME=]DIR[@MODEL]` for each adapter.
    pub adapters: Vec<String>,
    /// How each model is loaded. The name in it is not used.
    pub load: ModelBuilder<AnyModel>,
    /// The sampling settings of a request that gives none of its own.
    pub options: Options,
    /// Whether a text that is too long to embed or to rank is cut, where its request does not say.
    pub truncate: bool,
    /// A name or an address of this machine.
    pub host: String,
    /// 0 takes any that is free.
    pub port: u16,
    /// What clients must send as their bearer token.
    pub api_key: Option<String>,
    /// Origins whose pages may call the server; `*` is any.
    pub allow_origin: Vec<String>,
    /// Names by which the server may be reached on loopback, beside `localhost` and its addresses.
    pub allow_host: Vec<String>,
    /// The most replies that may be running or waiting.
    pub queue: usize,
    /// How long a model that was loaded on demand stays after its last request.
    pub idle: Duration,
    /// How long a client may keep the server waiting for a request, or for room to write a reply.
    pub client_timeout: Duration,
    /// Is given a line about each model that is loaded or unloaded.
    pub on_note: Arc<dyn Fn(&str) + Send + Sync>,
}
