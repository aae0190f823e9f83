//! What `embed` and `rerank` share: their arguments, and what becomes of a text that is too long.

use std::sync::Arc;

use surefoot::tools::tables::{Place, Row, Table};
use surefoot::{EmbedOptions, Error, ErrorKind, ModelBuilder, Problem, Result, TokenCount, given};

use crate::progress::Bar;

#[derive(clap::Args)]
pub struct EncoderArgs {
    /// Put the model's prompt of this name, such as query, before each text (with rerank, before the query)
    #[arg(long, value_name = "NAME")]
    prompt_name: Option<String>,

    /// Use this text as the prompt; for Qwen3-Reranker, as its instruction
    #[arg(long, value_name = "TEXT", conflicts_with = "prompt_name")]
    prompt: Option<String>,

    /// With embed, use the model's prompt for this type of text if it has one: query or document
    #[arg(long, value_name = "TYPE")]
    input_type: Option<String>,

    /// The most tokens of a text [default: the model's own limit]
    #[arg(long, value_name = "N")]
    max_length: Option<usize>,

    /// Stop at a text that is too long, and do not cut it
    #[arg(long)]
    no_truncate: bool,

    /// The most tokens that are computed at once [default: what suits the device]
    #[arg(long, value_name = "N")]
    batch_tokens: Option<usize>,
}

impl EncoderArgs {
    pub fn configure<M>(&self, builder: ModelBuilder<M>) -> ModelBuilder<M> {
        given!(builder, max_tokens: self.max_length, batch_tokens: self.batch_tokens)
    }

    pub fn start<'a>(&self, table: &'a Table, label: &'static str) -> Tally<'a> {
        // The library always truncates, so that `Tally::add` can name the line.
        let options =
            given!(EmbedOptions::new(), prompt_name: &self.prompt_name, prompt: &self.prompt, input_type: &self.input_type).truncate(true);
        let (bar, truncates) = (Arc::new(Bar::count()), !self.no_truncate);
        Tally { table, options, truncates, bar, label, rows: 0, tokens: 0, truncated: 0, first_cut: None }
    }
}

/// Follows a table through the model.
pub struct Tally<'a> {
    table: &'a Table,
    options: EmbedOptions,
    truncates: bool,
    bar: Arc<Bar>,
    label: &'static str,
    /// Rows that are done.
    pub rows: u64,
    tokens: u64,
    truncated: u64,
    /// The place and the length of the first text that was cut.
    first_cut: Option<(Place, TokenCount)>,
}

impl Tally<'_> {
    /// The options for the next batch.
    pub fn options(&self) -> EmbedOptions {
        let (bar, label, before, total) = (Arc::clone(&self.bar), self.label, self.rows, self.table.rows());
        self.options.clone().on_progress(move |done, _| bar.set(label, before + done as u64, total))
    }

    pub fn add(&mut self, rows: &[Row], counts: impl Iterator<Item = TokenCount>) -> Result<()> {
        for (row, count) in rows.iter().zip(counts) {
            self.rows += 1;
            self.tokens += count.used() as u64;
            if count.dropped() > 0 {
                self.truncated += 1;
                self.first_cut.get_or_insert((row.place, count));
            }
        }
        match self.first_cut.filter(|_| !self.truncates) {
            None => Ok(()),
            Some((place, count)) => Err(Error::new(
                ErrorKind::ContextLength,
                format!("cannot take {}", self.table.locate(place)),
                format!("it has {count}, and the limit is {}", count.used()),
                "Split it into shorter texts, or leave out --no-truncate.",
            )),
        }
    }

    /// Warns of the texts that were cut, and gives the counts for `--json`.
    pub fn finish(self) -> serde_json::Value {
        self.bar.hide();
        if let Some((place, count)) = self.first_cut {
            let Self { truncated, rows, .. } = self;
            let what = format!("{truncated} of {rows} texts were truncated to {} tokens", count.used());
            let why = format!("they are too long, the first being {} with {count}", self.table.locate(place));
            tracing::warn!("{}", Problem::new(what, why, "Split them if their ends matter."));
        }
        serde_json::json!({
            "rows": self.rows,
            "header_line": self.table.header_line(),
            "tokens": self.tokens,
            "truncated": self.truncated,
        })
    }
}
