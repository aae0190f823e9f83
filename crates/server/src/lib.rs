//! The HTTP server of `surefoot serve`. Internal to Surefoot: use that command.
//!
//! It translates requests into calls of the `surefoot` crate, and decides nothing about models. Each API that it
//! speaks is a folder, such as `openai`, whose routes are merged in `routes`. All other modules serve any API.
//!
//! Two threads serve all connections and never compute. A request is tokenized on a blocking thread and
//! then handed to its model's driver, a thread that runs steps and passes each reply's events on.

#![forbid(unsafe_code)]

mod anthropic;
mod app;
mod config;
mod error;
mod exchange;
mod fields;
mod http;
mod metrics;
mod models;
mod ollama;
mod openai;
mod page;
mod queue;
mod responses;
mod retrieval;
mod routes;
mod server;
mod status;

pub use config::{Config, Named, Preset};
pub use server::Server;
