//! The models on offer: which there are, which are loaded, and who is using them.

mod adapters;
mod downloaded;
mod driver;
mod names;
mod offer;
mod paths;

use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use axum::http::StatusCode;
use surefoot::devices::{Inventory, device_line, json};
use surefoot::serving;
use surefoot::{AnyModel, Error, ErrorKind, ModelBuilder, Task, given};

use self::downloaded::Downloaded;
pub use self::driver::{Update, Updates};
use self::offer::Loaded;
pub use self::offer::{Lease, Offer, now};
pub use self::paths::without_paths;
use crate::config::Config;
use crate::error::{ApiError, Result, quoted};
use crate::fields::Fields;
use crate::queue::blocking;

/// A request's name is only compared with those on offer, so none can make the server open a path or download anything.
pub struct Models {
    offers: RwLock<Vec<Arc<Offer>>>,
    /// Where they come from, if they are not fixed at the start.
    downloaded: Option<Arc<tokio::sync::Mutex<Downloaded>>>,
    /// Whether a text that is too long to embed or to rank is cut, where its request does not say.
    pub truncates: bool,
    builder: ModelBuilder<AnyModel>,
    /// The id of the device that the request gave at the start, or `A+B`, if any model is loaded on demand.
    best_device: Option<String>,
    idle: Duration,
    /// Models load one at a time, so that each is sized for the memory that the last has left.
    loading: Arc<tokio::sync::Mutex<()>>,
    on_note: Arc<dyn Fn(&str) + Send + Sync>,
}

impl Models {
    pub fn open(config: &Config) -> surefoot::Result<Self> {
        config.preset.options.check()?;
        let mut sources = names::sources(config)?;
        let adapters = adapters::read(config, &sources)?;
        // Loading at the start tells at once whether an adapter fits its model.
        adapters.iter().for_each(|adapter| sources[adapter.base].task = None);
        let mut downloaded = config.models.is_empty().then(|| Downloaded::new(config));
        let found = downloaded.as_mut().map(Downloaded::look).unwrap_or_default();
        let on_demand = sources.iter().filter(|it| it.task.is_some()).map(|it| &*it.name);
        let on_demand = Vec::from_iter(on_demand.chain(found.iter().map(|it| &*it.name))).join(", ");
        let mut models = Self {
            offers: found.into(),
            downloaded: downloaded.map(|it| Arc::new(it.into())),
            truncates: config.truncate,
            builder: config.preset.load.clone(),
            best_device: None,
            idle: config.idle,
            loading: Arc::default(),
            on_note: Arc::clone(&config.on_note),
        };
        if !on_demand.is_empty() || models.downloaded.is_some() {
            let (device, link) = serving::open_device(&models.builder)?;
            device.note().into_iter().for_each(&*models.on_note);
            let named = if link == device.id() { device.to_string() } else { link.clone() };
            let on_demand = if on_demand.is_empty() { "no model yet" } else { &on_demand };
            (models.on_note)(&format!("device: {named}, on demand: {on_demand}"));
            models.best_device = Some(link);
        }
        let is_sole = sources.len() == 1;
        for (place, names::Source { name, path, task, preset }) in sources.into_iter().enumerate() {
            let own = adapters.iter().filter(|adapter| adapter.base == place);
            let builder = preset.builder(path, is_sole).adapters(own.clone().map(|it| &it.folder));
            let (task, loaded) = match task {
                Some(task) => (task, None),
                None => models.load(&name, &builder).map(|loaded| (loaded.model.task(), Some(loaded)))?,
            };
            let offer = Offer::new(name, builder, task, preset, loaded);
            let adapted = (0..).zip(own).map(|(index, adapter)| offer.with_adapter(&adapter.name, index));
            let adapted: Vec<_> = adapted.collect();
            let offers = models.offers.get_mut().unwrap_or_else(PoisonError::into_inner);
            offers.extend([offer].into_iter().chain(adapted).map(Arc::new));
        }
        Ok(models)
    }

    pub fn offers(&self) -> Vec<Arc<Offer>> {
        self.offers.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Takes in the models that have come, gone or changed. One that has gone stays loaded until its replies end.
    pub async fn refresh(self: &Arc<Self>) {
        let Some(downloaded) = &self.downloaded else { return };
        let (mut downloaded, models) = (Arc::clone(downloaded).lock_owned().await, Arc::clone(self));
        if downloaded.is_due() {
            let look = move |_: &_| {
                let found = downloaded.look();
                let old = std::mem::replace(
                    &mut *models.offers.write().unwrap_or_else(PoisonError::into_inner),
                    found,
                );
                // Freeing a model takes a while, so the lock is not held for it.
                drop(old);
                Ok(())
            };
            let _ = blocking(look).await;
        }
    }

    /// Shorter names and Ollama's are known on every route, since editors list models in its API and then chat in OpenAI's.
    pub fn named(&self, name: &str) -> Result<Arc<Offer>> {
        let offers = self.offers();
        let listed =
            |offers: Vec<&Arc<Offer>>| Vec::from_iter(offers.iter().map(|it| quoted(&it.name))).join(", ");
        let message = match serving::matching(&offers, |offer| &offer.name, name) {
            found if found.len() == 1 => return Ok(Arc::clone(found[0])),
            found if found.len() > 1 => {
                format!("{} may mean any of {}. Give the full name.", quoted(name), listed(found))
            }
            _ if offers.is_empty() => {
                "There are no models here yet. `surefoot pull MODEL` downloads one.".to_owned()
            }
            _ => format!(
                "There is no model {} here. This server offers {}.",
                quoted(name),
                listed(offers.iter().collect())
            ),
        };
        Err(ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message).about("model"))
    }

