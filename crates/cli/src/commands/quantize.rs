//! `surefoot quantize`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use serde_json::json;
use surefoot::tools::{self, Bytes, Quantization, Recipe};
use surefoot::{Error, ErrorKind, Result};

use crate::args::JsonArg;
use crate::output_file::OutputFile;
use crate::progress::Bar;
use crate::settings::Settings;
use crate::{console, json};

/// Write a model as one GGUF file, which llama.cpp opens too
#[derive(clap::Args)]
pub struct Quantize {
    /// A Hugging Face id, a folder, a GGUF or safetensors file, or ollama:NAME:TAG
    model: String,

    /// f32, f16, bf16, q8_0, q4_0, q4_k_m, q5_k_m or q6_k
    #[arg(long, value_name = "FORMAT")]
    to: Recipe,

    /// The file to write
    #[arg(long, value_name = "F.gguf")]
    output: PathBuf,

    /// Merge the LoRA adapter in this folder into the weights
    #[arg(long, value_name = "DIR")]
    lora: Option<PathBuf>,

    /// auto or cpu: quantizing runs on the CPU alone
    #[arg(long, value_name = "D")]
    device: Option<String>,

    /// CPU threads to compute with [default: the cores that this process may use]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,

    #[command(flatten)]
    json: JsonArg,
}

impl Quantize {
    pub fn run(mut self) -> Result<()> {
        Settings::read()?.apply(&mut self.model, |_, _| {})?;
        if let Some(device) = self.device.as_deref().filter(|&device| !matches!(device, "auto" | "cpu")) {
            let what = format!("cannot quantize on {device:?}");
            return Err(Error::new(ErrorKind::Device, what, "only the CPU quantizes", "Leave out --device."));
        }
        let mut file = OutputFile::create(&self.output, &["gguf"])?;
        let bar = Bar::bytes();
        let lora = self.lora.as_deref();
        let quantization =
            tools::quantization(self.model.as_ref(), lora, self.to, &self.output, &|it| bar.download(it))?;

        let cores = NonZeroUsize::new(tools::default_threads()).unwrap_or(NonZeroUsize::MIN);
        let (mut done, total) = (0, quantization.bytes());
        quantization.write(self.threads.unwrap_or(cores), |bytes| {
            done += bytes.len() as u64;
            bar.set("quantizing", done, total);
            file.append(bytes)
        })?;
        file.commit()?;
        drop(bar);
        self.report(&quantization)
    }

    fn report(&self, quantization: &Quantization) -> Result<()> {
        let (output, formats) = (self.output.to_string_lossy(), quantization.formats().into_iter());
        if !self.json.json {
            let shares: Vec<_> =
                formats.map(|(format, share)| format!("{} {format}", Bytes(share.bytes))).collect();
            let (output, size) = (console::inert(&output), Bytes(quantization.bytes()));
            return console::println(format!("{output}: {}, {size} ({})", self.to, shares.join(", ")));
        }
        let formats =
            formats.map(|(format, share)| json!({ "format": format.name(), "tensors": share.tensors, "bytes": share.bytes }));
        json::print(&json!({
            "output": output,
            "to": self.to.name(),
            "bytes": quantization.bytes(),
            "formats": formats.collect::<Vec<_>>(),
            "warnings": quantization.warnings().iter().map(json::problem).collect::<Vec<_>>(),
        }))
    }
}
