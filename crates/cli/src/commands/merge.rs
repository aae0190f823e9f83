//! `surefoot merge`.

use std::path::PathBuf;

use serde_json::json;
use surefoot::Result;
use surefoot::tools::{self, Bytes};

use crate::args::JsonArg;
use crate::progress::Bar;
use crate::settings::Settings;
use crate::{console, json};

/// Merge a LoRA adapter into its model's safetensors, as a folder that transformers opens
#[derive(clap::Args)]
pub struct Merge {
    /// An adapter's folder, or the model that --lora is for
    model: String,

    /// The adapter's folder, as PEFT or `finetune` wrote it
    #[arg(long, value_name = "DIR")]
    lora: Option<PathBuf>,

    /// The folder to write, which must be new or empty
    #[arg(long, value_name = "DIR")]
    output: PathBuf,

    /// Write float32, which keeps the small changes that bfloat16 rounds away [default: the model's own types]
    #[arg(long)]
    float32: bool,

    #[command(flatten)]
    json: JsonArg,
}

impl Merge {
    pub fn run(mut self) -> Result<()> {
        Settings::read()?.apply(&mut self.model, |_, _| {})?;
        let bar = Bar::bytes();
        let merge = tools::merge(self.model.as_ref(), self.lora.as_deref(), &|it| bar.download(it))?;
        let bytes = merge.write(&self.output, self.float32, |done, total| bar.set("merging", done, total))?;
        drop(bar);
        let (output, matrices) = (self.output.to_string_lossy(), merge.matrices());
        if self.json.json {
            return json::print(&json!({ "output": output, "bytes": bytes, "matrices": matrices }));
        }
        console::println(format!(
            "{}: {}, with {matrices} matrices updated",
            console::inert(&output),
            Bytes(bytes)
        ))
    }
}