    /// The model that a request names. It need name none if only one does its `task`.
    pub fn requested(&self, fields: &mut Fields, task: Task) -> Result<Arc<Offer>> {
        let mut able = self.offers().into_iter().filter(|offer| offer.task == task);
        let offer = match (fields.take::<String>("model", "a string")?, able.next(), able.next()) {
            (Some(name), ..) => self.named(&name)?,
            (None, Some(only), None) => only,
            (None, ..) => return Err(fields.invalid("model", "is missing. /v1/models lists the choices")),
        };
        offer.require(task).map(|()| offer)
    }

    /// The same for work that any model can do. It need name none if there is one, or only one for the `usual` task.
    pub fn requested_for_any_task(&self, fields: &mut Fields, usual: Task) -> Result<Arc<Offer>> {
        match (fields.take::<String>("model", "a string")?, &self.offers()[..]) {
            (Some(name), _) => self.named(&name),
            (None, [only]) => Ok(Arc::clone(only)),
            (None, _) => self.requested(fields, usual),
        }
    }

    /// The document of `surefoot devices --json`, with the memory that is free now.
    pub fn inventory(&self) -> Result<serde_json::Value> {
        Ok(json::inventory(&Inventory::shared()?.remeasured(), &serving::device_request(&self.builder)?))
    }

    /// Fails once a device has.
    pub fn check_health(&self) -> Result<()> {
        let failure = self.offers().iter().find_map(|offer| serving::failure(&offer.loaded()?));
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
    fn load_on_demand(&self, offer: &Offer) -> surefoot::Result<Loaded> {
        // A split would not fail for lack of room on its first device, but put more on the slower ones.
        if offer.task == Task::Generate && self.best_device.as_ref().is_some_and(|link| link.contains('+')) {
            self.offers().iter().for_each(|other| _ = self.unload(other));
        }
        let has_own = serving::device_request(&offer.builder)? != serving::device_request(&self.builder)?;
        let on_best = given!(offer.builder.clone(), device: self.best_device.clone().filter(|_| !has_own));
        loop {
            let mut others = self.offers();
            others.retain(|other| other.is_on_demand && other.loaded().is_some());
            others.sort_by_cached_key(|other| other.last_used());
            let builder = if others.is_empty() { &offer.builder } else { &on_best };
            match self.load(&offer.name, builder) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory && !others.is_empty() => {
                    if !others.iter().any(|other| self.unload(other)) {
                        let (why, fix) =
                            ("models that are in use hold its memory", "Try again when they are done.");
                        return Err(Error::new(error.kind(), error.problem().what(), why, fix));
                    }
                }
                loaded => return loaded,
            }
        }
    }

    fn load(&self, name: &str, builder: &ModelBuilder<AnyModel>) -> surefoot::Result<Loaded> {
        let (model, location) = serving::load(builder)?;
        if self.best_device.is_none() && self.offers().is_empty() {
            model.device().note().into_iter().for_each(&*self.on_note);
        }
        (self.on_note)(&format!(
            "{name}: {}",
            device_line(model.placement(), &format!(", {}", model.sizes()))
        ));
        Loaded::new(model, location)
    }

    fn unload(&self, offer: &Offer) -> bool {
        let is_unloaded = offer.unload_if_idle();
        if is_unloaded {
            (self.on_note)(&format!("{}: unloaded", offer.name));
        }
        is_unloaded
    }

    /// How long a model will stay loaded if no request comes.
    pub fn time_left(&self, offer: &Offer) -> Duration {
        offer.time_left(self.idle)
    }

    /// Unloads a model that came on demand: now, or if it is in use, when it no longer is.
    pub async fn release(self: &Arc<Self>, offer: &Offer) {
        if offer.loaded().is_some() {
            offer.keep_for(Duration::ZERO);
            self.unload_expired().await;
        }
    }

    async fn unload_expired(self: &Arc<Self>) {
        let (turn, models) = (Arc::clone(&self.loading).lock_owned().await, Arc::clone(self));
        let unload = move |_: &_| {
            let (_turn, expired) =
                (turn, models.offers().into_iter().filter(|offer| models.time_left(offer).is_zero()));
            expired.for_each(|offer| _ = models.unload(&offer));
            Ok(())
        };
        let _ = blocking(unload).await;
    }

    pub async fn unload_when_idle(self: Arc<Self>) {
        while self.best_device.is_some() {
            tokio::time::sleep((self.idle / 4).clamp(Duration::from_millis(100), Duration::from_secs(1)))
                .await;
            self.unload_expired().await;
        }
    }
}
