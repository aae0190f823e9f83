//! `/v1/models`: the models on offer.

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::response::Response;
use serde_json::{Value, json};
use surefoot::devices::json::{merged, provenance};
use surefoot::serving;

use crate::app::App;
use crate::error::Result;
use crate::http::response;
use crate::models::Offer;
use crate::queue::blocking;

pub async fn all(State(app): State<Arc<App>>) -> Result<Response> {
    let data: Value = blocking(move |_| Ok(app.models.offers().iter().map(|it| entry(it)).collect())).await?;
    Ok(response::json(json!({ "object": "list", "data": data })))
}

pub async fn one(State(app): State<Arc<App>>, name: Result<Path<String>, PathRejection>) -> Result<Response> {
    // No model has a name that is not Unicode.
    let name = name.map_or_else(|_| char::REPLACEMENT_CHARACTER.into(), |Path(name)| name);
    blocking(move |_| {
        // The router has trimmed the slash with which a folder's name may end.
        let offer =
            app.models.named(&name).or_else(|error| app.models.named(&format!("{name}/")).or(Err(error)));
        Ok(response::json(entry(&*offer?)))
    })
    .await
}

fn entry(offer: &Offer) -> Value {
    let loaded = offer.loaded();
    let mut entry = json!({
        "id": offer.name,
        "object": "model",
        "created": offer.created,
        "owned_by": "surefoot",
        "task": offer.task.name(),
        "loaded": loaded.is_some(),
    });
    if let Some(model) = loaded {
        let footprint = model.footprint();
        let (total, free) = serving::memory(&model).map(|memory| (memory.total, memory.free)).unzip();
        entry = merged(entry, provenance(model.device(), model.placement()));
        entry["context"] = json!(model.context());
        entry["memory"] =
            json!({ "weights": footprint.weights, "cache": footprint.cache, "total": total, "free": free });
    }
    entry
}
