//! What to serve, where, and to whom.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use surefoot::serving::{are_alike, renamed};
use surefoot::{AnyModel, ModelBuilder, Options};

/// How a model is loaded, and what its requests start from.
#[derive(Clone)]
pub struct Preset {
    /// The name in it is not used.
    pub load: ModelBuilder<AnyModel>,
    /// The sampling settings of a request that gives none of its own.
    pub options: Options,
    /// The system message of a conversation that starts with none.
    pub system: Option<String>,
}

impl Preset {
    /// The builder of the model `name`, which may be the server's only one.
    pub(crate) fn builder(&self, name: impl AsRef<Path>, is_sole: bool) -> ModelBuilder<AnyModel> {
        renamed(&self.load, name).for_any_task().scored_rows(0).sole_model(is_sole)
    }
}

/// A model that has a preset of its own.
#[derive(Clone)]
pub struct Named {
    /// A further name, under which alone the preset applies; or else the same as `model`.
    pub name: String,
    /// As an argument would name it.
    pub model: String,
    /// In place of the usual one.
    pub preset: Preset,
}

impl Named {
    pub(crate) fn is_alias(&self) -> bool {
        self.name != self.model
    }
}

/// What to serve, where, and to whom. Messages name a setting by its field.
#[derive(Clone)]
pub struct Config {
    /// Models, which are loaded at once, and folders of models, which are loaded on demand. With none, all the models
    /// on this machine are.
    pub models: Vec<String>,
    /// `[NAME=]DIR[@MODEL]` for each adapter.
    pub adapters: Vec<String>,
    /// For each model that has none of its own.
    pub preset: Preset,
    /// Those that have.
    pub named: Vec<Named>,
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

impl Config {
    /// That of the model with this full name.
    pub(crate) fn preset_of(&self, model: &str) -> &Preset {
        let own = self.named.iter().find(|it| !it.is_alias() && are_alike(&it.model, model));
        own.map_or(&self.preset, |it| &it.preset)
    }
}
