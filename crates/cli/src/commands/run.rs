//! `surefoot run`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde_json::json;
use surefoot::tools::read_text;
use surefoot::{
    Error, ErrorKind, ExpertCacheCounts, Image, Message, Model, Options, Prompt, Reply, Result, given,
};

use crate::args::{JsonArg, ModelArgs, SamplingArgs, SpeculationArgs, VisionArgs};
use crate::{chat, json, loading, piped, reply};

/// Stream a reply to a prompt, or chat on a terminal
#[derive(clap::Args)]
#[command(
    after_help = "Sampling settings that are left out come from the model's files, and are otherwise greedy."
)]
pub struct Run {
    #[command(flatten)]
    model: ModelArgs,

    /// What to reply to. Piped text is the prompt, or follows this. With neither, chat
    prompt: Option<String>,

    /// A PNG, JPEG, WebP or GIF file to show before the prompt; may be given several times
    #[arg(long, value_name = "FILE", conflicts_with_all = ["raw", "no_images"])]
    image: Vec<PathBuf>,

    /// The system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,

    /// Continue the prompt as it is, with no chat template
    #[arg(long, conflicts_with_all = ["system", "think", "chat_template"])]
    raw: bool,

    /// A Jinja template to use in place of the model's own
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,

    /// Whether the model thinks before it answers, or how hard, as far as its template offers that
    #[arg(long, value_parser = ["on", "off", "low", "medium", "high"])]
    think: Option<String>,

    /// The most tokens in a reply [default: until the model stops or the context is full]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,

    /// The most tokens of prompt and reply together [default: the least of the model's, 32768 and what fits]
    #[arg(long, value_name = "N")]
    context: Option<usize>,

    /// End the reply before this text; may be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,

    /// Reply with JSON that fits this JSON Schema: a file, or the schema itself if it starts with {
    #[arg(long, value_name = "SCHEMA")]
    json_schema: Option<String>,

    /// 0 is greedy
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,

    #[command(flatten)]
    sampling: SamplingArgs,

    /// Subtract this once from the logit of each token that the reply has
    #[arg(long, value_name = "X", default_value_t = 0.0, allow_negative_numbers = true)]
    presence_penalty: f32,

    /// Subtract this from a token's logit for each time that the reply has it
    #[arg(long, value_name = "X", default_value_t = 0.0, allow_negative_numbers = true)]
    frequency_penalty: f32,

    #[command(flatten)]
    speculation: SpeculationArgs,

    #[command(flatten)]
    vision: VisionArgs,

    #[command(flatten)]
    json: JsonArg,
}

impl Run {
    pub fn run(self) -> Result<()> {
        let options = self.options()?;
        options.check()?;
        let images = self.image.iter().map(Image::open).collect::<Result<Vec<_>>>()?;
        let prompt = self.read_prompt()?;

        let started = Instant::now();
        let builder = given!(self.model.generator(self.context), chat_template: &self.chat_template);
        let builder = self.speculation.configure(builder.checkpoints(prompt.is_none()));
        // Only in a chat can an image still come.
        let sees = (prompt.is_some() || !images.is_empty()).then_some(!images.is_empty());
        let builder = self.vision.configure(given!(builder, images: sees));
        let model = loading::load(if self.raw { builder } else { builder.require_chat() })?;
        let load_time = started.elapsed();

        let mut messages = Vec::from_iter(self.system.as_ref().map(Message::system));
        let Some(prompt) = prompt else { return chat::run(model, options, messages, images) };
        messages.push(images.into_iter().fold(Message::user(&prompt), Message::with_image));
        let stream =
            model.stream(if self.raw { Prompt::Text(&prompt) } else { Prompt::Chat(&messages) }, &options)?;
        let reply = if self.json.json { stream.finish()? } else { reply::stream(stream)? };
        if self.json.json {
            json::print_from(model.device(), model.placement(), self.document(&model, &reply, load_time))?;
        }
        reply::report(&reply, model.context());
        Ok(())
    }

    fn options(&self) -> Result<Options> {
        let options = self.stop.iter().fold(self.sampling.options(self.temperature), Options::stop);
        let think = self.think.as_ref().map(|word| word != "off");
        let level = self.think.as_ref().filter(|word| !["on", "off"].contains(&word.as_str()));
        let schema = self.json_schema.as_deref().map(schema).transpose()?;
        let options = given!(options, max_tokens: self.max_tokens, think: think, reasoning_effort: level, json_schema: schema);
        Ok(options.presence_penalty(self.presence_penalty).frequency_penalty(self.frequency_penalty))
    }

    /// `None` is a chat.
    fn read_prompt(&self) -> Result<Option<String>> {
        let is_terminal = io::stdin().is_terminal();
        let piped = if is_terminal { String::new() } else { piped::prompt()? };
        let fix = "Give one after MODEL, or pipe it in.";
        let missing = |why| Err(Error::new(ErrorKind::Usage, "there is no prompt", why, fix));
        match (self.prompt.as_deref(), piped.as_str()) {
            (None, "") if !is_terminal => missing("standard input is empty and is not a terminal"),
            (None, "") if self.raw || self.json.json => missing("a chat cannot be --raw or --json"),
            (None, "") => Ok(None),
            (Some(""), "") if self.image.is_empty() => missing("it is empty"),
            (Some(prompt), "") => Ok(Some(prompt.into())),
            (None | Some(""), _) => Ok(Some(piped)),
            (Some(prompt), _) => Ok(Some(format!("{prompt}\n\n{piped}"))),
        }
    }

    fn document(&self, model: &Model, reply: &Reply, load_time: Duration) -> serde_json::Value {
        let sampling = reply.sampling();
        // By way of its text, so that 0.9 does not print as 0.8999999761581421.
        let short = |value: f32| value.to_string().parse::<f64>().ok();
        let hit_rate = model.expert_cache().and_then(ExpertCacheCounts::hit_rate);
        let timings = json!({ "load_seconds": load_time.as_secs_f64(), "hit_rate": hit_rate });
        json!({
            "text": reply.text(),
            "reasoning": reply.reasoning(),
            "answer": reply.answer(),
            "tokens": reply.tokens(),
            "prompt_tokens": reply.prompt_tokens(),
            "finish_reason": reply.finish_reason().name(),
            "context": model.context(),
            "sampling": {
                "temperature": short(sampling.temperature),
                "top_k": sampling.top_k,
                "top_p": short(sampling.top_p),
                "min_p": short(sampling.min_p),
                "repeat_penalty": short(sampling.repeat_penalty),
                "presence_penalty": short(self.presence_penalty),
                "frequency_penalty": short(self.frequency_penalty),
                "seed": sampling.seed,
            },
            "timings": json::merged(timings, json::timings(reply)),
        })
    }
}

fn schema(argument: &str) -> Result<String> {
    /// Above the engine's limit, which is the one to report.
    const LARGEST_FILE: u64 = 8_000_000;
    if argument.trim_start().starts_with('{') {
        return Ok(argument.into());
    }
    read_text(argument.as_ref(), LARGEST_FILE, ErrorKind::Input)
}
