//! Reads a request's JSON within stated limits.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use futures_util::StreamExt;
use http_body_util::LengthLimitError;
use serde_json::Value;
use surefoot::serving::{Nesting, decode_text};
use tokio::time::{Instant, timeout_at};

use super::ignored::Ignored;
use crate::app::App;
use crate::error::{ApiError, Result};
use crate::fields::Fields;

/// The router enforces this.
pub const LARGEST_BODY: usize = 8_000_000;
const DEEPEST_NESTING: usize = 64;

/// Each takes about 100 bytes once it is parsed, however short it was.
const MOST_VALUES: usize = 1_000_000;

/// A body gets a second more to arrive for each so many bytes, so that a slow line is not a stall.
const SLOWEST_BYTES_PER_SECOND: u64 = 20_000;

pub fn too_large() -> ApiError {
    let message = format!("The body is larger than the limit of {LARGEST_BODY} bytes.");
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message)
}

fn malformed(message: String) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, "invalid_json", message)
}

/// The parameters in a request's body, whatever type it claims to have.
impl FromRequest<Arc<App>> for Fields {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self> {
        let ignored = request.extensions().get::<Ignored>().cloned();
        let (mut chunks, mut bytes, started) =
            (request.into_body().into_data_stream(), vec![], Instant::now());
        loop {
            let earned = Duration::from_secs(bytes.len() as u64 / SLOWEST_BYTES_PER_SECOND);
            let deadline = (started + earned).min(Instant::now()) + app.client_timeout;
            match timeout_at(deadline, chunks.next()).await {
                Ok(Some(Ok(chunk))) => bytes.extend_from_slice(&chunk),
                Ok(Some(Err(error))) if error.source().is_some_and(<dyn Error>::is::<LengthLimitError>) => {
                    return Err(too_large());
                }
                Ok(Some(Err(error))) => return Err(malformed(format!("The body cannot be read: {error}."))),
                Ok(None) => return app.queue.prepare(move || Ok(parse(bytes)?.tolerant(ignored))).await,
                Err(_) => {
                    let message = "The body took too long to arrive.";
                    return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", message));
                }
            }
        }
    }
}

/// Files that Windows saves, and that `curl -d @FILE` then sends, may be UTF-16 or start with a mark.
fn parse(bytes: Vec<u8>) -> Result<Fields> {
    let text = decode_text(bytes).map_err(|why| malformed(format!("The body is not text: {why}.")))?;
    let (mut nesting, mut values) = (Nesting::default(), 0);
    for byte in text.bytes() {
        values += usize::from(nesting.pass(byte) && matches!(byte, b',' | b'[' | b'{'));
        if nesting.depth > DEEPEST_NESTING {
            return Err(malformed(format!("The body is nested deeper than the limit of {DEEPEST_NESTING}.")));
        }
    }
    if values > MOST_VALUES {
        return Err(malformed(format!("The body has more than the limit of {MOST_VALUES} values.")));
    }
    match serde_json::from_str(&text) {
        Ok(object @ Value::Object(_)) => Fields::new("", object),
        Ok(_) => Err(malformed("The body must be a JSON object.".into())),
        Err(error) => Err(malformed(format!("The body is not valid JSON: {error}."))),
    }
}
