//! OpenAI's Responses API, which Codex and the Agents SDK speak.

mod free_text;
mod input;
mod items;
mod output;
mod request;
mod store;
mod tools;

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::middleware::from_fn;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use futures_util::stream;
use serde_json::{Map, json};
use surefoot::Task;

use self::output::Output;
use self::request::Request;
pub use self::store::Store;
use crate::app::{App, Router};
use crate::error::Result;
use crate::exchange::{Head, Writer};
use crate::fields::Fields;
use crate::http::response::Frame;
use crate::http::{body, ignored, response};

/// Tells Codex that `usage` counts all the earlier thinking that the model was given, so that it adds no estimate.
const THINKING_IS_COUNTED: (&str, &str) = ("x-reasoning-included", "true");

pub fn routes() -> Router {
    Router::new()
        .route("/v1/responses", post(create))
        .route("/v1/responses/input_tokens", post(count_tokens))
        .route_layer(from_fn(body::allow_images))
        .route("/v1/responses/{id}", get(retrieve).delete(delete))
        .route_layer(from_fn(ignored::tolerate))
}

async fn read(app: &App, mut fields: Fields) -> Result<Request> {
    let (offer, store) = (app.models.requested(&mut fields, Task::Generate)?, Arc::clone(&app.responses));
    app.queue.prepare(move || Request::read(fields, offer, store)).await
}

async fn create(State(app): State<Arc<App>>, fields: Fields) -> Result<Response> {
    let Request { exchange, form } = read(&app, fields).await?;
    match exchange.start(&app).await {
        Ok(started) => {
            Ok(([THINKING_IS_COUNTED], started.respond(|head| Output::new(head, form)).await?)
                .into_response())
        }
        // OpenAI reports this within the stream, and that is where every release of Codex looks for it.
        Err(error) if error.is_overlong_prompt() && exchange.is_streamed => {
            let head = Head { model: exchange.offer.name.clone(), provenance: Map::new(), prompt_tokens: 0 };
            let mut output = Output::new(head, form);
            Ok(Frame::stream(stream::iter(output.begin().into_iter().chain(output.fail(error)))))
        }
        Err(error) => Err(error),
    }
}

async fn count_tokens(State(app): State<Arc<App>>, fields: Fields) -> Result<Response> {
    let [tokens, _] = read(&app, fields).await?.exchange.count(&app, false).await?;
    Ok(response::json(json!({ "object": "response.input_tokens", "input_tokens": tokens })))
}

/// No response has an id that is not Unicode.
fn id(path: Result<Path<String>, PathRejection>) -> String {
    path.map_or_else(|_| char::REPLACEMENT_CHARACTER.into(), |Path(id)| id)
}

async fn retrieve(
    State(app): State<Arc<App>>,
    path: Result<Path<String>, PathRejection>,
) -> Result<Response> {
    Ok(response::json_text(app.responses.get(&id(path))?.response.clone()))
}

async fn delete(State(app): State<Arc<App>>, path: Result<Path<String>, PathRejection>) -> Result<Response> {
    let id = id(path);
    app.responses.remove(&id)?;
    Ok(response::json(json!({ "id": id, "object": "response", "deleted": true })))
}
