//! An HTTP server for OpenAI's clients. Internal to Surefoot: use the `surefoot` command.
//!
//! Two threads serve all connections and never compute. A request is tokenized on a blocking thread and
//! then handed to its model's driver, a thread that runs steps and passes each reply's text on.

#![forbid(unsafe_code)]

mod encode;
mod error;
mod fields;
mod generate;
mod http;
mod metrics;
mod models;
mod queue;
mod routes;

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use surefoot_core::{Error, ErrorKind, Result};
use surefoot_engine::LoadOptions;
use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::Runtime;
use tokio::sync::Notify;

use crate::http::access::Access;
use crate::metrics::Requests;
use crate::models::Models;
use crate::queue::Queue;

/// One of these threads can write about 50,000 events a second.
const CONNECTION_THREADS: usize = 2;

/// Templates and schemas are walked by recursion.
const STACK_BYTES: usize = 16 << 20;

/// Connections that the system holds until they are accepted.
const BACKLOG: u32 = 1024;

/// What to serve, where, and to whom.
#[derive(Clone)]
pub struct Config {
    /// Models, which are loaded at once, and folders of models, which are loaded on demand.
    pub models: Vec<String>,
    /// `NAME=DIR` or `DIR` for each adapter of the model, which must then be the only one.
    pub adapters: Vec<String>,
    /// How each is loaded.
    pub load: LoadOptions,
    /// A name or an address of this machine.
    pub host: String,
    /// 0 takes any that is free.
    pub port: u16,
    /// What clients must send as their bearer token.
    pub api_key: Option<String>,
    /// Origins whose pages may call the server; `*` is any.
    pub origins: Vec<String>,
    /// Names by which the server may be reached on loopback, beside `localhost` and its addresses.
    pub hosts: Vec<String>,
    /// The most replies that may be running or waiting.
    pub queue: usize,
    /// How long a model that was loaded on demand stays after its last request.
    pub idle: Duration,
    /// How long a client may keep the server waiting for a request, or for room to write a reply.
    pub patience: Duration,
    /// Is given a line about each model that is loaded or unloaded.
    pub tell: Arc<dyn Fn(&str) + Send + Sync>,
}

/// What every request shares.
struct App {
    access: Access,
    models: Arc<Models>,
    queue: Queue,
    requests: Requests,
    patience: Duration,
}

/// A server that has its models and listens, but answers nobody until it is [run](Server::run).
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    app: Arc<App>,
    stop: Arc<Notify>,
    runtime: Runtime,
}

impl Server {
    /// Takes the address, opens the device, loads the models that are named, and only then listens.
    pub fn open(config: Config) -> Result<Self> {
        let Config { host, port, .. } = &config;
        let unusable = |error: std::io::Error| {
            let what = format!("cannot listen on {host} port {port}");
            Error::new(ErrorKind::Io, what, error.to_string(), "Choose another --port or --host.")
        };
        let socket = bind(host, *port).map_err(unusable)?;
        let address = socket.local_addr().map_err(unusable)?;
        let is_loopback = address.ip().to_canonical().is_loopback();
        let access = Access::new(&config, is_loopback)?;
        let models = Arc::new(Models::open(&config)?);
        if !is_loopback && config.api_key.is_none() {
            tracing::warn!("anyone who can reach {address} can use this server. Set a key with --api-key.");
        }

        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(CONNECTION_THREADS)
            .thread_name("surefoot-http")
            .thread_stack_size(STACK_BYTES)
            .enable_all()
            .build()
            .map_err(unusable)?;
        let listener = runtime.block_on(async { socket.listen(BACKLOG) }).map_err(unusable)?;
        let (queue, requests) = (Queue::new(config.queue), Requests::default());
        let app = Arc::new(App { access, models, queue, requests, patience: config.patience });
        Ok(Self { listener, address, app, stop: Arc::default(), runtime })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// A function that makes [`Server::run`] take no more requests, finish those that it has, and return.
    pub fn stopper(&self) -> impl Fn() + Send + Sync + 'static + use<> {
        let stop = Arc::clone(&self.stop);
        move || stop.notify_one()
    }

    /// Answers requests until it is stopped.
    pub fn run(self) {
        self.runtime.spawn(Arc::clone(&self.app.models).unload_when_idle());
        self.runtime.block_on(http::connection::accept(self.listener, self.app, self.stop.notified()));
    }
}

/// Of a name's addresses an IPv4 one is preferred, since that is what most clients try.
fn bind(host: &str, port: u16) -> std::io::Result<TcpSocket> {
    let addresses = (host.trim_matches(['[', ']']), port).to_socket_addrs()?;
    let address = addresses.min_by_key(SocketAddr::is_ipv6).ok_or(std::io::ErrorKind::AddrNotAvailable)?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // On Windows this would let two servers share a port.
    socket.set_reuseaddr(cfg!(unix))?;
    socket.bind(address)?;
    Ok(socket)
}
