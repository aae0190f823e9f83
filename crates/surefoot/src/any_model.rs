//! A model that is loaded as whatever its files say that it is.

use std::path::Path;

use surefoot_core::Footprint;
use surefoot_devices::Opened;
use surefoot_engine::{Encoder, LoadOptions, Lora, Placement, unicode};
use surefoot_files::{Location, Need};
use surefoot_models::{Files, Task};

use crate::builder::ModelBuilder;
use crate::encoders::{Embedder, Reranker};
use crate::model::Model;
use crate::{Device, PassedOver, Problem, Result, Share};

/// A model of any kind, for a program that learns only from the model's files what it is made for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum AnyModel {
    /// It generates text.
    Generator(Model),
    /// It gives a vector for a text.
    Embedder(Embedder),
    /// It scores how well texts answer a query.
    Reranker(Reranker),
}

impl AnyModel {
    /// Loads a model with the default settings. See [`Model::builder`] for its names.
    pub fn load(name: impl AsRef<Path>) -> Result<Self> {
        Self::builder(name).load()
    }

    /// Starts to load a model.
    pub fn builder(name: impl AsRef<Path>) -> ModelBuilder<Self> {
        ModelBuilder::new(name.as_ref())
    }

    /// What it is made for.
    pub fn task(&self) -> Task {
        match self {
            Self::Generator(_) => Task::Generate,
            Self::Embedder(_) => Task::Embed,
            Self::Reranker(_) => Task::Rerank,
        }
    }

    /// The device that computes it, or that has its head if it is split.
    pub fn device(&self) -> &Device {
        match self {
            Self::Generator(model) => model.device(),
            Self::Embedder(model) => model.device(),
            Self::Reranker(model) => model.device(),
        }
    }

    /// What each of its devices holds, starting with [`device`](Self::device).
    pub fn placement(&self) -> &[Share] {
        &self.placed().shares
    }

    /// The devices that would have been preferred, each with the reason that it is not used.
    pub fn passed_over(&self) -> &[PassedOver] {
        self.opened().passed_over()
    }

    /// All that loading warned of, the devices that were passed over included.
    pub fn warnings(&self) -> &[Problem] {
        &self.placed().warnings
    }

    /// The most tokens of a prompt and its reply together, or of one input to embed or to rank.
    pub fn context(&self) -> usize {
        self.placed().limits.context
    }

    /// The memory that it takes on its devices.
    #[doc(hidden)]
    pub fn footprint(&self) -> Footprint {
        self.placed().footprint
    }

    /// Its sizes in words.
    #[doc(hidden)]
    pub fn sizes(&self) -> String {
        self.placed().sizes()
    }

    pub(crate) fn opened(&self) -> &Opened {
        &self.placed().opened
    }

    fn placed(&self) -> &Placement {
        match self {
            Self::Generator(model) => &model.inner.placement,
            Self::Embedder(model) => &model.inner.placement,
            Self::Reranker(model) => &model.inner.placement,
        }
    }
}

impl ModelBuilder<AnyModel> {
    /// Loads the model for this task, whatever its files say.
    pub fn task(mut self, task: Task) -> Self {
        self.task = Some(task);
        self
    }

    /// Opens the device, finds the model, checks that it fits, and only then downloads it and moves it there.
    pub fn load(self) -> Result<AnyModel> {
        Ok(self.load_located()?.0)
    }

    /// The same, with where its files were found.
    pub(crate) fn load_located(&self) -> Result<(AnyModel, Location)> {
        // A device that is missing is an error before any download.
        let options = self.load_options()?;
        let opened = options.open_device()?;
        let place = |_: &LoadOptions, opened, headers: &Location| self.place_headers(opened, headers);
        self.load_from(opened, |opened, need| {
            options.locate_placed(opened, unicode(&options.name)?, need, &place)
        })
    }

    fn place_headers(&self, opened: Opened, headers: &Location) -> Result<Opened> {
        let task = self.task.map_or_else(|| Task::of(headers), Ok)?;
        let options = self.options_with_adapters_for(task)?;
        match task {
            Task::Generate => options.place_headers(opened, headers),
            _ => Encoder::place_headers(opened, (headers, None), task, &options, self.encoder),
        }
    }

    /// Here an adapter is one more setting that an encoder has no use for, and no fault of the model's.
    fn options_with_adapters_for(&self, task: Task) -> Result<LoadOptions> {
        match self.options.lora {
            Lora::None => self.clone(),
            Lora::Always(_) => self.clone().for_generators("lora"),
            Lora::Choices(_) => self.clone().for_generators("adapters"),
        }
        .options_for(task)
    }

    /// The same, with a device that is open and a model that has been found.
    #[cfg(target_family = "wasm")]
    pub(crate) fn load_onto(self, opened: Opened, location: Location) -> Result<AnyModel> {
        self.load_from(opened, |opened, _| Ok((opened, location.clone()))).map(|(model, _)| model)
    }

    fn load_from(
        &self,
        opened: Opened,
        locate: impl Fn(Opened, Need) -> Result<(Opened, Location)>,
    ) -> Result<(AnyModel, Location)> {
        let need = self.options.need();
        let (opened, task, found) = match self.task {
            Some(task) => (opened, task, None),
            None => {
                let (opened, found) = locate(opened, need)?;
                (opened, Task::of(&found)?, Some(found))
            }
        };
        let options = self.options_with_adapters_for(task)?;
        let (opened, location) = match (task, found) {
            (Task::Generate, Some(found)) => (opened, found),
            (Task::Generate, None) => locate(opened, need)?,
            _ => locate(opened, Need::Embedding)?,
        };
        let encoder =
            |opened| Encoder::place(opened, Files::Disk(location.clone()), task, &options, self.encoder);
        let model = match task {
            Task::Generate => {
                AnyModel::Generator(Model::new(surefoot_engine::load_onto(opened, &location, &options)?))
            }
            Task::Embed => AnyModel::Embedder(Embedder::new(encoder(opened)?)),
            Task::Rerank => AnyModel::Reranker(Reranker::new(encoder(opened)?)),
            _ => return Err(crate::Error::internal("cannot load a model", "no type does its task")),
        };
        Ok((model, location))
    }
}
