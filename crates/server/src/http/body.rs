//! Reads a request's JSON within stated limits.

use std::error::Error;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::Response;
use futures_util::StreamExt;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde_json::Value;
use surefoot::serving::{Nesting, decode_text};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use super::ignored::Ignored;
use crate::app::App;
use crate::error::{ApiError, Result};
use crate::fields::{Fields, LARGEST_TEXT};

/// The most bytes of a body that may have images: room for the largest, in base64, and for text.
const LARGEST_BODY: usize = 80_000_000;

/// What all requests together may have beyond [`LARGEST_TEXT`] each, until they are answered.
const IMAGE_BYTES: usize = 1_000_000_000;

const DEEPEST_NESTING: usize = 64;

/// Each takes about 100 bytes once it is parsed, however short it was.
const MOST_VALUES: usize = 1_000_000;

/// A body gets a second more to arrive for each so many bytes, so that a slow line is not a stall.
const SLOWEST_BYTES_PER_SECOND: u64 = 20_000;

/// The memory that large bodies share.
#[derive(Clone)]
pub struct Budget(Arc<Semaphore>);

impl Default for Budget {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(IMAGE_BYTES)))
    }
}

/// What one request has taken of the [`Budget`]. Clones share it.
#[derive(Clone, Default)]
struct Share(Arc<OnceLock<OwnedSemaphorePermit>>);

/// The layer of the routes that take images. A reply needs them until its prompt has been read, which may be long
/// after its stream has begun.
pub async fn allow_images(mut request: Request, next: Next) -> Response {
    let share = Share::default();
    request.extensions_mut().insert(share.clone());
    let response = next.run(request).await;
    if share.0.get().is_none() {
        return response;
    }
    response.map(|body| {
        Body::new(body.map_err(move |error| {
            let _held = &share;
            error
        }))
    })
}

impl Budget {
    /// Makes what is `taken` enough for a body of so many `bytes`.
    fn cover(&self, bytes: usize, taken: &mut Option<OwnedSemaphorePermit>) -> Result<()> {
        let held = LARGEST_TEXT + taken.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
        if bytes <= held {
            return Ok(());
        }
        let more = Arc::clone(&self.0).try_acquire_many_owned((bytes - held) as u32).map_err(|_| {
            let message = format!("Other requests' images fill the limit of {IMAGE_BYTES} bytes. Try again.");
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
        })?;
        match taken {
            Some(taken) => taken.merge(more),
            None => *taken = Some(more),
        }
        Ok(())
    }
}

fn too_large(limit: usize) -> ApiError {
    let message = format!("The body is larger than the limit of {limit} bytes.");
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
        let share = request.extensions().get::<Share>().cloned();
        let limit = if share.is_some() { LARGEST_BODY } else { LARGEST_TEXT };
        if request.body().size_hint().lower() > limit as u64 {
            return Err(too_large(limit));
        }
        let mut chunks = Body::new(Limited::new(request.into_body(), limit)).into_data_stream();
        let (mut bytes, mut taken, started) = (vec![], None, Instant::now());
        loop {
            let earned = Duration::from_secs(bytes.len() as u64 / SLOWEST_BYTES_PER_SECOND);
            let deadline = (started + earned).min(Instant::now()) + app.client_timeout;
            match timeout_at(deadline, chunks.next()).await {
                Ok(Some(Ok(chunk))) => {
                    app.budget.cover(bytes.len() + chunk.len(), &mut taken)?;
                    bytes.extend_from_slice(&chunk);
                }
                Ok(Some(Err(error))) if error.source().is_some_and(<dyn Error>::is::<LengthLimitError>) => {
                    return Err(too_large(limit));
                }
                Ok(Some(Err(error))) => return Err(malformed(format!("The body cannot be read: {error}."))),
                Ok(None) => {
                    share.zip(taken).map(|(share, taken)| share.0.set(taken));
                    return app.queue.prepare(move || Ok(parse(bytes)?.tolerant(ignored))).await;
                }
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
    let size = bytes.len();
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
        Ok(Value::Object(object)) => Ok(Fields::new(object, text.len().min(size))),
        Ok(_) => Err(malformed("The body must be a JSON object.".into())),
        Err(error) => Err(malformed(format!("The body is not valid JSON: {error}."))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_bodies_share_a_budget_and_small_ones_need_none() {
        let (budget, [mut first, mut second, mut small]) = (Budget::default(), [None, None, None]);
        budget.cover(LARGEST_TEXT + 10, &mut first).unwrap();
        budget.cover(LARGEST_TEXT + IMAGE_BYTES, &mut first).unwrap();
        assert!(budget.cover(LARGEST_TEXT + 1, &mut second).is_err());
        budget.cover(LARGEST_TEXT, &mut small).unwrap();
        drop(first);
        budget.cover(LARGEST_TEXT + IMAGE_BYTES, &mut second).unwrap();
    }
}
