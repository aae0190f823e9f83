//! How a model is loaded, and how its files are found.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread;

use surefoot_core::{Error, ErrorKind, Result, setting};
use surefoot_devices::{Opened, Request};
use surefoot_files::{Download, Fetch, Images, Location, Need};
use surefoot_models::{Adapter, Adapters, Checkpoint};

use crate::sizing::Sizing;
use crate::upload::Report;

/// How far a download, or the move of weights to the device, has come.
#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    download: Option<&'a str>,
    done: u64,
    total: u64,
}

impl Progress<'_> {
    /// The file that is being downloaded. `None` while weights move to the device.
    pub fn download(&self) -> Option<&str> {
        self.download
    }

    /// Bytes so far.
    pub fn done(&self) -> u64 {
        self.done
    }

    /// Bytes in all.
    pub fn total(&self) -> u64 {
        self.total
    }
}

/// Is told of progress, from any thread.
pub type OnProgress = Arc<dyn Fn(Progress<'_>) + Send + Sync>;

/// What a model must be able to do with text. Loading fails early if it cannot.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Text {
    /// Nothing: no tokenizer is read.
    None,
    /// Tokenize. A chat template that is missing or damaged is an error only when it is used.
    #[default]
    Tokenizer,
    /// Chat, with the template in this file or else with its own.
    #[cfg(feature = "templates")]
    Chat(Option<PathBuf>),
}

/// The folders of a model's LoRA adapters.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Lora {
    /// None but the one in its own folder, if there is one.
    #[default]
    None,
    /// This one applies to all work.
    Always(PathBuf),
    /// Each reply names one of these by its index, or none.
    Choices(Vec<PathBuf>),
}

impl Lora {
    /// Reads the adapters, and joins them to the model.
    pub(crate) fn adapt(&self, checkpoint: Checkpoint) -> Result<Checkpoint> {
        let open = |folder: &PathBuf| Adapter::open(folder, &checkpoint);
        let adapters = match self {
            Self::None => Adapters::None,
            Self::Always(folder) => Adapters::Always(open(folder)?),
            Self::Choices(folders) => Adapters::Choices(folders.iter().map(open).collect::<Result<_>>()?),
        };
        Ok(checkpoint.with_adapters(adapters))
    }

    /// For a model that embeds or reranks.
    pub(crate) fn require_none(&self) -> Result<()> {
        let what = "cannot use an adapter with this model";
        let why = format!("only models that generate take {}", setting("lora"));
        let fix = "Name the adapter's folder as the model, which finds its base by itself.";
        if *self == Self::None { Ok(()) } else { Err(Error::new(ErrorKind::Model, what, why, fix)) }
    }
}

/// Where drafts may come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Speculate {
    /// The sequence's own text, and the small model if one is named, or else the prediction head if there is one.
    Auto,
    /// Nowhere.
    #[default]
    Off,
    /// The text alone.
    Lookup,
    /// The head alone.
    Mtp,
}

impl FromStr for Speculate {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let modes = [("auto", Self::Auto), ("off", Self::Off), ("lookup", Self::Lookup), ("mtp", Self::Mtp)];
        modes.into_iter().find(|mode| mode.0.eq_ignore_ascii_case(name)).map(|mode| mode.1).ok_or_else(|| {
            let (what, fix) = (format!("cannot use {}", setting("speculate")), "Leave it out for auto.");
            Error::mismatch(ErrorKind::Usage, what, "auto, off, lookup or mtp", name, fix)
        })
    }
}

/// How to load a model.
#[derive(Clone, Default)]
pub struct LoadOptions {
    /// The name by which the model was asked for. One of Ollama's brings generation defaults.
    pub name: PathBuf,
    /// A device request; by default the current one.
    pub device: Option<String>,
    /// CPU threads; by default the cores that this process may use.
    pub threads: Option<usize>,
    /// The most bytes that it may take of some devices, by their ids as they were typed.
    pub memory_limits: Vec<(String, u64)>,
    /// What decides the memory that it takes.
    pub sizing: Sizing,
    /// Its adapters.
    pub lora: Lora,
    /// The name of a small model to draft with.
    pub draft: Option<PathBuf>,
    /// Whether it is to see images.
    pub images: Images,
    /// The file with its vision tower, unless that is to be found.
    pub mmproj: Option<PathBuf>,
    /// The most tokens of an image, in place of the model's own limit.
    pub image_tokens: Option<usize>,
    /// Where its prefixes are kept beyond the device.
    #[cfg(not(target_family = "wasm"))]
    pub prompt_cache: crate::prompt_cache::CacheOptions,
    /// What it must be able to do with text.
    pub text: Text,
    /// Is told how the download and the upload go.
    pub progress: Option<OnProgress>,
    /// Stops the work when it is set.
    pub cancel: Option<Arc<AtomicBool>>,
}

impl LoadOptions {
    /// The device request, or the current one.
    pub fn request(&self) -> Result<Request> {
        self.device.as_deref().map_or_else(Request::current, str::parse)
    }

