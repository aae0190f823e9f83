//! `/api/tags`, `/api/ps` and `/api/show`: what the models are. None of them loads one.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use surefoot::Task;
use surefoot::devices::json::{merged, provenance};
use surefoot::serving::Summary;

use super::target::{Target, tagged};
use super::timestamp;
use crate::app::App;
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::http::response;
use crate::models::{Models, Offer};

/// When a model that stays loaded is said to expire: in a hundred years.
const NEVER: Duration = Duration::from_secs(100 * 365 * 86_400);

pub async fn tags(State(app): State<Arc<App>>) -> Result<Response> {
    list(app, |_, offer| Some(entry(offer))).await
}

pub async fn ps(State(app): State<Arc<App>>) -> Result<Response> {
    list(app, |models, offer| {
        let (model, mut entry) = (offer.loaded()?, entry(offer));
        let (shares, left) = (model.placement().iter(), models.time_left(offer).min(NEVER));
        entry["size"] = shares.clone().map(|it| it.memory).sum::<u64>().into();
        entry["size_vram"] = shares.filter(|it| it.id != "cpu").map(|it| it.memory).sum::<u64>().into();
        entry["context_length"] = model.context().into();
        entry["expires_at"] = timestamp(SystemTime::now() + left).into();
        Some(merged(entry, provenance(model.device(), model.placement())))
    })
    .await
}

/// Ollama has no models that rank, and its clients would offer one to chat with.
async fn list(app: Arc<App>, entry: fn(&Models, &Offer) -> Option<Value>) -> Result<Response> {
    let models = Arc::clone(&app.models);
    let write = move || {
        let offers = models.offers().into_iter().filter(|offer| offer.task != Task::Rerank);
        let entries: Value = offers.filter_map(|offer| entry(&models, &offer)).collect();
        Ok(response::json(json!({ "models": entries })))
    };
    app.queue.prepare(write).await
}

/// A model whose files cannot be read now is listed all the same, and says why when it is asked for.
fn entry(offer: &Offer) -> Value {
    let (name, summary) = (tagged(offer), offer.summary().ok());
    // Clients tell models apart by this. To read all their weights for it would take minutes.
    let digest = Sha256::digest(format!("{name} {:?}", summary.map(|it| (it.bytes, it.modified))));
    json!({
        "name": name,
        "model": name,
        "modified_at": timestamp(summary.map_or(SystemTime::UNIX_EPOCH, |it| it.modified)),
        "size": summary.map_or(0, |it| it.bytes),
        "digest": digest.iter().map(|byte| format!("{byte:02x}")).collect::<String>(),
        "details": summary.map_or_else(|| json!({}), details),
    })
}

fn details(summary: &Summary) -> Value {
    let parameters = match summary.parameters as f64 {
        count @ 1e9.. => format!("{:.1}B", count / 1e9),
        count @ 1e6.. => format!("{:.0}M", count / 1e6),
        count => format!("{:.0}K", count / 1e3),
    };
    json!({
        "parent_model": "",
        "format": if summary.is_gguf { "gguf" } else { "safetensors" },
        "family": summary.family,
        "families": [summary.family],
        "parameter_size": parameters,
        "quantization_level": summary.format.to_uppercase(),
    })
}

pub async fn show(State(app): State<Arc<App>>, mut fields: Fields) -> Result<Response> {
    let Target { offer, .. } = Target::read(&mut fields, &app.models)?;
    // The others would only be echoed.
    fields.pass(&["verbose", "system", "template", "options"]);
    fields.finish()?;
    app.queue.prepare(move || shown(&offer).map(response::json).map_err(ApiError::failure)).await
}

fn shown(offer: &Offer) -> surefoot::Result<Value> {
    let (summary, chat) = (offer.summary()?, offer.chat_summary()?);
    // Clients send this back as `num_ctx`, so it is what the server holds, and not what the model was trained for.
    let context = offer.loaded().map_or(summary.context, |model| model.context());
    let capabilities = [
        ("completion", offer.task == Task::Generate),
        ("tools", chat.is_some()),
        ("thinking", chat.is_some_and(|chat| chat.thinks)),
        ("vision", offer.task == Task::Generate && offer.blindness()?.is_none()),
        ("embedding", offer.task == Task::Embed),
    ];
    let family = &summary.family;
    Ok(json!({
        "modified_at": timestamp(summary.modified),
        "details": details(summary),
        "capabilities": capabilities.iter().filter(|(_, has)| *has).map(|(name, _)| *name).collect::<Value>(),
        "parameters": format!("num_ctx {context}"),
        "template": chat.map_or("", |chat| &chat.template),
        "model_info": {
            "general.architecture": family,
            "general.basename": offer.name,
            "general.parameter_count": summary.parameters,
            format!("{family}.context_length"): context,
            format!("{family}.embedding_length"): summary.width,
        },
    }))
}
