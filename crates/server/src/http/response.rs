//! Responses: a JSON document, or server-sent events.

use std::convert::Infallible;

use axum::http::header::CONTENT_TYPE;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt};
use serde_json::Value;

pub fn json(document: Value) -> Response {
    json_text(document.to_string())
}

pub fn json_text(document: String) -> Response {
    ([(CONTENT_TYPE, "application/json")], document).into_response()
}

/// The text of the object `document`, which is not empty, with a list by `name` of `items` that are JSON already.
pub fn with_list(document: &Value, name: &str, items: &[String]) -> String {
    let mut start = document.to_string();
    start.pop();
    format!("{start},\"{name}\":[{}]}}", items.join(","))
}

/// `events` is dropped when the client hangs up.
pub fn events(events: impl Stream<Item = Event> + Send + 'static) -> Response {
    // The header asks nginx to pass each event on as it comes.
    ([("x-accel-buffering", "no")], Sse::new(events.map(Ok::<_, Infallible>))).into_response()
}
