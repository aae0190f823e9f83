//! What `embed` and `rerank` share: their model, and what becomes of a text that is too long.

use std::sync::Arc;

use surefoot_core::{Bytes, Error, ErrorKind, Problem, Result};
use surefoot_engine::{Count, EncodeSettings, Encoder, EncoderSizing, Prefix, Sizing, Text};
use surefoot_models::Task;
use surefoot_tables::{Place, Row, Table};

use crate::args::ModelArgs;
use crate::loading;
use crate::progress::Bar;

#[derive(clap::Args)]
pub struct EncoderArgs {
    /// Put the model's prompt of this name, such as query, before each text (with rerank, before the query)
    #[arg(long, value_name = "NAME")]
    prompt_name: Option<String>,

    /// Use this text as the prompt
    #[arg(long, value_name = "TEXT", conflicts_with = "prompt_name")]
    prompt: Option<String>,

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
    /// Loads the model, and says where it runs.
    pub fn load(&self, model: &ModelArgs, task: Task) -> Result<Encoder> {
        let sizing = EncoderSizing {
            quant: model.quant,
            max_tokens: self.max_length,
            batch_tokens: self.batch_tokens,
        };
        let encoder = Encoder::load_sized(
            &model.model,
            task,
            &model.options(Sizing::default(), Text::Tokenizer),
            sizing,
        )?;
        let (weights, limit) = (Bytes(encoder.footprint().weights), encoder.max_tokens());
        loading::announce(encoder.device(), &format!(", weights {weights}, texts of up to {limit} tokens"));
        Ok(encoder)
    }

    pub fn start<'a>(&self, table: &'a Table, label: &'static str) -> Tally<'a> {
        let named = self.prompt_name.clone().map(Prefix::Named);
        let prompt = named.or(self.prompt.clone().map(Prefix::Text)).unwrap_or_default();
        let (bar, truncates) = (Arc::new(Bar::count()), !self.no_truncate);
        Tally { table, prompt, truncates, bar, label, rows: 0, tokens: 0, truncated: 0, first_cut: None }
    }
}

/// Follows a table through the model.
pub struct Tally<'a> {
    table: &'a Table,
    prompt: Prefix,
    truncates: bool,
    bar: Arc<Bar>,
    label: &'static str,
    /// Rows that are done.
    pub rows: u64,
    tokens: u64,
    truncated: u64,
    /// The place and the length of the first text that was cut.
    first_cut: Option<(Place, Count)>,
}

impl Tally<'_> {
    /// Settings for the next batch. They always truncate, so that [`Tally::add`] can name the line.
    pub fn settings(&self) -> EncodeSettings {
        let (bar, label, before, total) = (Arc::clone(&self.bar), self.label, self.rows, self.table.rows());
        let progress = Arc::new(move |done: usize, _| bar.set(label, before + done as u64, total));
        EncodeSettings {
            prompt: self.prompt.clone(),
            truncate: true,
            progress: Some(progress),
            ..Default::default()
        }
    }

    pub fn add(&mut self, rows: &[Row], counts: &[Count]) -> Result<()> {
        for (row, &count) in rows.iter().zip(counts) {
            self.rows += 1;
            self.tokens += count.tokens as u64;
            if count.dropped > 0 {
                self.truncated += 1;
                self.first_cut.get_or_insert((row.place, count));
            }
        }
        match self.first_cut.filter(|_| !self.truncates) {
            None => Ok(()),
            Some((place, count)) => Err(Error::new(
                ErrorKind::ContextLength,
                format!("cannot take {}", self.table.locate(place)),
                format!("it has {}, and the limit is {}", count.whole(), count.tokens),
                "Split it into shorter texts, or leave out --no-truncate.",
            )),
        }
    }

    /// Warns of the texts that were cut, and gives the counts for `--json`.
    pub fn finish(self) -> serde_json::Value {
        self.bar.hide();
        if let Some((place, count @ Count { tokens, .. })) = self.first_cut {
            let what = format!("{} of {} texts were truncated to {tokens} tokens", self.truncated, self.rows);
            let why = format!(
                "they are too long, the first being {} with {}",
                self.table.locate(place),
                count.whole()
            );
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
