//! Ollama's API, for Open WebUI and editors' plug-ins.

mod embed;
mod history;
mod listing;
mod messages;
mod options;
mod output;
mod replies;
mod target;

use std::sync::Arc;
use std::time::SystemTime;

use axum::extract::State;
use axum::http::StatusCode;
use axum::middleware::from_fn;
use axum::response::Response;
use axum::routing::{any, get, post};
use chrono::{DateTime, SecondsFormat, Utc};
use serde_json::json;

use self::target::Target;
use crate::app::{App, Router};
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::http::body::allow_images;
use crate::http::ignored::tolerate;
use crate::http::response;

/// Clients compare this with the release of Ollama that brought a feature, and refuse to go on with a lower one.
const API_VERSION: &str = "0.14.0";

const FIXED_MODELS: &str = "This server's models are those that `surefoot serve` was started with, or else those that \
    `surefoot pull` has downloaded. ";

pub fn routes() -> Router {
    Router::new()
        .route("/api/chat", post(replies::chat))
        .route("/api/generate", post(replies::generate))
        .route_layer(from_fn(allow_images))
        .route("/api/embed", post(embed::embed))
        .route("/api/embeddings", post(embed::embeddings))
        .route("/api/show", post(listing::show))
        .route("/api/tags", get(listing::tags))
        .route("/api/ps", get(listing::ps))
        .route("/api/version", get(version))
        .route("/api/pull", post(pull))
        .route("/api/create", any(unmanaged))
        .route("/api/copy", any(unmanaged))
        .route("/api/delete", any(unmanaged))
        .route("/api/push", any(unmanaged))
        .route("/api/blobs/{digest}", any(unmanaged))
        .route_layer(from_fn(tolerate))
}

async fn version() -> Response {
    response::json(json!({ "version": API_VERSION, "surefoot": env!("CARGO_PKG_VERSION") }))
}

/// Many programs pull their model each time that they start, so one that is here already is a success.
async fn pull(State(app): State<Arc<App>>, mut fields: Fields) -> Result<Response> {
    Target::read(&mut fields, &app.models).map_err(|error| error.after(FIXED_MODELS))?;
    let is_streamed = fields.flag("stream")?.unwrap_or(true);
    fields.pass(&["insecure"]);
    fields.finish()?;
    Ok(output::only(json!({ "status": "success" }), is_streamed))
}

async fn unmanaged() -> ApiError {
    let message = format!("{FIXED_MODELS}No request can add, change or remove one.");
    ApiError::new(StatusCode::NOT_IMPLEMENTED, "not_implemented", message)
}

/// As RFC 3339 has it.
fn timestamp(time: SystemTime) -> String {
    DateTime::<Utc>::from(time).to_rfc3339_opts(SecondsFormat::Micros, true)
}
