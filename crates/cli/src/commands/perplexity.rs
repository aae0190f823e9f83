//! `surefoot perplexity`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use serde_json::json;
use surefoot::{ErrorKind, Result, tools};

use crate::args::{JsonArg, ModelArgs};
use crate::progress::Bar;
use crate::{console, json, loading};

/// Tokenizing takes about a hundred times the text's size in memory.
const LARGEST_TEXT: u64 = 16 << 20;

/// Measure how well a model predicts a text, as llama-perplexity does
#[derive(clap::Args)]
pub struct Perplexity {
    #[command(flatten)]
    model: ModelArgs,

    /// The text
    file: PathBuf,

    /// Tokens in a chunk, of which the second half is scored [default: 512]
    #[arg(long, value_name = "N")]
    context: Option<usize>,

    /// Score only the first N chunks
    #[arg(long, value_name = "N")]
    chunks: Option<NonZeroUsize>,

    #[command(flatten)]
    json: JsonArg,
}

impl Perplexity {
    pub fn run(mut self) -> Result<()> {
        self.model.settle(|_, _, _| {})?;
        let text = tools::read_text(&self.file, LARGEST_TEXT, ErrorKind::Input)?;
        let model = loading::load(tools::for_perplexity(self.model.generator(self.context).images(false)))?;
        let bar = Bar::count();
        let report = |done, total| bar.set("scoring chunks", done as u64, total as u64);
        let found = tools::perplexity(&model, &text, self.chunks.map_or(usize::MAX, usize::from), report)?;
        drop(bar);

        if found.chunk < model.context() {
            tracing::warn!(
                "the text has only {} tokens, so it is one short chunk. The figure does not compare with those \
                 for chunks of {}.",
                found.chunk,
                model.context()
            );
        }
        if self.json.json {
            let document = json!({
                "perplexity": found.value,
                "standard_error": found.standard_error,
                "tokens": found.scored,
                "text_tokens": found.text_tokens,
                "context": found.chunk,
                "chunks": found.chunks,
            });
            return json::print_from(model.device(), model.placement(), document);
        }
        let error = found.standard_error.map(|error| format!(" ± {error:.4}")).unwrap_or_default();
        console::println(format!(
            "perplexity {:.4}{error} over {} of {} tokens ({} × {})",
            found.value, found.scored, found.text_tokens, found.chunks, found.chunk
        ))
    }
}
