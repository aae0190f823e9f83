//! One model that clients may name, and the leases that keep it loaded.

use std::borrow::Cow;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use axum::http::StatusCode;
use serde_json::{Map, Value};
use surefoot::devices::json::provenance;
use surefoot::serving::{ChatSummary, Location, Summary};
use surefoot::{
    AnyModel, Embedder, Error, ErrorKind, Message, Model, ModelBuilder, Options, Problem, Reranker, Stream,
    Task, given, serving, setting,
};

use super::driver::{Driver, Job, Updates};
use crate::config::Preset;
use crate::error::{ApiError, Result, quoted};
use crate::metrics::Totals;
use crate::queue::Places;

/// Seconds since 1970.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

pub struct Offer {
    pub name: String,
    /// What finds it and loads it.
    pub builder: ModelBuilder<AnyModel>,
    /// Where it is, and then the other files and folders that its settings name.
    pub paths: Vec<PathBuf>,
    pub task: Task,
    pub is_on_demand: bool,
    /// If it is the model of another offer, with that adapter.
    pub adapter: Option<u32>,
    pub totals: Arc<Totals>,
    pub created: u64,
    preset: Preset,
    summary: OnceLock<Summary>,
    chat_summary: OnceLock<Option<ChatSummary>>,
    blindness: OnceLock<Option<Problem>>,
    state: Mutex<State>,
}

pub struct Loaded {
    pub model: AnyModel,
    location: Location,
    /// Only for a model that generates.
    driver: Option<Driver>,
}

impl Loaded {
    pub fn new(model: AnyModel, location: Location) -> surefoot::Result<Self> {
        Ok(Self {
            driver: (model.task() == Task::Generate).then(Driver::start).transpose()?,
            model,
            location,
        })
    }
}

struct State {
    loaded: Option<Arc<Loaded>>,
    leases: usize,
    last_used: Instant,
    /// How long a client has asked it to stay after a request.
    keep_alive: Option<Duration>,
}

impl Offer {
    /// A model that is `loaded` now stays so.
    pub fn new(
        name: String,
        builder: ModelBuilder<AnyModel>,
        task: Task,
        preset: &Preset,
        loaded: Option<Loaded>,
    ) -> Self {
        let is_on_demand = loaded.is_none();
        let found = loaded.as_ref().map(|it| it.location.path().to_owned());
        let paths = found.into_iter().chain(serving::paths(&builder)).collect();
        let state =
            State { loaded: loaded.map(Arc::new), leases: 0, last_used: Instant::now(), keep_alive: None };
        Self {
            name,
            builder,
            paths,
            task,
            is_on_demand,
            adapter: None,
            totals: Arc::default(),
            created: now(),
            preset: preset.clone(),
            summary: OnceLock::new(),
            chat_summary: OnceLock::new(),
            blindness: OnceLock::new(),
            state: Mutex::new(state),
        }
    }

    /// The same loaded model under another name, with one of its adapters.
    pub fn with_adapter(&self, name: &str, index: u32) -> Self {
        let offer = Self::new(name.into(), self.builder.clone(), self.task, &self.preset, None);
        offer.state().loaded = self.state().loaded.clone();
        Self { is_on_demand: false, adapter: Some(index), paths: self.paths.clone(), ..offer }
    }

    /// Refuses a request for another task than its own.
    pub fn require(&self, task: Task) -> Result<()> {
        if self.task == task {
            return Ok(());
        }
        let (name, own, asked) = (quoted(&self.name), self.task.name(), task.name());
        Err(ApiError::invalid("model", format!("is {name}, which is made to {own} and cannot {asked}")))
    }

    /// Refuses a chat, unless `model`, which is its own, has a template for one.
    pub fn require_template(&self, model: &Model) -> Result<()> {
        if serving::has_template(model, self.adapter) {
            return Ok(());
        }
        let message = format!(
            "{} has no chat template. Choose another model, or continue plain text with /v1/completions. \
             Starting the server with {} gives it one.",
            quoted(&self.name),
            setting("chat_template").to("FILE")
        );
        Err(ApiError::new(StatusCode::BAD_REQUEST, "no_chat_template", message).about("model"))
    }

    /// Refuses the image that the parameter `param` gives, unless it sees images.
    pub fn require_sight(&self, param: &str) -> Result<()> {
        let Some(problem) = self.blindness().map_err(ApiError::failure)? else { return Ok(()) };
        let (name, why, fix) = (quoted(&self.name), problem.why(), problem.fix().trim_end_matches('.'));
        Err(ApiError::unsupported(param, format!("gives an image to {name}, but {why}. {fix}")))
    }

    /// Why a model that generates sees no images, if it does not. The first call may read its headers.
    pub fn blindness(&self) -> surefoot::Result<Option<Problem>> {
        match self.loaded() {
            Some(AnyModel::Generator(model)) => Ok(serving::blindness(&model)),
            _ => once(&self.blindness, || serving::blindness_at(&self.builder, &self.location()?)).cloned(),
        }
    }

    /// What its headers say. The first call reads them.
    pub fn summary(&self) -> surefoot::Result<&Summary> {
        once(&self.summary, || serving::summary(&self.builder, &self.location()?))
    }

