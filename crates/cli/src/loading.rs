//! Loads the model that a command names, and says where it runs.

use surefoot::tools::{Bytes, Recipe};
use surefoot::{Device, Model, ModelBuilder, Result, given};

use crate::args::{DeviceArgs, MemoryArgs, ModelArgs, SpeculationArgs, VisionArgs};
use crate::settings::{Filler, Settings, Table, fill};
use crate::{console, progress};

impl DeviceArgs {
    /// `builder` with these arguments, and with a progress bar for as long as it lives.
    pub fn configure<M>(&self, builder: ModelBuilder<M>) -> ModelBuilder<M> {
        given!(builder, device: &self.device, threads: self.threads.map(usize::from))
            .on_progress(progress::loading())
    }
}

impl MemoryArgs {
    /// `builder` with these arguments.
    pub fn configure<M>(&self, builder: ModelBuilder<M>) -> ModelBuilder<M> {
        let builder = given!(builder, kv_cache: &self.kv_cache);
        self.memory_limit.iter().fold(builder, |builder, (id, bytes)| builder.memory_limit(id, *bytes))
    }
}

impl SpeculationArgs {
    /// `builder` with these arguments.
    pub fn configure<M>(&self, builder: ModelBuilder<M>) -> ModelBuilder<M> {
        given!(builder.speculates(true), speculate: &self.speculate, draft: &self.draft)
    }
}

impl VisionArgs {
    /// `builder` with these arguments. A file or a limit demands a model that sees.
    pub fn configure<M>(&self, builder: ModelBuilder<M>) -> ModelBuilder<M> {
        given!(builder, images: self.no_images.then_some(false), mmproj: &self.mmproj, image_tokens: self.image_tokens)
    }
}

impl ModelArgs {
    /// Completes the model's name, and takes its defaults from the user's settings. `more` takes those of one command.
    pub fn settle(&mut self, more: impl FnOnce(&Table, &mut Filler, &mut MemoryArgs)) -> Result<()> {
        Settings::read()?.apply(&mut self.model, |table, filler| {
            fill!(filler, table, self.device => device);
            filler.fill_with("quant", &mut self.quant, table.quant());
            more(table, filler, &mut self.memory);
        })
    }

    /// See [`DeviceArgs::configure`].
    pub fn configure<M>(&self, builder: ModelBuilder<M>) -> ModelBuilder<M> {
        let builder = self.memory.configure(self.device.configure(builder));
        given!(builder, quant: self.quant.map(Recipe::name), lora: &self.lora)
    }

    /// A builder of the model, with the memory for one reply and no more.
    pub fn generator(&self, context: Option<usize>) -> ModelBuilder {
        let builder = given!(self.configure(Model::builder(&self.model)), context: context);
        builder.batch_size(1).scored_rows(0).checkpoints(false).speculates(false)
    }
}

/// Loads a model that generates, and says where it runs.
pub fn load(builder: ModelBuilder) -> Result<Model> {
    let model = builder.load()?;
    console::announce_model(model.device(), model.placement(), &format!(", {}", model.sizes()));
    Ok(model)
}

/// Says where a model that embeds or reranks runs.
pub fn announce_encoder(device: &Device, weight_bytes: u64, max_tokens: usize) {
    let weights = Bytes(weight_bytes);
    console::announce(device, &format!(", weights {weights}, texts of up to {max_tokens} tokens"));
}
