//! A model of either kind on its device.

use std::fmt;

use serde_json::{Map, Value, json};
use surefoot_core::{Bytes, Error, Footprint, Result};
use surefoot_devices::Opened;
use surefoot_engine::scheduler::Activity;
use surefoot_engine::{Encoder, EncoderSizing, LoadOptions};
use surefoot_models::{Files, Need};

use super::Task;
use crate::generate::Generator;

pub enum Loaded {
    Generator(Generator),
    Encoder(Box<Encoder>),
}

impl Loaded {
    pub fn new(path: &str, options: &LoadOptions) -> Result<Self> {
        let opened = options.open_device()?;
        let location = options.locate(path, Need::Everything)?;
        let task = Task::of(&location)?;
        if task == Task::Generate {
            return Generator::new(surefoot_engine::load_onto(opened, &location, options)?)
                .map(Self::Generator);
        }
        let sizing = EncoderSizing { quant: options.sizing.quant, ..EncoderSizing::default() };
        let files = Files::Disk(options.locate(path, Need::Embedding)?);
        Ok(Self::Encoder(Box::new(Encoder::place(opened, files, task, options, sizing)?)))
    }

    pub fn task(&self) -> Task {
        match self {
            Self::Generator(_) => Task::Generate,
            Self::Encoder(encoder) => encoder.task(),
        }
    }

    pub fn opened(&self) -> &Opened {
        match self {
            Self::Generator(generator) => generator.model.device(),
            Self::Encoder(encoder) => encoder.device(),
        }
    }

    pub fn footprint(&self) -> Footprint {
        match self {
            Self::Generator(generator) => generator.model.footprint(),
            Self::Encoder(encoder) => encoder.footprint(),
        }
    }

    fn context(&self) -> usize {
        match self {
            Self::Generator(generator) => generator.model.context(),
            Self::Encoder(encoder) => encoder.max_tokens(),
        }
    }

    /// Why its device cannot be used any more.
    pub fn failure(&self) -> Option<Error> {
        match self {
            Self::Generator(generator) => generator.model.activity().failure,
            Self::Encoder(encoder) => encoder.failure(),
        }
    }

    pub fn activity(&self) -> Option<Activity> {
        let Self::Generator(generator) = self else { return None };
        Some(generator.model.activity())
    }

    /// What the list of models says of it.
    pub fn facts(&self) -> Map<String, Value> {
        let (Footprint { weights, cache, .. }, memory) = (self.footprint(), self.opened().memory());
        let (total, free) = memory.map(|memory| (memory.total, memory.free)).unzip();
        let mut facts = surefoot_engine::json::provenance(self.opened());
        facts.insert("context".into(), json!(self.context()));
        facts.insert(
            "memory".into(),
            json!({ "weights": weights, "cache": cache, "total": total, "free": free }),
        );
        facts
    }
}

impl fmt::Display for Loaded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (device, Footprint { weights, cache, .. }) =
            (self.opened().backend().describe(), self.footprint());
        write!(f, "device: {} ({}, {}), weights {}", device.id, device.name, device.kernels, Bytes(weights))?;
        write!(f, ", context {}", self.context())?;
        if cache > 0 { write!(f, " (cache {})", Bytes(cache)) } else { Ok(()) }
    }
}
