//! `surefoot rerank`.

use std::num::NonZeroUsize;

use serde_json::json;
use surefoot::{Ranked, Reranker, Result};

use crate::args::{JsonArg, ModelArgs};
use crate::encoder::EncoderArgs;
use crate::input::InputArgs;
use crate::{console, json, loading};

/// So many characters of a text are shown beside its score.
const SHOWN: usize = 100;

/// Order texts by how well they answer a query, with a cross-encoder
#[derive(clap::Args)]
#[command(mut_arg("kv_cache", |it| it.hide(true)))]
pub struct Rerank {
    #[command(flatten)]
    model: ModelArgs,

    /// What the texts should answer
    query: String,

    #[command(flatten)]
    input: InputArgs,

    /// Give only the N best
    #[arg(long, value_name = "N")]
    top: Option<NonZeroUsize>,

    #[command(flatten)]
    encoder: EncoderArgs,

    #[command(flatten)]
    json: JsonArg,
}

impl Rerank {
    pub fn run(mut self) -> Result<()> {
        self.model.settle(|_, _, _| {})?;
        let table = self.input.open(true)?;
        let model =
            self.encoder.configure(self.model.configure(Reranker::builder(&self.model.model))).load()?;
        loading::announce_encoder(model.device(), model.weight_bytes(), model.max_tokens());
        let mut tally = self.encoder.start(&table, "ranking");
        // Each with its index in the whole input, and the text to show.
        let mut best: Vec<(Ranked, usize, String)> = vec![];
        table.each_batch(false, |rows| {
            let texts: Vec<_> = rows.iter().map(|row| row.text.as_str()).collect();
            let mut ranking = model.rerank(&self.query, &texts, &tally.options())?;
            for &ranked in &ranking {
                let shown = if self.json.json { String::new() } else { start_of(texts[ranked.index()]) };
                best.push((ranked, tally.rows as usize + ranked.index(), shown));
            }
            // Two sorted runs, which this sort merges.
            best.sort_by(|(a, ..), (b, ..)| b.logit().total_cmp(&a.logit()));
            best.truncate(self.top.map_or(usize::MAX, usize::from));
            ranking.sort_by_key(Ranked::index);
            tally.add(&rows, ranking.iter().map(Ranked::token_count))
        })?;
        let mut document = tally.finish();
        if !self.json.json {
            let mut lines =
                best.iter().map(|(ranked, index, shown)| format!("{:.4}\t{index}\t{shown}", ranked.score()));
            return lines.try_for_each(console::println);
        }
        let results = best
            .iter()
            .map(|(it, index, _)| json!({ "index": index, "score": it.score(), "logit": it.logit() }));
        document["results"] = results.collect();
        json::print_from(model.device(), model.placement(), document)
    }
}

/// The start of a text, on one line.
fn start_of(text: &str) -> String {
    let mut characters =
        text.chars().map(|character| if character.is_whitespace() { ' ' } else { character });
    let start: String = characters.by_ref().take(SHOWN).collect();
    console::inert(&start).into_owned() + characters.next().map_or("", |_| "…")
}
