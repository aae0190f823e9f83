//! OpenAI's API, with the route for ranking that Cohere's and Jina's share.

mod chat;
mod completions;
mod encode;
mod listing;
mod output;
mod parameters;
mod tools;

use axum::routing::{get, post};

use crate::app::Router;

pub fn routes() -> Router {
    Router::new()
        .route("/v1/models", get(listing::all))
        .route("/v1/models/{*name}", get(listing::one))
        .route("/v1/chat/completions", post(chat::chat))
        .route("/v1/completions", post(completions::completions))
        .route("/v1/embeddings", post(encode::embeddings))
        .route("/v1/rerank", post(encode::rerank))
}
