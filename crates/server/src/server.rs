//! Starts the server, and stops it.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;

use surefoot::{AnyModel, Error, ErrorKind, Result, setting};
use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::Runtime;
use tokio::sync::Notify;

use crate::app::App;
use crate::config::Config;
use crate::http::access::Access;
use crate::http::connection::accept;
use crate::metrics::Requests;
use crate::models::Models;
use crate::queue::{Queue, STACK_BYTES};
use crate::routes::router;

/// One of these threads can write about 50,000 events a second.
const CONNECTION_THREADS: usize = 2;

/// Connections that the system holds until they are accepted.
const BACKLOG: u32 = 1024;

/// A server that has its models and listens, but answers nobody until it is [run](Server::run).
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    app: Arc<App>,
    access: Arc<Access>,
    stop: Arc<Notify>,
    runtime: Runtime,
}

impl Server {
    /// Takes the address, opens the device, loads the models that are named, and only then listens.
    pub fn open(config: Config) -> Result<Self> {
        let Config { host, port, .. } = &config;
        let unusable = |error: std::io::Error| {
            let what = format!("cannot listen on {host} port {port}");
            let fix = format!("Choose another {} or {}.", setting("port"), setting("host"));
            Error::new(ErrorKind::Io, what, error.to_string(), fix)
        };
        let socket = bind(host, *port).map_err(unusable)?;
        let address = socket.local_addr().map_err(unusable)?;
        let is_loopback = address.ip().to_canonical().is_loopback();
        let access = Arc::new(Access::new(&config, is_loopback)?);
        let models = Arc::new(Models::open(&config)?);
        if !is_loopback && config.api_key.is_none() {
            let key = setting("api_key");
            tracing::warn!("anyone who can reach {address} can use this server. Set a key with {key}.");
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
        let app = Arc::new(App {
            models,
            queue,
            budget: Default::default(),
            requests,
            responses: Arc::default(),
            client_timeout: config.client_timeout,
        });
        Ok(Self { listener, address, app, access, stop: Arc::default(), runtime })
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

    /// Answers requests until it is stopped, and then writes what the prompt cache still lacks.
    pub fn run(self) {
        self.runtime.spawn(Arc::clone(&self.app.models).unload_when_idle());
        let (timeout, router) = (self.app.client_timeout, router(Arc::clone(&self.app), self.access));
        self.runtime.block_on(accept(self.listener, router, timeout, self.stop.notified()));
        for offer in self.app.models.offers() {
            if let Some(AnyModel::Generator(model)) = offer.loaded() {
                model.flush_prompt_cache();
            }
        }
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
