//! The models on offer: which there are, which are loaded, and who is using them.

mod finding;
mod loaded;
mod offer;

use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use surefoot_core::{Error, ErrorKind};
use surefoot_devices::{Inventory, inventory_json};
use surefoot_engine::{LoadOptions, Lora};
pub use surefoot_models::Task;

use self::loaded::Loaded;
use self::offer::Offer;
pub use self::offer::{Lease, now};
use crate::Config;
use crate::error::{ApiError, Result, quoted};
use crate::fields::Fields;
use crate::queue::blocking;

/// The list is fixed at the start, so no request can make the server open a path or download anything.
pub struct Models {
    offers: Vec<Arc<Offer>>,
    options: LoadOptions,
    /// The id of the device that the request gave at the start, if any model is loaded on demand.
    best_device: Option<String>,
    idle: Duration,
    /// Models load one at a time, so that each is sized for the memory that the last has left.
    loading: Arc<tokio::sync::Mutex<()>>,
    tell: Arc<dyn Fn(&str) + Send + Sync>,
}

impl Models {
    pub fn open(config: &Config) -> surefoot_core::Result<Self> {
        let sources = finding::sources(&config.models)?;
        let (adapters, folders): (Vec<_>, Vec<_>) =
            finding::adapters(&config.adapters, &sources)?.into_iter().unzip();
        let lora = if folders.is_empty() { Lora::None } else { Lora::Choices(folders) };
        let mut models = Self {
            offers: vec![],
            options: LoadOptions { lora, ..config.load.clone() },
            best_device: None,
            idle: config.idle,
            loading: Arc::default(),
            tell: Arc::clone(&config.tell),
        };
        let on_demand: Vec<_> = sources.iter().filter(|it| it.task.is_some()).map(|it| &*it.name).collect();
        if !on_demand.is_empty() {
            let opened = config.load.open_device()?;
            opened.note().into_iter().for_each(&*models.tell);
            let (device, names) = (opened.backend().describe(), on_demand.join(", "));
            (models.tell)(&format!(
                "device: {} ({}, {}), on demand: {names}",
                device.id, device.name, device.kernels
            ));
            models.best_device = Some(device.id);
        }
        for finding::Source { name, path, task } in sources {
            let offer = match task {
                Some(task) => Offer::new(name, path, task, None),
                None => {
                    let loaded = models.load(&name, &path, &models.options)?;
                    Offer::new(name, path, loaded.task(), Some(loaded))
                }
            };
            let adapted = (0..).zip(&adapters).map(|(index, name)| offer.with_adapter(name, index));
            let adapted: Vec<_> = adapted.collect();
            models.offers.extend([offer].into_iter().chain(adapted).map(Arc::new));
        }
        Ok(models)
    }

    pub fn offers(&self) -> &[Arc<Offer>] {
        &self.offers
    }

    pub fn named(&self, name: &str) -> Result<&Arc<Offer>> {
        self.offers.iter().find(|offer| offer.name == name).ok_or_else(|| {
            let names: Vec<_> = self.offers.iter().map(|offer| quoted(&offer.name)).collect();
            let message =
                format!("There is no model {} here. This server offers {}.", quoted(name), names.join(", "));
            ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message).about("model")
        })
    }

    /// The model that a request names. It need name none if only one does its `task`.
    pub fn requested(&self, fields: &mut Fields, task: Task) -> Result<Arc<Offer>> {
        let mut able = self.offers.iter().filter(|offer| offer.task == task);
        let offer = match (fields.take::<String>("model", "a string")?, able.next(), able.next()) {
            (Some(name), ..) => self.named(&name)?,
            (None, Some(only), None) => only,
            (None, ..) => return Err(fields.invalid("model", "is missing. /v1/models lists the choices")),
        };
        if offer.task != task {
            let (name, own, asked) = (quoted(&offer.name), offer.task.name(), task.name());
            return Err(
                fields.invalid("model", format!("is {name}, which is made to {own} and cannot {asked}"))
            );
        }
        Ok(Arc::clone(offer))
    }

    /// The document of `surefoot devices --json`, with the memory that is free now.
    pub fn inventory(&self) -> Result<serde_json::Value> {
        Ok(inventory_json(&Inventory::shared()?.remeasured(), &self.options.request()?))
    }

    /// Fails once a device has.
    pub fn check_health(&self) -> Result<()> {
        let failure = self.offers.iter().find_map(|offer| offer.loaded()?.failure());
        failure.map_or(Ok(()), |error| {
            Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "device_failed", error))
        })
    }

    /// Loads the model if it must. A load goes on when its client has gone, since others may wait for it.
    pub async fn lease(self: &Arc<Self>, offer: Arc<Offer>) -> Result<Lease> {
        if let Some(lease) = offer.lease() {
            return Ok(lease);
        }
        let (turn, models) = (Arc::clone(&self.loading).lock_owned().await, Arc::clone(self));
        blocking(move |_| {
            let _turn = turn;
            loop {
                if let Some(lease) = offer.lease() {
                    return Ok(lease);
                }
                let loaded = models.load_on_demand(&offer).inspect_err(|error| tracing::warn!("{error}"));
                offer.install(loaded.map_err(ApiError::failure)?);
            }
        })
        .await
    }

    /// Idle models make room on the best device. A lesser one is tried only when none is left there, so
    /// that where a model runs does not depend on what else was in use.
    fn load_on_demand(&self, offer: &Offer) -> surefoot_core::Result<Loaded> {
        let on_best = LoadOptions { device: self.best_device.clone(), ..self.options.clone() };
        loop {
            let others = self.offers.iter().filter(|other| other.is_on_demand && other.loaded().is_some());
            let mut others: Vec<_> = others.collect();
            others.sort_by_cached_key(|other| other.last_used());
            match self.load(
                &offer.name,
                &offer.path,
                if others.is_empty() { &self.options } else { &on_best },
            ) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory && !others.is_empty() => {
                    if !others.iter().any(|other| self.unload(other, Duration::ZERO)) {
                        let (what, fix) = (error.problem().what(), "Try again when they are done.");
                        return Err(Error::new(
                            error.kind(),
                            what,
                            "models that are in use hold its memory",
                            fix,
                        ));
                    }
                }
                loaded => return loaded,
            }
        }
    }

    fn load(&self, name: &str, path: &str, options: &LoadOptions) -> surefoot_core::Result<Loaded> {
        let loaded = Loaded::new(path, options)?;
        if self.best_device.is_none() && self.offers.is_empty() {
            loaded.opened().note().into_iter().for_each(&*self.tell);
        }
        (self.tell)(&format!("{name}: {loaded}"));
        Ok(loaded)
    }

    fn unload(&self, offer: &Offer, idle: Duration) -> bool {
        let is_unloaded = offer.unload_if_idle(idle);
        if is_unloaded {
            (self.tell)(&format!("{}: unloaded", offer.name));
        }
        is_unloaded
    }

    pub async fn unload_when_idle(self: Arc<Self>) {
        while self.best_device.is_some() {
            tokio::time::sleep((self.idle / 4).clamp(Duration::from_millis(100), Duration::from_secs(15)))
                .await;
            let (turn, models) = (Arc::clone(&self.loading).lock_owned().await, Arc::clone(&self));
            tokio::task::spawn_blocking(move || {
                models.offers.iter().for_each(|offer| _ = models.unload(offer, models.idle));
                drop(turn);
            });
        }
    }
}
