//! `surefoot run`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde_json::json;
use surefoot::tools::read_text;
use surefoot::{
    Error, ErrorKind, ExpertCacheCounts, Image, Message, Model, Options, Prompt, Reply, Result, given,
};

use crate::args::{JsonArg, ModelArgs, ReplyArgs, SpeculationArgs, VisionArgs};
use crate::settings::fill;
use crate::{chat, json, loading, piped, reply};

/// Stream a reply to a prompt, or chat on a terminal
#[derive(clap::Args)]
#[command(
    after_help = "Sampling settings that are left out come from your settings file, then from the model's files, and are otherwise greedy."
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

    /// The most tokens of prompt and reply together [default: the least of the model's, 32768 and what fits]
    #[arg(long, value_name = "N")]
    context: Option<usize>,

    /// End the reply before this text; may be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,

    /// Reply with JSON that fits this JSON Schema: a file, or the schema itself if it starts with {
    #[arg(long, value_name = "SCHEMA")]
    json_schema: Option<String>,

    #[command(flatten)]
    reply: ReplyArgs,

    #[command(flatten)]
    speculation: SpeculationArgs,

    #[command(flatten)]
    vision: VisionArgs,

    #[command(flatten)]
    json: JsonArg,
}

impl Run {
    pub fn run(mut self) -> Result<()> {
        self.model.settle(|table, filler, memory| {
            fill!(filler, table, memory => kv_cache);
            fill!(filler, table, self => context);
            if !self.raw {
                fill!(filler, table, self => system);
            }
            self.reply.sampling.fill(table, filler);
        })?;
        let fixed = self.fixed_options()?;
        let options = self.reply.options(fixed.clone());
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

        let system = self.system.as_deref();
        let Some(prompt) = prompt else { return chat::run(model, (fixed, self.reply), system, images) };
        let mut messages = Vec::from_iter(system.map(Message::system));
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

    /// Those that no chat can change.
    fn fixed_options(&self) -> Result<Options> {
        let schema = self.json_schema.as_deref().map(schema).transpose()?;
        Ok(given!(self.stop.iter().fold(Options::new(), Options::stop), json_schema: schema))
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
                "presence_penalty": short(self.reply.sampling.presence_penalty.unwrap_or(0.0)),
                "frequency_penalty": short(self.reply.sampling.frequency_penalty.unwrap_or(0.0)),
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
