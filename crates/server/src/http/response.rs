//! Responses: a JSON document, server-sent events, or lines of JSON.

use std::convert::Infallible;

use axum::body::Body;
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

/// Asks nginx to pass each frame on as it comes.
const UNBUFFERED: (&str, &str) = ("x-accel-buffering", "no");

/// One piece of a streamed response.
pub trait Frame: Sized + Send + 'static {
    /// `frames` is dropped when the client hangs up.
    fn stream(frames: impl Stream<Item = Self> + Send + 'static) -> Response;
}

impl Frame for Event {
    fn stream(events: impl Stream<Item = Self> + Send + 'static) -> Response {
        ([UNBUFFERED], Sse::new(events.map(Ok::<_, Infallible>))).into_response()
    }
}

/// A line of JSON.
impl Frame for Value {
    fn stream(documents: impl Stream<Item = Self> + Send + 'static) -> Response {
        let lines = Body::from_stream(documents.map(|document| Ok::<_, Infallible>(format!("{document}\n"))));
        ([UNBUFFERED, ("content-type", "application/x-ndjson")], lines).into_response()
    }
}

/// An event that is named by the `type` of its data.
pub fn typed(data: &Value) -> Event {
    Event::default().event(data["type"].as_str().unwrap_or_default()).data(data.to_string())
}