    /// Opens the first working device of the request.
    pub fn open_device(&self) -> Result<Opened> {
        surefoot_devices::select_within(&self.request()?, self.checked_threads()?, &self.memory_limits)
    }

    pub(crate) fn checked_threads(&self) -> Result<Option<usize>> {
        if self.threads == Some(0) {
            let why = "the thread count is 0";
            return Err(Error::new(ErrorKind::Usage, "cannot compute", why, "Give 1 or more."));
        }
        Ok(self.threads)
    }

    /// Finds or downloads what is needed of a model.
    pub fn locate(&self, name: &str, need: Need) -> Result<Location> {
        self.fetching(need, |fetch| surefoot_models::locate(name, fetch))
    }

    /// If `location` holds an adapter alone, finds or downloads what is needed of its base model.
    pub(crate) fn base_model(&self, location: &Location, need: Need) -> Result<Option<Location>> {
        self.fetching(need, |fetch| surefoot_models::base_model(location, fetch))
    }

    /// The model at `location` and these options; or, for an adapter alone, its base model and options that
    /// apply the adapter.
    pub fn resolve(&self, location: &Location, need: Need) -> Result<(Location, Self)> {
        self.resolved(location, self.base_model(location, need)?)
    }

    pub(crate) fn resolved(&self, location: &Location, base: Option<Location>) -> Result<(Location, Self)> {
        match base {
            None => Ok((location.clone(), self.clone())),
            Some(base) => Ok((base, self.with_adapter(location)?)),
        }
    }

    /// These options, for the base model of the adapter at `location`.
    pub(crate) fn with_adapter(&self, location: &Location) -> Result<Self> {
        if self.lora != Lora::None {
            return Err(surefoot_models::two_adapters(location));
        }
        Ok(Self { lora: Lora::Always(location.folder().to_owned()), ..self.clone() })
    }

    /// The files that a model that generates is loaded from.
    pub fn need(&self) -> Need {
        if self.text == Text::None { Need::Weights } else { Need::Everything }
    }

    pub(crate) fn fetching<T>(&self, need: Need, work: impl FnOnce(&Fetch) -> T) -> T {
        let report = |Download { file, done, total }: Download<'_>| self.report(Some(file), done, total);
        let images = if self.mmproj.is_some() { Images::Off } else { self.images };
        work(&Fetch { images, progress: Some(&report), cancel: self.cancel.as_deref(), ..Fetch::new(need) })
    }

    fn report(&self, download: Option<&str>, done: u64, total: u64) {
        if let Some(progress) = &self.progress {
            progress(Progress { download, done, total });
        }
    }

    /// Tells of the upload's progress, and fails if the caller wants it to stop.
    pub fn report_upload(&self, done: u64, total: u64) -> Result<()> {
        self.report(None, done, total);
        if self.cancel.as_ref().is_some_and(|cancel| cancel.load(Relaxed)) {
            let (what, why) = ("the model was not loaded", "loading was cancelled");
            return Err(Error::new(ErrorKind::Cancelled, what, why, "Load it again."));
        }
        Ok(())
    }

    /// A tokenizer takes about as long to load as small weights do, so another thread `read`s it meanwhile.
    /// `work` is given what to report its upload to, which fails once the reading has.
    pub(crate) fn beside_tokenizer<T: Send + Sync, U>(
        &self,
        read: impl Fn() -> Result<T> + Sync,
        work: impl FnOnce(Report<'_>) -> Result<U>,
    ) -> Result<(T, U)> {
        let tokenizer = OnceLock::new();
        let result = thread::scope(|scope| {
            let builder = thread::Builder::new().name("surefoot-tokenizer".into());
            let _ = builder.spawn_scoped(scope, || tokenizer.get_or_init(&read));
            work(&|done, total| match tokenizer.get() {
                Some(Err(error)) => Err(error.clone()),
                _ => self.report_upload(done, total),
            })
        })?;
        Ok((tokenizer.into_inner().unwrap_or_else(read)?, result))
    }

    /// Keeps the host's prompt cache within what a limit on the CPU leaves, once `shares` are on `opened`.
    #[cfg(not(target_family = "wasm"))]
    pub(crate) fn confine_host_cache(&self, opened: &Opened, shares: &[crate::Share]) -> Result<()> {
        let is_limited = self.memory_limits.iter().any(|(id, _)| id.trim().eq_ignore_ascii_case("cpu"));
        let Some(cache) = self.prompt_cache.host.as_ref().filter(|_| is_limited) else { return Ok(()) };
        let taken = shares.iter().find(|share| share.id == "cpu").map_or(0, |share| share.memory);
        opened.host_memory().map_or(Ok(()), |memory| cache.confine(memory.free.saturating_sub(taken)))
    }

    /// How many threads move weights.
    pub fn upload_threads(&self) -> usize {
        self.threads.unwrap_or_else(surefoot_devices::default_threads)
    }
}
