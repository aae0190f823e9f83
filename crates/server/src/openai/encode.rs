//! `/v1/embeddings` and `/v1/rerank`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use base64::Engine;
use serde_json::{Value, json};
use surefoot::devices::json::merged;
use surefoot::{EmbedOptions, Task, TokenCount, given, serving};

use crate::app::App;
use crate::error::{ApiError, Result};
use crate::exchange::sampling::OWNERS;
use crate::fields::{Fields, Input, check_count};
use crate::http::response::{self, with_list};
use crate::models::Lease;
use crate::queue::blocking;

/// As at OpenAI.
const MOST_INPUTS: usize = 2_048;

/// A request holds a thread while it waits, so it counts as this many replies in the queue.
const PLACES: usize = 2;

fn options(fields: &mut Fields) -> Result<EmbedOptions> {
    fields.pass(&OWNERS);
    let prompt_name: Option<String> = fields.take("prompt_name", "a string")?;
    Ok(given!(EmbedOptions::new(), prompt_name: prompt_name, truncate: fields.flag("truncate")?))
}

pub async fn embeddings(State(app): State<Arc<App>>, mut fields: Fields) -> Result<Response> {
    let offer = app.models.requested(&mut fields, Task::Embed)?;
    let inputs = fields.inputs("input", MOST_INPUTS)?;
    let options = given!(options(&mut fields)?, dimensions: fields.count("dimensions", 1, usize::MAX)?)
        .normalize(fields.flag("normalize")?.unwrap_or(true));
    let is_base64 = match fields.take::<String>("encoding_format", "float or base64")?.as_deref() {
        None | Some("float") => false,
        Some("base64") => true,
        Some(_) => return Err(fields.invalid("encoding_format", "must be float or base64")),
    };
    fields.finish()?;

    let places = app.queue.enter(PLACES)?;
    let lease = app.models.lease(offer).await?;
    blocking(move |is_abandoned| {
        let (_places, model) = (places, lease.embedder()?);
        let is_foreign = |input: &Input| matches!(input, Input::Tokens(ids) if !serving::is_framed(model, ids));
        if let Some(index) = inputs.iter().position(is_foreign) {
            let why = "has token ids without the special tokens that this model's tokenizer puts around a text, so \
                       they are probably another's, such as tiktoken's. Send the text (in LangChain, set \
                       check_embedding_ctx_length=False)";
            return Err(ApiError::invalid(&format!("input[{index}]"), why));
        }
        let inputs: Vec<_> = inputs.iter().map(Input::as_prompt).collect();
        let vectors = model.embed_inputs(&inputs, &options.cancel_flag(Arc::clone(is_abandoned)))?;
        // Written by hand, since a tree of values would take 25 times the memory of the numbers.
        let entry = |(index, vector): (usize, &[f32])| {
            let bytes = || vector.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>();
            let embedding = match is_base64 {
                true => format!("\"{}\"", base64::prelude::BASE64_STANDARD.encode(bytes())),
                false => serde_json::to_string(vector).unwrap_or_default(),
            };
            format!(r#"{{"object":"embedding","index":{index},"embedding":{embedding}}}"#)
        };
        let data: Vec<_> = vectors.iter().enumerate().map(entry).collect();
        Ok(response::json_text(with_list(&document(&lease, vectors.token_counts()), "data", &data)))
    })
    .await
}

/// The request and the reply have the shape that Cohere's and Jina's share.
pub async fn rerank(State(app): State<Arc<App>>, mut fields: Fields) -> Result<Response> {
    let offer = app.models.requested(&mut fields, Task::Rerank)?;
    let query: String = fields.require("query", "a string")?;
    let shape = "a list of strings, or of objects with a 'text'";
    let documents: Vec<Value> = fields.require("documents", shape)?;
    check_count("documents", documents.len(), MOST_INPUTS)?;
    let text = |document: &Value| document.get("text").unwrap_or(document).as_str().map(String::from);
    let texts = documents.iter().map(text).collect::<Option<Vec<_>>>();
    let texts = texts.ok_or_else(|| fields.invalid("documents", format!("must be {shape}")))?;
    let top = fields.count("top_n", 1, usize::MAX)?.unwrap_or(usize::MAX);
    let returns_documents = fields.flag("return_documents")?.unwrap_or(false);
    let options = options(&mut fields)?;
    fields.finish()?;

    let places = app.queue.enter(PLACES)?;
    let lease = app.models.lease(offer).await?;
    blocking(move |is_abandoned| {
        let _places = places;
        let ranking =
            lease.reranker()?.rerank(&query, &texts, &options.cancel_flag(Arc::clone(is_abandoned)))?;
        let results = ranking.iter().take(top).map(|ranked| {
            let relevance = 1.0 / (1.0 + f64::from(-ranked.logit()).exp());
            let mut result =
                json!({ "index": ranked.index(), "relevance_score": relevance, "logit": ranked.logit() });
            if returns_documents {
                result["document"] = json!({ "text": texts[ranked.index()] });
            }
            result
        });
        let mut document = document(&lease, ranking.iter().map(|ranked| ranked.token_count()));
        document["results"] = results.collect();
        Ok(response::json(document))
    })
    .await
}

/// The fields that both replies have. The tokens also go into the metrics.
fn document(lease: &Lease, counts: impl Iterator<Item = TokenCount>) -> Value {
    let (tokens, dropped) =
        counts.fold((0, 0), |sums, count| (sums.0 + count.used(), sums.1 + count.dropped()));
    lease.totals().prompt_tokens.add(tokens);
    let usage = json!({ "prompt_tokens": tokens, "total_tokens": tokens, "truncated_tokens": dropped });
    merged(json!({ "object": "list", "model": lease.name(), "usage": usage }), lease.provenance())
}
