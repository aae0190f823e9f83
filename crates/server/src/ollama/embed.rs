//! `/api/embed`, and the older `/api/embeddings`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};
use surefoot::devices::json::merged;
use surefoot::{EmbedOptions, Embeddings, Task, given};

use super::target::Target;
use crate::app::App;
use crate::error::Result;
use crate::fields::Fields;
use crate::http::response::{self, with_list};
use crate::retrieval::{Usage, compute, embed_options, refusal, texts};

pub async fn embed(State(app): State<Arc<App>>, mut fields: Fields) -> Result<Response> {
    let inputs =
        fields.value("input").filter(|input| input != "").map(|input| texts("input", input)).transpose()?;
    // Go's clients write 0 for a number that they leave out.
    let dimensions = fields.count("dimensions", 0, usize::MAX)?.filter(|&dimensions| dimensions > 0);
    let options = given!(embed_options(&mut fields, &app.models)?.normalize(true), dimensions: dimensions);
    answer(&app, fields, ("input", inputs.unwrap_or_default()), options, |document, vectors| {
        let vectors: Vec<_> =
            vectors.iter().map(|it| serde_json::to_string(it).unwrap_or_default()).collect();
        with_list(&document, "embeddings", &vectors)
    })
    .await
}

/// It takes one text, and does not scale its vector.
pub async fn embeddings(State(app): State<Arc<App>>, mut fields: Fields) -> Result<Response> {
    let inputs = Vec::from_iter(fields.text("prompt")?.filter(|text| !text.is_empty()));
    let options = embed_options(&mut fields, &app.models)?;
    answer(&app, fields, ("prompt", inputs), options, |document, vectors| {
        let values = vectors.as_flat().iter().map(|value| serde_json::to_string(value).unwrap_or_default());
        with_list(&document, "embedding", &values.collect::<Vec<_>>())
    })
    .await
}

/// Embeds the `inputs` of the parameter `name`. With none, it only loads the model.
async fn answer(
    app: &App,
    mut fields: Fields,
    (name, inputs): (&'static str, Vec<String>),
    options: EmbedOptions,
    write: fn(Value, &Embeddings) -> String,
) -> Result<Response> {
    let mut target = Target::read(&mut fields, &app.models)?;
    target.offer.require(Task::Embed)?;
    // They are about sampling and loading, and LangChain sends them all.
    fields.object("options")?;
    fields.finish()?;
    let _lease = target.lease(app).await?;
    compute(app, Arc::clone(&target.offer), options, move |lease, options| {
        let vectors = lease.embedder()?.embed(&inputs, options).map_err(|error| refusal(name, error))?;
        let Usage { used, dropped } = Usage::count(lease, vectors.token_counts());
        let document =
            json!({ "model": target.name, "prompt_eval_count": used, "truncated_tokens": dropped });
        let document = merged(merged(document, target.durations()), lease.provenance());
        Ok(response::json_text(write(document, &vectors)))
    })
    .await
}
