//! Reads a request's JSON within stated limits, and makes responses.

use std::convert::Infallible;
use std::pin::pin;

use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::StatusCode;
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use serde_json::Value;
use surefoot_engine::Nesting;
use tokio::time::{Instant, timeout_at};

use crate::App;
use crate::error::{ApiError, Result};
use crate::fields::Fields;

const LARGEST_BODY: usize = 8_000_000;
const DEEPEST_NESTING: usize = 64;

/// Each takes about 100 bytes once it is parsed, however short it was.
const MOST_VALUES: usize = 1_000_000;

/// A body gets a second more to arrive for each so many bytes, so that a slow line is not a stall.
const SLOWEST_BYTES_PER_SECOND: u64 = 20_000;

pub type Response = hyper::Response<UnsyncBoxBody<Bytes, Infallible>>;

pub fn response(
    content_type: &'static str,
    body: impl Body<Data = Bytes, Error = Infallible> + Send + 'static,
) -> Response {
    let mut response = Response::new(body.boxed_unsync());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub fn text(content_type: &'static str, text: impl Into<Bytes>) -> Response {
    response(content_type, Full::new(text.into()))
}

pub fn json(document: &Value) -> Response {
    text("application/json", document.to_string())
}

/// The object `document`, which is not empty, and a list by `name` of `items` that are JSON already.
pub fn json_with_list(document: &Value, name: &str, items: &[String]) -> Response {
    let mut start = document.to_string();
    start.pop();
    text("application/json", format!("{start},\"{name}\":[{}]}}", items.join(",")))
}

fn malformed(message: String) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, "invalid_json", message)
}

/// The parameters in a request's body.
pub async fn read(app: &App, body: Incoming) -> Result<Fields> {
    let (mut body, mut bytes, started) = (pin!(body), vec![], Instant::now());
    bytes.reserve_exact(body.size_hint().lower().min(LARGEST_BODY as u64) as usize);
    loop {
        if body.size_hint().lower().saturating_add(bytes.len() as u64) > LARGEST_BODY as u64 {
            let message = format!("The body is larger than the limit of {LARGEST_BODY} bytes.");
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message));
        }
        let earned = std::time::Duration::from_secs(bytes.len() as u64 / SLOWEST_BYTES_PER_SECOND);
        let deadline = (started + earned).min(Instant::now()) + app.patience;
        match timeout_at(deadline, body.frame()).await {
            Ok(Some(Ok(frame))) => bytes.extend_from_slice(frame.data_ref().map_or(&[], |data| &data[..])),
            Ok(Some(Err(error))) => return Err(malformed(format!("The body cannot be read: {error}."))),
            Ok(None) => return app.queue.prepare(move || parse(bytes)).await,
            Err(_) => {
                let message = "The body took too long to arrive.";
                return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", message));
            }
        }
    }
}

/// Files that Windows saves, and that `curl -d @FILE` then sends, may be UTF-16 or start with a mark.
fn parse(bytes: Vec<u8>) -> Result<Fields> {
    let text = surefoot_models::text_file::decode(bytes)
        .map_err(|why| malformed(format!("The body is not text: {why}.")))?;
    match parse_json(&text).map_err(|why| malformed(format!("The body {why}.")))? {
        object @ Value::Object(_) => Fields::new("", object),
        _ => Err(malformed("The body must be a JSON object.".into())),
    }
}

/// Parses JSON that is within the limits. The error continues a sentence about it.
fn parse_json(text: &str) -> Result<Value, String> {
    let (mut nesting, mut values) = (Nesting::default(), 0);
    for byte in text.bytes() {
        values += usize::from(nesting.pass(byte) && matches!(byte, b',' | b'[' | b'{'));
        if nesting.depth > DEEPEST_NESTING {
            return Err(format!("is nested deeper than the limit of {DEEPEST_NESTING}"));
        }
    }
    if values > MOST_VALUES {
        return Err(format!("has more than the limit of {MOST_VALUES} values"));
    }
    serde_json::from_str(text).map_err(|error| format!("is not valid JSON: {error}"))
}
