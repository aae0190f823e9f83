//! Loads the model that a command names, and says where it runs.

use std::sync::Arc;

use serde_json::Value;
use surefoot_core::{Bytes, Result};
use surefoot_devices::Opened;
use surefoot_engine::{LoadOptions, Lora, Model, Progress, Sizing, Stage, Text};

use crate::args::{DeviceArgs, ModelArgs};
use crate::progress::Bar;
use crate::{console, json};

impl DeviceArgs {
    /// Options that show a progress bar for as long as they live.
    pub fn options(&self, sizing: Sizing, text: Text) -> LoadOptions {
        let bar = Bar::bytes();
        let show = move |Progress { stage, done, total }: Progress<'_>| match stage {
            _ if done == total => bar.hide(),
            Stage::Download(file) => bar.set(&format!("downloading {file}"), done, total),
            Stage::Upload => bar.set("loading", done, total),
        };
        LoadOptions {
            device: self.device.clone(),
            threads: self.threads.map(usize::from),
            sizing,
            text,
            progress: Some(Arc::new(show)),
            ..LoadOptions::default()
        }
    }
}

impl ModelArgs {
    /// See [`DeviceArgs::options`].
    pub fn options(&self, sizing: Sizing, text: Text) -> LoadOptions {
        let lora = self.lora.clone().map_or(Lora::None, Lora::Always);
        LoadOptions { lora, ..self.device.options(Sizing { quant: self.quant, ..sizing }, text) }
    }

    pub fn load(&self, sizing: Sizing, text: Text) -> Result<Arc<Model>> {
        let model = surefoot_engine::load(&self.model, &self.options(sizing, text))?;
        let memory = model.footprint();
        announce(
            model.device(),
            &format!(
                ", weights {}, context {} (cache {})",
                Bytes(memory.weights),
                model.context(),
                Bytes(memory.cache)
            ),
        );
        Ok(model)
    }
}

/// Prints the device line, with `more` at its end.
pub fn announce(opened: &Opened, more: &str) {
    opened.note().into_iter().for_each(console::note);
    let device = opened.backend().describe();
    console::note(format!("device: {} ({}, {}){more}", device.id, device.name, device.kernels));
}

/// Prints `document` with the device that made it, and those that were passed over.
pub fn print_json(opened: &Opened, document: Value) -> Result<()> {
    json::print(&with_device(opened, document))
}

pub fn with_device(opened: &Opened, mut document: Value) -> Value {
    surefoot_engine::json::provenance(opened).into_iter().for_each(|(name, value)| document[name] = value);
    document
}
