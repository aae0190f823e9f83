//! `surefoot logits`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use serde_json::json;
use surefoot::Result;

use crate::args::{JsonArg, ModelArgs};
use crate::output_file::{OutputFile, npy_header};
use crate::{json, loading};

/// Write the float32 logits that follow each token, as a NumPy file
#[derive(clap::Args)]
pub struct Logits {
    #[command(flatten)]
    model: ModelArgs,

    /// Token ids, such as 1,2,3
    #[arg(long, required = true, value_delimiter = ',', value_name = "IDS", value_parser = |id: &str| id.trim().parse::<u32>())]
    tokens: Vec<u32>,

    /// The file to write, with a row for each token
    #[arg(long, value_name = "F.npy")]
    output: PathBuf,

    /// Feed N tokens at a time; 1 takes the path of decoding [default: as many as a step takes]
    #[arg(long, value_name = "N")]
    step: Option<NonZeroUsize>,

    /// Positions to load the model for [default: the number of tokens]
    #[arg(long, value_name = "N")]
    context: Option<usize>,

    #[command(flatten)]
    json: JsonArg,
}

impl Logits {
    pub fn run(mut self) -> Result<()> {
        self.model.settle(|_, _, _| {})?;
        let mut file = OutputFile::create(&self.output, &["npy"])?;
        let (rows, step) = (self.tokens.len(), self.step.map_or(usize::MAX, usize::from));
        let builder = self.model.generator(self.context.or(Some(rows))).images(false);
        let model = loading::load(builder.without_tokenizer().scored_rows(step))?;
        file.append(&npy_header(rows, model.logits_width()))?;
        model.stream_logits(&self.tokens, step, |logits| file.append_floats(logits))?;
        file.commit()?;
        if !self.json.json {
            return Ok(());
        }
        let document =
            json!({ "output": self.output.to_string_lossy(), "shape": [rows, model.logits_width()] });
        json::print_from(model.device(), model.placement(), document)
    }
}
