//! OpenAI's API, but for its embeddings, which are in `retrieval`.

mod chat;
mod completions;
mod listing;
mod output;
mod parameters;
mod tools;

use axum::middleware::from_fn;
use axum::routing::{get, post};

use crate::app::Router;
use crate::http::body::allow_images;

pub fn routes() -> Router {
    Router::new()
        .route("/v1/models", get(listing::all))
        .route("/v1/models/{*name}", get(listing::one))
        .route("/v1/chat/completions", post(chat::chat).layer(from_fn(allow_images)))
        .route("/v1/completions", post(completions::completions))
}
