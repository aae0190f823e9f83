//! `surefoot tokenize`.

use serde_json::json;
use surefoot::{Result, tools};

use crate::args::JsonArg;
use crate::progress::Bar;
use crate::settings::Settings;
use crate::{console, json, piped};

/// Print the token ids of a text. Needs no weights
#[derive(clap::Args)]
pub struct Tokenize {
    /// A Hugging Face id, a folder, a .gguf or .safetensors file, or ollama:NAME:TAG
    model: String,

    /// The text [default: standard input, byte for byte]
    text: Option<String>,

    /// Add no BOS or EOS
    #[arg(long)]
    no_special: bool,

    #[command(flatten)]
    json: JsonArg,
}

impl Tokenize {
    pub fn run(mut self) -> Result<()> {
        Settings::read()?.apply(&mut self.model, |_, _| {})?;
        let bar = Bar::bytes();
        let tokenizer = tools::tokenizer(self.model.as_ref(), &|it| bar.download(it))?;
        bar.hide();
        let tokens = tokenizer.encode(&self.text.map_or_else(piped::exact, Ok)?, !self.no_special)?;
        if self.json.json {
            let pieces: Vec<_> = tokens.iter().map(|&token| tokenizer.name(token)).collect();
            return json::print(&json!({ "tokens": tokens, "pieces": pieces }));
        }
        // With commas, as `logits --tokens` takes them.
        console::println(tokens.iter().map(u32::to_string).collect::<Vec<_>>().join(","))
    }
}
