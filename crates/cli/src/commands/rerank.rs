//! `surefoot rerank`.

use std::num::NonZeroUsize;

use serde_json::json;
use surefoot_core::Result;
use surefoot_engine::Ranked;
use surefoot_models::Task;

use crate::args::{JsonArg, ModelArgs};
use crate::encoder::EncoderArgs;
use crate::input::InputArgs;
use crate::{console, loading};

/// So many characters of a text are shown beside its score.
const SHOWN: usize = 100;

/// Order texts by how well they answer a query, with a cross-encoder
#[derive(clap::Args)]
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
    pub fn run(self) -> Result<()> {
        let table = self.input.open(true)?;
        let model = self.encoder.load(&self.model, Task::Rerank)?;
        let mut tally = self.encoder.start(&table, "ranking");
        let mut best: Vec<(Ranked, String)> = vec![];
        table.each_batch(false, |rows| {
            let texts: Vec<_> = rows.iter().map(|row| row.text.as_str()).collect();
            let ranking = model.rerank(&self.query, &texts, &tally.settings())?;
            for ranked in ranking.results {
                let shown = if self.json.json { String::new() } else { start_of(texts[ranked.index]) };
                best.push((Ranked { index: tally.rows as usize + ranked.index, ..ranked }, shown));
            }
            // Two sorted runs, which this sort merges.
            best.sort_by(|(a, _), (b, _)| b.logit.total_cmp(&a.logit));
            best.truncate(self.top.map_or(usize::MAX, usize::from));
            tally.add(&rows, &ranking.counts)
        })?;
        let mut document = tally.finish();
        if !self.json.json {
            let line = |(ranked, shown): &(Ranked, String)| {
                format!("{:.4}\t{}\t{shown}", ranked.score, ranked.index)
            };
            return best.iter().map(line).try_for_each(console::println);
        }
        let result =
            |(Ranked { index, score, logit }, _)| json!({ "index": index, "score": score, "logit": logit });
        document["results"] = best.into_iter().map(result).collect();
        loading::print_json(model.device(), document)
    }
}

/// The start of a text, on one line.
fn start_of(text: &str) -> String {
    let mut characters =
        text.chars().map(|character| if character.is_whitespace() { ' ' } else { character });
    let start: String = characters.by_ref().take(SHOWN).collect();
    console::inert(&start).into_owned() + characters.next().map_or("", |_| "…")
}
