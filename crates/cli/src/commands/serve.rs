//! `surefoot serve`.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use surefoot::tools::{Recipe, size};
use surefoot::{AnyModel, Options, Result, given};
use surefoot_server::{Config, Named, Preset, Server};

use crate::args::{DeviceArgs, MemoryArgs, SamplingArgs, SpeculationArgs, VisionArgs};
use crate::settings::{Entry, Filler, Settings, fill};
use crate::{console, interrupt};

/// The default of `--batch`.
pub const BATCH: usize = 64;

/// Serve models to clients of OpenAI, Anthropic and Ollama, with a chat page
#[derive(clap::Args, Clone)]
#[command(
    after_help = "Sampling settings are defaults: a request's own go before them, and the model's after them."
)]
pub struct Serve {
    /// Models to load now, or folders whose models are loaded on demand [default: all that are downloaded, on demand]
    #[arg(value_name = "MODEL")]
    models: Vec<String>,

    /// The address to listen on; 0.0.0.0 opens the server to other machines
    #[arg(long, default_value = "127.0.0.1")]
    host: String,

    /// 0 takes any free port
    #[arg(long, default_value_t = 8080)]
    port: u16,

    /// The bearer token that clients must send. The variable keeps it out of the list of processes
    #[arg(long, env = "SUREFOOT_API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<String>,

    /// Let pages from this origin call the server, or any with *; may be given several times
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,

    /// Answer to this name too, as behind a proxy; may be given several times
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,

    /// The most tokens of a prompt and its reply together [default: the model's own, or the most that fits]
    #[arg(long, value_name = "N")]
    context: Option<usize>,

    /// The most replies that a model computes together
    #[arg(long, default_value_t = BATCH, value_name = "N")]
    batch: usize,

    /// Tokens in a model's cache, for all its replies together [default: one context, or 4096 for each of --batch if that is more and memory allows]
    #[arg(long, value_name = "N")]
    cache: Option<usize>,

    /// Host memory for prefixes that leave the cache, such as 8GB; 0 keeps none [default: a quarter of what is free]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    host_cache: Option<u64>,

    /// Keep prefixes in this folder too, so that they outlast a restart. They hold what users wrote
    #[arg(long, value_name = "DIR")]
    prompt_cache: Option<PathBuf>,

    /// The most that the folder may hold [default: 20GB]
    #[arg(long, value_name = "SIZE", value_parser = size, requires = "prompt_cache")]
    prompt_cache_size: Option<u64>,

    /// The most replies that may be running or waiting; more get status 429
    #[arg(long, default_value = "512", value_name = "N")]
    queue: NonZeroUsize,

    /// Unload a model that came on demand when it has had no request for this long
    #[arg(long, default_value_t = 300, value_name = "SECONDS")]
    idle: u64,

    /// Drop a client that sends or reads nothing for this long
    #[arg(long, default_value = "30", value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..=86_400))]
    client_timeout: u64,

    /// A Jinja template to use in place of each model's own
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,

    /// Quantize while loading: f32, f16, bf16, q8_0, q4_0, q4_k_m, q5_k_m or q6_k
    #[arg(long, value_name = "FORMAT")]
    quant: Option<Recipe>,

    /// Offer a model with this LoRA adapter too, under NAME or else the folder's name; may be given several times.
    /// @MODEL is needed only if several models generate, and the adapter names none of them as its base
    #[arg(long, value_name = "[NAME=]DIR[@MODEL]")]
    lora: Vec<String>,

    /// Cut a text that is too long to embed or rank, unless its request forbids that. No prompt is ever cut
    #[arg(long)]
    truncate: bool,

    #[command(flatten)]
    sampling: SamplingArgs,

    #[command(flatten)]
    speculation: SpeculationArgs,

    #[command(flatten)]
    vision: VisionArgs,

    #[command(flatten)]
    device: DeviceArgs,

    #[command(flatten)]
    memory: MemoryArgs,
}

impl Serve {
    fn preset(&self, system: Option<String>) -> Preset {
        let builder = self.memory.configure(self.device.configure(AnyModel::builder("")));
        let builder = self.vision.configure(self.speculation.configure(builder));
        let load = given!(
            builder.batch_size(self.batch).roomy_cache(),
            cache_tokens: self.cache,
            host_cache: self.host_cache,
            prompt_cache: &self.prompt_cache,
            prompt_cache_size: self.prompt_cache_size,
            context: self.context,
            quant: self.quant.map(Recipe::name),
            chat_template: &self.chat_template,
        );
        Preset { load, options: self.sampling.options(Options::new()), system }
    }

    /// These arguments, with the defaults of one of the `settings`' entries for those that are left out.
    fn named(&self, settings: &Settings, entry: &Entry) -> Named {
        let (mut own, mut filler, mut system, table) = (self.clone(), Filler::default(), None, &entry.table);
        fill!(filler, table, own.device => device);
        filler.fill_with("quant", &mut own.quant, table.quant());
        fill!(filler, table, own.memory => kv_cache);
        fill!(filler, table, own => context);
        filler.fill("system", &mut system, &table.system);
        own.sampling.fill(table, &mut filler);
        let is_served = |name: &String| {
            settings.resolve(name).is_ok_and(|it| it.1.is_some_and(|it| it.name == entry.name))
        };
        if self.models.is_empty() || self.models.iter().any(is_served) {
            settings.announce(entry, &filler);
        }
        Named { name: entry.name.clone(), model: entry.model.clone(), preset: own.preset(system) }
    }

    pub fn run(self) -> Result<()> {
        let settings = Settings::read()?;
        let server = Server::open(Config {
            preset: self.preset(None),
            named: settings.entries.iter().map(|entry| self.named(&settings, entry)).collect(),
            models: self.models,
            adapters: self.lora,
            truncate: self.truncate,
            host: self.host,
            port: self.port,
            api_key: self.api_key,
            allow_origin: self.allow_origin,
            allow_host: self.allow_host,
            queue: self.queue.get(),
            idle: Duration::from_secs(self.idle),
            client_timeout: Duration::from_secs(self.client_timeout),
            on_note: Arc::new(|line| console::note(line)),
        })?;
        interrupt::on_sigterm(server.stopper());
        let address = server.address();
        console::eprintln(&format!("listening on http://{address} (OpenAI clients: http://{address}/v1)"));
        server.run();
        Ok(())
    }
}
