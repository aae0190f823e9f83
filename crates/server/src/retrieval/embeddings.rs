//! `/v1/embeddings`: a vector for each text, in OpenAI's shape.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use base64::Engine;
use serde_json::json;
use surefoot::{Task, given, serving};

use super::options::{embed_options, prompt};
use super::{MOST_INPUTS, Usage, compute, refusal};
use crate::app::App;
use crate::error::{ApiError, Result};
use crate::exchange::sampling::agreed;
use crate::fields::{Fields, Input};
use crate::http::response::{self, with_list};

pub async fn embeddings(State(app): State<Arc<App>>, mut fields: Fields) -> Result<Response> {
    let offer = app.models.requested(&mut fields, Task::Embed)?;
    let inputs = fields.inputs("input", MOST_INPUTS)?;
    let prompt = prompt(&mut fields)?;
    // The second name is Voyage's, and so is `output_dtype`.
    let [openai, voyage] = ["dimensions", "output_dimension"]
        .map(|name| Ok::<_, ApiError>((name, fields.count(name, 1, usize::MAX)?)));
    fields.only("output_dtype", json!("float"))?;
    let options =
        given!(embed_options(&mut fields, &app.models)?, prompt: prompt, dimensions: agreed(openai?, voyage?)?)
            .normalize(fields.flag("normalize")?.unwrap_or(true));
    let is_base64 = match fields.take::<String>("encoding_format", "float or base64")?.as_deref() {
        None | Some("float") => false,
        Some("base64") => true,
        Some(_) => return Err(fields.invalid("encoding_format", "must be float or base64")),
    };
    fields.finish()?;

    compute(&app, offer, options, move |lease, options| {
        let model = lease.embedder()?;
        let is_foreign = |input: &Input| matches!(input, Input::Tokens(ids) if !serving::is_framed(model, ids));
        if let Some(index) = inputs.iter().position(is_foreign) {
            let why = "has token ids without the special tokens that this model's tokenizer puts around a text, so \
                       they are probably another's, such as tiktoken's. Send the text (in LangChain, set \
                       check_embedding_ctx_length=False)";
            return Err(ApiError::invalid(&format!("input[{index}]"), why));
        }
        let inputs: Vec<_> = inputs.iter().map(Input::as_prompt).collect();
        let vectors = model.embed_inputs(&inputs, options).map_err(|error| refusal("input", error))?;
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
        let mut document = Usage::count(lease, vectors.token_counts()).document(lease);
        document["prompt"] = serving::prefix(lease.model(), options)?.into();
        Ok(response::json_text(with_list(&document, "data", &data)))
    })
    .await
}
