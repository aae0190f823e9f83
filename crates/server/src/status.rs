//! The routes by which the server tells of itself. Each may wait for a driver or a lock.

use std::sync::Arc;

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use serde_json::json;
use surefoot::{AnyModel, serving};

use crate::app::App;
use crate::error::Result;
use crate::http::response;
use crate::metrics::Samples;
use crate::queue::blocking;

pub async fn health(State(app): State<Arc<App>>) -> Result<Response> {
    blocking(move |_| app.models.check_health()).await?;
    Ok(response::json(json!({ "status": "ok" })))
}

pub async fn devices(State(app): State<Arc<App>>) -> Result<Response> {
    blocking(move |_| app.models.inventory()).await.map(response::json)
}

pub async fn metrics(State(app): State<Arc<App>>) -> Result<impl IntoResponse> {
    let text = blocking(move |_| Ok(samples(&app).text())).await?;
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4")], text))
}

fn samples(app: &App) -> Samples {
    let mut samples = Samples::default();
    samples.add_requests(&app.requests);
    samples.add("queue_places", &[], app.queue.taken());
    for offer in app.models.offers() {
        let (label, loaded) = (("model", offer.name.as_str()), offer.loaded());
        samples.add("model_loaded", &[label], u8::from(loaded.is_some()));
        samples.add_totals(label, &offer.totals);
        let Some(model) = loaded.filter(|_| offer.adapter.is_none()) else { continue };
        for share in model.placement() {
            samples.add("model_memory_bytes", &[label, ("device", &share.id)], share.memory);
        }
        if let AnyModel::Generator(model) = &model
            && let Some(counts) = model.expert_cache()
        {
            samples.add("expert_cache_hits_total", &[label], counts.hits);
            samples.add("expert_cache_misses_total", &[label], counts.misses);
        }
        let Some(activity) = serving::activity(&model) else { continue };
        samples.add("evictions_total", &[label], activity.evictions);
        samples.add("damaged_files_total", &[label], activity.stored.damaged_files);
        for (tier, counts) in [("host", activity.stored.host), ("disk", activity.stored.disk)] {
            let labels = [label, ("tier", tier)];
            samples.add("stored_bytes", &labels, counts.bytes);
            samples.add("restored_tokens_total", &labels, counts.restored_tokens);
            samples.add("dropped_bytes_total", &labels, counts.dropped_bytes);
        }
        for (name, state, count) in [
            ("sequences", "running", activity.running),
            ("sequences", "waiting", activity.waiting),
            ("cache_pages", "in_use", activity.pages.in_use),
            ("cache_pages", "cached", activity.pages.cached),
            ("cache_pages", "free", activity.pages.free),
            ("state_slots", "in_use", activity.slots.in_use),
            ("state_slots", "cached", activity.slots.cached),
            ("state_slots", "free", activity.slots.free),
        ] {
            samples.add(name, &[label, ("state", state)], count);
        }
    }
    samples
}