    /// `None` if it has no chat template. The first call may read its tokenizer.
    pub fn chat_summary(&self) -> surefoot::Result<Option<&ChatSummary>> {
        let read = || match self.loaded() {
            Some(AnyModel::Generator(model)) => ChatSummary::of(&model, self.adapter),
            None if self.task == Task::Generate => ChatSummary::read(&self.builder, &self.location()?),
            _ => Ok(None),
        };
        once(&self.chat_summary, read).map(Option::as_ref)
    }

    /// A model that is not loaded is named by its path or is Ollama's, so this never asks the Hub.
    fn location(&self) -> surefoot::Result<Location> {
        let known = self.state().loaded.as_ref().map(|loaded| loaded.location.clone());
        known.map_or_else(|| serving::locate(&self.builder), Ok)
    }

    /// What every request for a reply starts from.
    pub fn options(&self) -> Options {
        given!(self.preset.options.clone().default_temperature(1.0), adapter: self.adapter)
    }

    /// `messages`, after the model's own system message if they start with none.
    pub fn instructed<'a>(&self, messages: &'a [Message]) -> Cow<'a, [Message]> {
        let has_own = messages.first().is_some_and(|first| ["system", "developer"].contains(&first.role()));
        let system = self.preset.system.as_ref().filter(|_| !has_own);
        system.map_or(messages.into(), |text| [&[Message::system(text)], messages].concat().into())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// For a look at the model, which does not count as a use.
    pub fn loaded(&self) -> Option<AnyModel> {
        self.state().loaded.as_ref().map(|loaded| loaded.model.clone())
    }

    pub fn last_used(&self) -> Instant {
        self.state().last_used
    }

    pub fn install(&self, loaded: Loaded) {
        self.state().loaded = Some(Arc::new(loaded));
    }

    /// Until it is next unloaded, it stays this long after a request, in place of the server's usual time.
    pub fn keep_for(&self, time: Duration) {
        self.state().keep_alive = Some(time);
    }

    /// How long it will stay loaded if no request comes, where the `usual` time is the server's.
    pub fn time_left(&self, usual: Duration) -> Duration {
        let state = self.state();
        let idle = if state.leases == 0 { state.last_used.elapsed() } else { Duration::ZERO };
        if self.is_on_demand { state.keep_alive.unwrap_or(usual).saturating_sub(idle) } else { Duration::MAX }
    }

    /// Frees a model that came on demand, if it has no lease. One whose device has failed stays, so that /health
    /// goes on saying so.
    pub fn unload_if_idle(&self) -> bool {
        let mut state = self.state();
        let is_idle = self.is_on_demand && state.leases == 0;
        let loaded = state.loaded.take_if(|loaded| is_idle && serving::failure(&loaded.model).is_none());
        state.keep_alive.take_if(|_| loaded.is_some());
        drop(state);
        loaded.is_some()
    }

    pub fn lease(self: &Arc<Self>) -> Option<Lease> {
        let mut state = self.state();
        let loaded = state.loaded.clone()?;
        state.leases += 1;
        Some(Lease(Arc::new(Held { loaded, offer: Arc::clone(self) })))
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

    pub fn offer(&self) -> &Arc<Offer> {
        &self.0.offer
    }

    pub fn model(&self) -> &AnyModel {
        &self.0.loaded.model
    }

    pub fn totals(&self) -> &Totals {
        &self.0.offer.totals
    }

    /// The fields that say which devices compute.
    pub fn provenance(&self) -> Map<String, Value> {
        provenance(self.model().device(), self.model().placement())
    }

    pub fn generator(&self) -> Result<&Model> {
        if let AnyModel::Generator(model) = &self.0.loaded.model { Ok(model) } else { Err(replaced()) }
    }

    pub fn embedder(&self) -> Result<&Embedder> {
        if let AnyModel::Embedder(model) = &self.0.loaded.model { Ok(model) } else { Err(replaced()) }
    }

    pub fn reranker(&self) -> Result<&Reranker> {
        if let AnyModel::Reranker(model) = &self.0.loaded.model { Ok(model) } else { Err(replaced()) }
    }

    /// Computes `replies` beside all others of the model. The lease and the places are held until they end.
    pub fn run(self, replies: Vec<Stream>, places: Places, is_streamed: bool) -> Result<Updates> {
        let driver = self.0.loaded.driver.as_ref().ok_or_else(replaced)?;
        let (model, totals) = (self.generator()?.clone(), Arc::clone(&self.0.offer.totals));
        let replies = replies.into_iter().enumerate().collect();
        Ok(driver.run(Job { replies, model, totals, _held: Box::new((self.clone(), places)), is_streamed }))
    }
}

fn replaced() -> ApiError {
    let why = "a model of another kind has taken the place of its files";
    ApiError::failure(Error::new(ErrorKind::Model, "cannot use the model", why, "Restart the server."))
}

/// A failure is not kept, since the files may come back.
fn once<T>(cell: &OnceLock<T>, read: impl FnOnce() -> surefoot::Result<T>) -> surefoot::Result<&T> {
    cell.get().map_or_else(|| read().map(|value| cell.get_or_init(|| value)), Ok)
}
