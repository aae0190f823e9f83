//! `surefoot embed`.

use std::path::PathBuf;
use std::sync::mpsc::sync_channel;
use std::thread;

use surefoot::{EmbedOptions, Embedder, Error, ErrorKind, Result, given};

use crate::args::{JsonArg, ModelArgs};
use crate::encoder::EncoderArgs;
use crate::input::InputArgs;
use crate::output_file::OutputFile;
use crate::vectors::{Batch, Layout, Output};
use crate::{allocator, console, json, loading};

/// Give a vector for each text
#[derive(clap::Args)]
#[command(mut_arg("kv_cache", |it| it.hide(true)))]
pub struct Embed {
    #[command(flatten)]
    model: ModelArgs,

    #[command(flatten)]
    input: InputArgs,

    /// A .npy file, or a .jsonl or .parquet file that keeps the input's columns [default: print JSON Lines]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// What to call the column of vectors
    #[arg(long, value_name = "NAME", default_value = "embedding")]
    output_column: String,

    /// Keep only the first N values of each vector
    #[arg(long, value_name = "N")]
    dimensions: Option<usize>,

    /// Scale each vector to length 1, even if the model does not
    #[arg(long)]
    normalize: bool,

    #[command(flatten)]
    encoder: EncoderArgs,

    #[command(flatten)]
    json: JsonArg,
}

impl Embed {
    pub fn run(mut self) -> Result<()> {
        self.model.settle(|_, _, _| {})?;
        let printed = if self.json.json { Output::Listed } else { Output::Printed };
        let output = self.output.as_deref().map_or(Ok(printed), Output::create)?;
        let table = self.input.open(output.is_positional())?;
        if let (Some(input), Some(path)) = (self.input.path(), &self.output)
            && input.canonicalize().is_ok_and(|input| path.canonicalize().is_ok_and(|path| path == input))
            && !output.can_replace(&table)
        {
            let what = format!("cannot write {}", path.display());
            let why = "that would replace the input with another format";
            return Err(Error::new(ErrorKind::Usage, what, why, "Choose another name for the output."));
        }
        if table.longest_text() >= allocator::LARGE_BYTES {
            allocator::return_large_blocks();
        }
        let model =
            self.encoder.configure(self.model.configure(Embedder::builder(&self.model.model))).load()?;
        loading::announce_encoder(model.device(), model.weight_bytes(), model.max_tokens());
        let embed = |texts: &[&str], options: EmbedOptions| {
            model.embed(texts, &given!(options, dimensions: self.dimensions).normalize(self.normalize))
        };
        let mut tally = self.encoder.start(&table, "embedding");
        // With no texts this only checks the settings, and tells the vectors' length.
        let width = embed(&[], tally.options())?.dimensions();
        let layout = Layout { table: &table, column: &self.output_column, width };

        // One batch is written while the next is computed.
        let (sender, batches) = sync_channel(0);
        let keeps_records = output.keeps_records(&table);
        let file = thread::scope(|scope| {
            let writer =
                thread::Builder::new().spawn_scoped(scope, || output.write(&layout, batches.into_iter()));
            let writer = writer.map_err(|error| unwritten(&error.to_string()))?;
            let computed = table.each_batch(keeps_records, |rows| {
                let texts: Vec<_> = rows.iter().map(|row| row.text.as_str()).collect();
                let vectors = embed(&texts, tally.options())?;
                tally.add(&rows, vectors.token_counts())?;
                let records = rows.into_iter().map(|row| row.record).collect();
                sender
                    .send(Ok(Batch { records, values: vectors.into_flat() }))
                    .map_err(|_| unwritten("the writer stopped"))
            });
            // The writer is told of a failure so that it closes nothing, and its own failure comes first.
            let _ = computed.clone().map_err(|error| sender.send(Err(error)));
            drop(sender);
            let written = writer.join().unwrap_or_else(|_| Err(unwritten("the writer panicked")))?;
            computed.and(Ok(written))
        })?;
        let (mut document, rows) = (tally.finish(), table.rows());
        // The output may take the place of the input, which on Windows must be closed first.
        drop(table);
        file.map(OutputFile::commit).transpose()?;

        document["dimensions"] = width.into();
        match &self.output {
            Some(path) if self.json.json => {
                (document["embeddings"], document["output"]) = (().into(), path.to_string_lossy().into());
                json::print_from(model.device(), model.placement(), document)
            }
            Some(path) => {
                let path = path.display();
                console::note(format!("wrote {rows} vectors of {width} values to {path}"));
                Ok(())
            }
            // The vectors have opened the document.
            None if self.json.json => {
                let document = json::merged(document, json::provenance(model.device(), model.placement()));
                console::println(json::inert(&document.to_string()[1..]))
            }
            None => Ok(()),
        }
    }
}

fn unwritten(why: &str) -> Error {
    Error::new(ErrorKind::Io, "cannot write the vectors", why, "Try again.")
}
