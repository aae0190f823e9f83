//! Anthropic's Messages API, which Claude Code speaks.

mod messages;
mod output;
mod request;
mod tools;

use std::sync::Arc;

use axum::extract::State;
use axum::middleware::from_fn;
use axum::response::Response;
use axum::routing::post;
use serde_json::json;
use surefoot::Task;

use self::output::Output;
use self::request::Request;
use crate::app::{App, Router};
use crate::error::Result;
use crate::fields::Fields;
use crate::http::{body, ignored, response};

pub fn routes() -> Router {
    Router::new()
        .route("/v1/messages", post(create))
        .route("/v1/messages/count_tokens", post(count_tokens))
        .route_layer(from_fn(body::allow_images))
        .route_layer(from_fn(ignored::tolerate))
}

async fn read(app: &App, mut fields: Fields) -> Result<Request> {
    let offer = app.models.requested(&mut fields, Task::Generate)?;
    app.queue.prepare(move || Request::read(fields, offer)).await
}

async fn create(State(app): State<Arc<App>>, fields: Fields) -> Result<Response> {
    if fields.peek("max_tokens").is_none() {
        return Err(fields.invalid("max_tokens", "is missing, and must be a whole number"));
    }
    let Request { exchange, shows_thinking } = read(&app, fields).await?;
    match exchange.start(&app).await {
        Ok(started) => started.respond(|head| Output::new(head, shows_thinking)).await,
        // Claude Code compacts on these very words, and by the two numbers it decides how much must go.
        Err(error) if error.is_overlong_prompt() => Err(match exchange.count(&app, true).await {
            Ok([tokens, context]) => {
                error.after(&format!("prompt is too long: {tokens} tokens > {context} maximum; "))
            }
            Err(_) => error.after("prompt is too long; "),
        }),
        Err(error) => Err(error),
    }
}

async fn count_tokens(State(app): State<Arc<App>>, fields: Fields) -> Result<Response> {
    let [tokens, _] = read(&app, fields).await?.exchange.count(&app, false).await?;
    Ok(response::json(json!({ "input_tokens": tokens })))
}
