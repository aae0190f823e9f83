//! The server over real sockets: who may use it, what it refuses, and how it bears load and faults.
//! The features themselves are driven by each API's own client, in ../clients.

mod access;
mod adapters;
mod agents;
#[path = "../../../surefoot/tests/library/card.rs"]
mod card;
mod checkpoints;
mod client;
mod load;
mod ollama;
mod refusals;
mod rig;
mod splitting;
#[allow(dead_code, reason = "the library's tests use the rest")]
#[path = "../../../surefoot/tests/library/tiny.rs"]
mod tiny;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use surefoot::{AnyModel, ModelBuilder, Spelling};
use surefoot_server::{Config, Preset, Server};

fn config(model: &Path) -> Config {
    Spelling::Flags.adopt();
    Config {
        models: vec![model.to_str().unwrap().into()],
        adapters: vec![],
        preset: Preset {
            load: AnyModel::builder("").device("cpu").threads(1).batch_size(4),
            options: surefoot::Options::new(),
            system: None,
        },
        named: vec![],
        truncate: false,
        host: "127.0.0.1".into(),
        port: 0,
        api_key: None,
        allow_origin: vec![],
        allow_host: vec![],
        queue: 64,
        idle: Duration::from_secs(600),
        client_timeout: Duration::from_secs(600),
        on_note: Arc::new(|_| ()),
    }
}

/// A server on a thread of its own, which is told to stop on drop.
struct Running {
    address: SocketAddr,
    stop: Box<dyn Fn() + Send>,
    thread: JoinHandle<()>,
}

impl Running {
    fn new(config: Config) -> Self {
        let server = Server::open(config).unwrap();
        let (address, stop) = (server.address(), Box::new(server.stopper()));
        Self { address, stop, thread: std::thread::spawn(|| server.run()) }
    }

    /// A tiny model with a context of 8,192, after `change` to the usual settings.
    fn tiny(change: impl FnOnce(&mut Config)) -> Self {
        let model = tiny::model("llama_3");
        tiny::configure(model.path(), "max_position_embeddings", 8192.into());
        let mut config = config(model.path());
        change(&mut config);
        Self::new(config)
    }

    /// The same, after `change` to how it is loaded.
    fn loading(change: impl FnOnce(ModelBuilder<AnyModel>) -> ModelBuilder<AnyModel>) -> Self {
        Self::tiny(|config| config.preset.load = change(config.preset.load.clone()))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        (self.stop)();
    }
}

/// Looks for at least ten seconds. It counts looks and not time, so a machine that stalls fails nothing.
#[track_caller]
fn eventually(holds: impl Fn() -> bool) {
    let look = |_| holds() || (std::thread::sleep(Duration::from_millis(5)), false).1;
    assert!((0..2000).any(look), "it never came true");
}
