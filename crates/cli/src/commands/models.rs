//! `surefoot models`.

use std::path::PathBuf;

use serde_json::{Value, json};
use surefoot::Result;
use surefoot::tools::{Bytes, Entry, Support, list_models, printable, total_size};

use crate::args::JsonArg;
use crate::console::{self, Stream, Style};
use crate::json;

/// List the models on this machine: in a folder, the Hugging Face cache and Ollama's store
#[derive(clap::Args)]
#[command(visible_alias = "list", alias = "ls")]
pub struct Models {
    /// A folder to search as well, with all folders below it
    dir: Option<PathBuf>,

    #[command(flatten)]
    json: JsonArg,
}

impl Models {
    pub fn run(self) -> Result<()> {
        let entries = list_models(self.dir.as_deref())?;
        let total = total_size(&entries);
        if self.json.json {
            return json::print(
                &json!({ "models": entries.iter().map(describe).collect::<Vec<_>>(), "total_size": total }),
            );
        }
        if entries.is_empty() {
            console::note("No models were found. `surefoot` alone suggests some that fit this machine.");
            return Ok(());
        }
        let names: Vec<_> = entries.iter().map(|entry| printable(&entry.name)).collect();
        let width = names.iter().map(|name| name.chars().count()).fold("MODEL".len(), usize::max);
        console::println(Stream::Out.paint(Style::Bold, &format!("{:width$}  {:>7}  USE", "MODEL", "SIZE")))?;
        for (entry, name) in entries.iter().zip(names) {
            let size = entry.size.map_or_else(|| "?".to_owned(), |size| Bytes(size).to_string());
            let support = match &entry.support {
                Ok(Support { family, task }) => format!("{} ({family})", task.name()),
                Err(problem) => Stream::Out.paint(Style::Yellow, &format!("cannot run: {}", problem.why())),
            };
            console::println(format!("{name:width$}  {size:>7}  {support}"))?;
        }
        console::note(format!("{} on disk", Bytes(total)));
        Ok(())
    }
}

fn describe(entry: &Entry) -> Value {
    json!({
        "name": entry.name,
        "source": entry.place.name(),
        "path": entry.path.to_string_lossy(),
        "size": entry.size,
        "supported": entry.support.is_ok(),
        "family": entry.support.as_ref().ok().map(|support| &support.family),
        "task": entry.support.as_ref().ok().map(|support| support.task.name()),
        "problem": entry.support.as_ref().err().map(json::problem),
    })
}
