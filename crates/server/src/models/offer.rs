//! One model that clients may name, and the leases that keep it loaded.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use serde_json::{Map, Value, json};
use surefoot_core::Error;
use surefoot_engine::Encoder;

use super::{Loaded, Task};
use crate::error::{ApiError, Result};
use crate::generate::Generator;
use crate::metrics::Totals;

/// Seconds since 1970.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

pub struct Offer {
    pub name: String,
    /// What the engine takes to find it.
    pub path: String,
    pub task: Task,
    pub is_on_demand: bool,
    /// If it is the model of another offer, with that adapter.
    pub adapter: Option<u32>,
    pub totals: Totals,
    created: u64,
    state: Mutex<State>,
}

struct State {
    loaded: Option<Arc<Loaded>>,
    leases: usize,
    last_used: Instant,
}

impl Offer {
    /// A model that is `loaded` now stays so.
    pub fn new(name: String, path: String, task: Task, loaded: Option<Loaded>) -> Self {
        let is_on_demand = loaded.is_none();
        let state = Mutex::new(State { loaded: loaded.map(Arc::new), leases: 0, last_used: Instant::now() });
        Self {
            name,
            path,
            task,
            is_on_demand,
            adapter: None,
            totals: Totals::default(),
            created: now(),
            state,
        }
    }

    /// The same loaded model under another name, with one of its adapters.
    pub fn with_adapter(&self, name: &str, index: u32) -> Self {
        let offer = Self::new(name.into(), self.path.clone(), self.task, None);
        offer.state().loaded = self.loaded();
        Self { is_on_demand: false, adapter: Some(index), ..offer }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// For a look at the model, which does not count as a use.
    pub fn loaded(&self) -> Option<Arc<Loaded>> {
        self.state().loaded.clone()
    }

    pub fn last_used(&self) -> Instant {
        self.state().last_used
    }

    pub fn install(&self, loaded: Loaded) {
        self.state().loaded = Some(Arc::new(loaded));
    }

    /// Frees a model that came on demand, if it has had no lease for so long. One whose device has failed
    /// stays, so that /health goes on saying so.
    pub fn unload_if_idle(&self, idle: Duration) -> bool {
        let mut state = self.state();
        let is_idle = self.is_on_demand && state.leases == 0 && state.last_used.elapsed() >= idle;
        let loaded = state.loaded.take_if(|loaded| is_idle && loaded.failure().is_none());
        drop(state);
        loaded.is_some()
    }

    pub fn lease(self: &Arc<Self>) -> Option<Lease> {
        let mut state = self.state();
        let loaded = state.loaded.clone()?;
        state.leases += 1;
        Some(Lease(Arc::new(Held { loaded, offer: Arc::clone(self) })))
    }

    /// Its entry in the list of models.
    pub fn json(&self) -> Value {
        let loaded = self.loaded();
        let mut entry = json!({
            "id": self.name,
            "object": "model",
            "created": self.created,
            "owned_by": "surefoot",
            "task": self.task.name(),
            "loaded": loaded.is_some(),
        });
        loaded.iter().flat_map(|loaded| loaded.facts()).for_each(|(name, value)| entry[name] = value);
        entry
    }
}

/// Keeps a model loaded for as long as any clone lives.
#[derive(Clone)]
pub struct Lease(Arc<Held>);

struct Held {
    loaded: Arc<Loaded>,
    offer: Arc<Offer>,
}

impl Drop for Held {
    fn drop(&mut self) {
        let mut state = self.offer.state();
        (state.leases, state.last_used) = (state.leases - 1, Instant::now());
    }
}

impl Lease {
    pub fn name(&self) -> &str {
        &self.0.offer.name
    }

    pub fn totals(&self) -> &Totals {
        &self.0.offer.totals
    }

    /// The fields that say which device computes.
    pub fn provenance(&self) -> Map<String, Value> {
        surefoot_engine::json::provenance(self.0.loaded.opened())
    }

    pub fn generator(&self) -> Result<&Generator> {
        let Loaded::Generator(generator) = &*self.0.loaded else { return Err(replaced()) };
        Ok(generator)
    }

    pub fn encoder(&self) -> Result<&Encoder> {
        let Loaded::Encoder(encoder) = &*self.0.loaded else { return Err(replaced()) };
        Ok(encoder)
    }
}

fn replaced() -> ApiError {
    let why = "a model of another kind has taken the place of its files";
    ApiError::failure(Error::new(
        surefoot_core::ErrorKind::Model,
        "cannot use the model",
        why,
        "Restart the server.",
    ))
}
