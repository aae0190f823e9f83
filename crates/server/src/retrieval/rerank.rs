//! `/rerank`: documents in order of relevance, in the shape that Cohere's, Jina's and vLLM's share, or in TEI's.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};
use surefoot::{ErrorKind, Ranked, Task, given};

use super::options::{instruction, options, prompt};
use super::{MOST_INPUTS, Usage, compute, refusal};
use crate::app::App;
use crate::error::{ApiError, Result};
use crate::exchange::new_id;
use crate::fields::{Fields, check_count};
use crate::http::response;
use crate::models::Lease;

/// The form of a request and its reply. The name of the list to rank tells which it is.
#[derive(Clone, Copy)]
enum Shape {
    Cohere,
    Tei { has_raw_scores: bool },
}

pub async fn rerank(State(app): State<Arc<App>>, mut fields: Fields) -> Result<Response> {
    let offer = app.models.requested(&mut fields, Task::Rerank)?;
    let query: String = fields.require_text("query")?;
    let (shape, list, echo) = match fields.peek("texts").is_some() {
        true => (Shape::tei(&mut fields)?, "texts", "return_text"),
        false => (Shape::Cohere, "documents", "return_documents"),
    };
    let (texts, echoes) = (texts(&mut fields, list)?, fields.flag(echo)?.unwrap_or(false));
    let top = fields.count("top_n", 1, usize::MAX)?.unwrap_or(usize::MAX);
    let (instruction, prompt) = (instruction(&mut fields)?, prompt(&mut fields)?);
    let is_instructed = instruction.is_some();
    let options = given!(
        options(&mut fields, &app.models)?,
        prompt: prompt,
        instruction: instruction,
        max_tokens_per_doc: fields.count("max_tokens_per_doc", 1, usize::MAX)?,
    );
    fields.only("rank_fields", json!(["text"]))?;
    fields.only("max_chunks_per_doc", json!(1))?;
    fields.refuse("max_tokens_per_query", "is not supported. Shorten the query")?;
    fields.refuse("relevant_spans", "is not supported: a cross-encoder scores a document as a whole")?;
    fields.pass(&["priority"]);
    fields.finish()?;

    compute(&app, offer, options, move |lease, options| {
        let ranking =
            lease.reranker()?.rerank(&query, &texts, options).map_err(|error| match error.kind() {
                ErrorKind::Usage if is_instructed => ApiError::from(error).about("instruction"),
                _ => refusal(list, error),
            })?;
        let usage = Usage::count(lease, ranking.iter().map(Ranked::token_count));
        let result = |ranked: &Ranked| shape.result(ranked, echoes.then(|| texts[ranked.index()].as_str()));
        Ok(response::json(shape.document(ranking.iter().take(top).map(result).collect(), usage, lease)))
    })
    .await
}

fn texts(fields: &mut Fields, name: &str) -> Result<Vec<String>> {
    let shape = "a list of strings, or of objects with a 'text'";
    let documents: Vec<Value> = fields.require(name, shape)?;
    check_count(name, documents.len(), MOST_INPUTS)?;
    let text = |document: &Value| document.get("text").unwrap_or(document).as_str().map(String::from);
    let texts = documents.iter().map(text).collect::<Option<Vec<_>>>();
    texts.ok_or_else(|| fields.invalid(name, format!("must be {shape}")))
}

impl Shape {
    fn tei(fields: &mut Fields) -> Result<Self> {
        let name = "truncation_direction";
        if fields.text(name)?.is_some_and(|side| !side.eq_ignore_ascii_case("right")) {
            return Err(ApiError::unsupported(name, "is supported only as \"right\""));
        }
        Ok(Self::Tei { has_raw_scores: fields.flag("raw_scores")?.unwrap_or(false) })
    }

    fn result(self, ranked: &Ranked, text: Option<&str>) -> Value {
        let (index, logit) = (ranked.index(), ranked.logit());
        let relevance = 1.0 / (1.0 + f64::from(-logit).exp());
        let mut result = match self {
            Self::Cohere => json!({ "index": index, "relevance_score": relevance, "logit": logit }),
            Self::Tei { has_raw_scores: true } => json!({ "index": index, "score": logit }),
            Self::Tei { has_raw_scores: false } => json!({ "index": index, "score": relevance }),
        };
        match (self, text) {
            (Self::Cohere, Some(text)) => result["document"] = json!({ "text": text }),
            (Self::Tei { .. }, Some(text)) => result["text"] = text.into(),
            (_, None) => {}
        }
        result
    }

    fn document(self, results: Value, usage: Usage, lease: &Lease) -> Value {
        let Self::Cohere = self else { return results };
        let mut document = usage.document(lease);
        document["id"] = new_id("rerank-").into();
        // Cohere's clients look for the count here, and Jina's in `usage`.
        document["meta"] = json!({ "tokens": { "input_tokens": usage.used, "output_tokens": 0 } });
        document["results"] = results;
        document
    }
}
