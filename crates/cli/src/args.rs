//! Arguments that several commands share. Take them in with `#[command(flatten)]`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use serde::Serialize;
use surefoot::tools::{Recipe, size};
use surefoot::{Options, given};

use crate::settings::{Filler, Table, fill};

/// Where to compute.
#[derive(clap::Args, Clone, Debug)]
pub struct DeviceArgs {
    /// auto, gpu, cpu, cuda:1, vulkan:0, a UUID, a PCI address, a split such as cuda:0+cpu, or a chain such as cuda,cpu [default: auto]
    #[arg(long, env = "SUREFOOT_DEVICE", value_name = "D")]
    pub device: Option<String>,

    /// CPU threads to compute with [default: the cores that this process may use]
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
}

/// How a model uses memory.
#[derive(clap::Args, Clone, Debug)]
pub struct MemoryArgs {
    /// Use at most this much of a device's memory, such as cuda:0=12GB; may be given for several devices
    #[arg(long, value_name = "ID=SIZE", value_parser = memory_limit)]
    pub memory_limit: Vec<(String, u64)>,

    /// The format of the cache's keys and values; q8_0 takes about half the memory [default: f16]
    #[arg(long, value_name = "FORMAT", value_parser = ["f16", "q8_0"], ignore_case = true)]
    pub kv_cache: Option<String>,
}

/// Where guesses at the next tokens come from.
#[derive(clap::Args, Clone, Debug)]
pub struct SpeculationArgs {
    /// Guess tokens ahead from the text itself (lookup), the model's prediction head (mtp) or both, where that saves time [default: auto]
    #[arg(long, value_name = "MODE", value_parser = ["auto", "off", "lookup", "mtp"], ignore_case = true)]
    pub speculate: Option<String>,

    /// A small model with the same vocabulary, to guess tokens ahead with
    #[arg(long, value_name = "MODEL")]
    pub draft: Option<PathBuf>,
}

/// How a vision model sees.
#[derive(clap::Args, Clone, Debug)]
pub struct VisionArgs {
    /// The GGUF file with the model's vision tower [default: the one that is found beside the model]
    #[arg(long, value_name = "FILE")]
    pub mmproj: Option<PathBuf>,

    /// Scale each image to at most this many tokens; fewer are faster, and show less [default: the model's own limit]
    #[arg(long, value_name = "N")]
    pub image_tokens: Option<usize>,

    /// Set no memory aside for the model's vision tower, and refuse images
    #[arg(long, conflicts_with_all = ["mmproj", "image_tokens"])]
    pub no_images: bool,
}

/// The form of the result.
#[derive(clap::Args, Clone, Copy, Debug)]
pub struct JsonArg {
    /// Print one JSON document and nothing else
    #[arg(long)]
    pub json: bool,
}

/// The model that a command loads, and where.
#[derive(clap::Args, Clone, Debug)]
pub struct ModelArgs {
    /// A Hugging Face id (owner/name, owner/name:Q4_K_M), a folder, a .gguf or .safetensors file, ollama:NAME:TAG, or a short name
    pub model: String,

    /// Quantize while loading: f32, f16, bf16, q8_0, q4_0, q4_k_m, q5_k_m or q6_k
    #[arg(long, value_name = "FORMAT")]
    pub quant: Option<Recipe>,

    /// Apply the LoRA adapter in this folder, as PEFT or `finetune` wrote it
    #[arg(long, value_name = "DIR")]
    pub lora: Option<PathBuf>,

    #[command(flatten)]
    pub device: DeviceArgs,

    #[command(flatten)]
    pub memory: MemoryArgs,
}

/// How tokens are drawn, beside the temperature.
#[derive(clap::Args, Clone, Debug, Serialize)]
pub struct DrawArgs {
    /// Keep the K likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K")]
    top_k: Option<u32>,

    /// Keep the likeliest tokens that together have probability P
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,

    /// Keep tokens that are at least P times as likely as the likeliest
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    min_p: Option<f32>,

    /// Make tokens that are already in the prompt or the reply less likely; 1 changes nothing
    #[arg(long, value_name = "R", allow_negative_numbers = true)]
    repeat_penalty: Option<f32>,

    /// Draw the same tokens each time
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

impl DrawArgs {
    /// `options` with these arguments.
    pub fn options(&self, options: Options) -> Options {
        let Self { top_k, top_p, min_p, repeat_penalty, seed } = *self;
        given!(options, top_k: top_k, top_p: top_p, min_p: min_p, repeat_penalty: repeat_penalty, seed: seed)
    }
}

/// All that decides which token comes next.
#[derive(clap::Args, Clone, Debug, Serialize)]
pub struct SamplingArgs {
    /// 0 is greedy
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,

    #[command(flatten)]
    #[serde(flatten)]
    draw: DrawArgs,

    /// Subtract this once from the logit of each token that a reply has
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    pub presence_penalty: Option<f32>,

    /// Subtract this from a token's logit for each time that a reply has it
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    pub frequency_penalty: Option<f32>,
}

impl SamplingArgs {
    /// `options` with these arguments.
    pub fn options(&self, options: Options) -> Options {
        given!(self.draw.options(options), temperature: self.temperature, presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty)
    }

    pub fn fill(&mut self, table: &Table, filler: &mut Filler) {
        fill!(filler, table, self => temperature presence_penalty frequency_penalty);
        fill!(filler, table, self.draw => top_k top_p min_p repeat_penalty seed);
    }
}

/// The settings of a reply that can change within a chat.
#[derive(clap::Args, Clone, Debug, Serialize)]
pub struct ReplyArgs {
    /// Whether the model thinks before it answers, or how hard, as far as its template offers that
    #[arg(long, value_parser = ["on", "off", "low", "medium", "high"])]
    think: Option<String>,

    /// The most tokens in a reply [default: until the model stops or the context is full]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,

    #[command(flatten)]
    #[serde(flatten)]
    pub sampling: SamplingArgs,
}

impl ReplyArgs {
    /// `options` with these arguments.
    pub fn options(&self, options: Options) -> Options {
        let think = self.think.as_ref().map(|word| word != "off");
        let level = self.think.as_ref().filter(|word| !["on", "off"].contains(&word.as_str()));
        given!(self.sampling.options(options), max_tokens: self.max_tokens, think: think, reasoning_effort: level)
    }
}

/// Reads `ID=SIZE`.
fn memory_limit(text: &str) -> Result<(String, u64), String> {
    let (id, bytes) = text.split_once('=').ok_or("give a device and a size, such as cuda:0=12GB")?;
    Ok((id.into(), size(bytes.trim())?))
}
