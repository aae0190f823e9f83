//! The routes for search: vectors, rankings, and the tokens by which a client cuts its texts to size.

mod embeddings;
mod options;
mod rerank;
mod tokenize;

use std::sync::Arc;

use axum::middleware::from_fn;
use axum::routing::post;
use serde_json::{Value, json};
use surefoot::devices::json::merged;
use surefoot::{EmbedOptions, Error, ErrorKind, TokenCount, setting};

pub use self::options::embed_options;
use crate::app::{App, Router};
use crate::error::{ApiError, Result};
use crate::fields::check_count;
use crate::http::ignored::tolerate;
use crate::models::{Lease, Offer};
use crate::queue::blocking;

/// As at OpenAI.
const MOST_INPUTS: usize = 2_048;

/// A request holds a thread while it waits, so it counts as this many replies in the queue.
const PLACES: usize = 2;

pub fn routes() -> Router {
    Router::new()
        .route("/v2/rerank", post(rerank::rerank))
        .route("/rerank", post(rerank::rerank))
        .route("/tokenize", post(tokenize::tokenize))
        .route_layer(from_fn(tolerate))
        .route("/v1/embeddings", post(embeddings::embeddings))
        .route("/v1/rerank", post(rerank::rerank))
}

/// The text, or the list of texts, that is the `value` of the parameter `name`.
pub fn texts(name: &str, value: Value) -> Result<Vec<String>> {
    let list = if value.is_string() { Value::Array(vec![value]) } else { value };
    let texts: Vec<String> = serde_json::from_value(list)
        .map_err(|_| ApiError::invalid(name, "must be a string or a list of strings"))?;
    check_count(name, texts.len(), MOST_INPUTS).map(|()| texts)
}

/// Does `work` with the model on a blocking thread. The options that it is given stop it if the client hangs up.
pub async fn compute<T: Send + 'static>(
    app: &App,
    offer: Arc<Offer>,
    options: EmbedOptions,
    work: impl FnOnce(&Lease, &EmbedOptions) -> Result<T> + Send + 'static,
) -> Result<T> {
    let places = app.queue.enter(PLACES)?;
    let lease = app.models.lease(offer).await?;
    blocking(move |is_abandoned| {
        let _places = places;
        work(&lease, &options.cancel_flag(Arc::clone(is_abandoned)))
    })
    .await
}

/// An encoder's error. That for a long text in the parameter `name` gets the remedies that a server has.
pub fn refusal(name: &str, error: Error) -> ApiError {
    if error.kind() != ErrorKind::ContextLength {
        return error.into();
    }
    let (problem, flag) = (error.problem(), setting("truncate"));
    let fix = format!(
        "Split it into shorter texts, or set 'truncate' to true. Starting the server with {flag} does that for \
         every request that leaves it out."
    );
    ApiError::from(Error::new(error.kind(), problem.what(), problem.why(), fix)).about(name)
}

/// The tokens that the model has read of a request, and those that were cut.
#[derive(Clone, Copy)]
pub struct Usage {
    pub used: usize,
    pub dropped: usize,
}

impl Usage {
    /// The tokens also go into the metrics.
    pub fn count(lease: &Lease, counts: impl Iterator<Item = TokenCount>) -> Self {
        let (used, dropped) = counts.fold((0, 0), |sums, it| (sums.0 + it.used(), sums.1 + it.dropped()));
        lease.totals().prompt_tokens.add(used);
        Self { used, dropped }
    }

    /// The fields that a list of vectors and a ranking both have.
    fn document(self, lease: &Lease) -> Value {
        let usage = json!({ "prompt_tokens": self.used, "total_tokens": self.used, "truncated_tokens": self.dropped });
        merged(json!({ "object": "list", "model": lease.name(), "usage": usage }), lease.provenance())
    }
}
