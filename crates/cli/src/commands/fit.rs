//! `surefoot fit`.

use serde_json::{Value, json};
use surefoot::tools::{self, Bytes, Chosen, DeviceFit};
use surefoot::{Result, Share};

use super::serve;
use crate::args::{JsonArg, ModelArgs, SpeculationArgs, VisionArgs};
use crate::columns::{self, Cell};
use crate::console::{self, Style};
use crate::json;
use crate::settings::fill;

/// Say how much memory a model needs and on which devices it fits, without reading its weights
#[derive(clap::Args)]
pub struct Fit {
    #[command(flatten)]
    model: ModelArgs,

    /// The context to size for [default: the one that `run` would choose, or `serve`]
    #[arg(long, value_name = "N")]
    context: Option<usize>,

    /// Size it as `serve` does its only model, with a longer context and room for many replies
    #[arg(long)]
    serve: bool,

    #[command(flatten)]
    speculation: SpeculationArgs,

    #[command(flatten)]
    vision: VisionArgs,

    #[command(flatten)]
    json: JsonArg,
}

impl Fit {
    pub fn run(mut self) -> Result<()> {
        self.model.settle(|table, filler, memory| {
            fill!(filler, table, memory => kv_cache);
            fill!(filler, table, self => context);
        })?;
        let mut builder =
            self.vision.configure(self.speculation.configure(self.model.generator(self.context)));
        if self.serve {
            builder = builder.batch_size(serve::BATCH).roomy_cache().checkpoints(true).sole_model(true);
        }
        let mut fit = tools::fit(builder)?;
        // A run's own refusal may also name a split that would fit.
        if let Err(refusal) = &fit.chosen {
            let problems = fit.devices.iter_mut().filter_map(|it| it.problem.as_mut());
            problems.filter(|it| it.what() == refusal.what()).for_each(|it| it.clone_from(refusal));
        }
        let (chosen, refusal) = (fit.chosen.as_ref().ok(), fit.chosen.as_ref().err());
        if self.json.json {
            return json::print(&json!({
                "weights": fit.weights,
                "kv_per_token": fit.kv_per_token,
                "state_per_sequence": fit.state_per_sequence,
                "read_per_token": fit.read_per_token,
                "model_context": fit.model_context,
                "fits": chosen.is_some(),
                "context": chosen.map(|it| it.context),
                "placement": json::placement(chosen.map_or(&[], |it| &it.shares)),
                "problem": refusal.map(json::problem),
                "devices": fit.devices.iter().map(describe).collect::<Vec<_>>(),
            }));
        }
        let cache = (fit.kv_per_token > 0).then(|| format!(", cache {} a token", Bytes(fit.kv_per_token)));
        let read = fit.has_experts.then(|| format!(" (a token reads {})", Bytes(fit.read_per_token)));
        let state = (fit.state_per_sequence > 0)
            .then(|| format!(", state {} a reply", Bytes(fit.state_per_sequence)));
        let parts: String = [read, cache, state].into_iter().flatten().collect();
        let head = format!("weights {}{parts}, context up to {}", Bytes(fit.weights), fit.model_context);
        let titles = ["DEVICE", "NAME", "FITS", ">CONTEXT", ">NEEDS", ">DRIVER", ">FREE", ">LONGEST CONTEXT"];
        let table = columns::lines(&titles, fit.devices.iter().map(row));
        let split = chosen.map(split).unwrap_or_default();
        // A device that is too small alone needs no remedy where a split fits.
        let problems = fit.devices.iter().filter(|it| split.is_empty() || it.sizes.is_none());
        let problems = problems.filter_map(|it| Some((&*it.id, Style::Red, it.problem.as_ref()?)));
        let is_listed = |problem| fit.devices.iter().any(|it| it.problem.as_ref() == Some(problem));
        let together = refusal.filter(|it| !is_listed(*it)).map(|it| ("together", Style::Red, it));
        let problems = columns::problems(problems.chain(together));
        console::println(columns::sections(&[vec![head], table, problems, split]))
    }
}

/// What each device would hold. Nothing for a model that would be whole.
fn split(Chosen { context, shares, .. }: &Chosen) -> Vec<String> {
    if shares.len() < 2 {
        return vec![];
    }
    let row = |Share { id, weights, memory, holds, .. }: &Share| {
        vec![Some(id).into(), Some(Bytes(*weights)).into(), Some(Bytes(*memory)).into(), Some(holds).into()]
    };
    let table = columns::lines(&["DEVICE", ">WEIGHTS", ">NEEDS", "HOLDS"], shares.iter().map(row));
    [format!("It fits as a split, with a context of {context}:")].into_iter().chain(table).collect()
}

fn row(DeviceFit { id, name, sizes, problem }: &DeviceFit) -> Vec<Cell> {
    let (word, style) = if problem.is_none() { ("yes", Style::Green) } else { ("no", Style::Red) };
    vec![
        Some(id).into(),
        Some(name).into(),
        Cell(word.into(), Some(style)),
        sizes.map(|sizes| sizes.context).into(),
        sizes.map(|sizes| Bytes(sizes.needed)).into(),
        sizes.and_then(|sizes| sizes.driver).map(Bytes).into(),
        sizes.and_then(|sizes| sizes.free).map(Bytes).into(),
        sizes.map(|sizes| sizes.max_context).into(),
    ]
}

fn describe(DeviceFit { id, name, sizes, problem }: &DeviceFit) -> Value {
    let parts = sizes.map(|sizes| sizes.footprint);
    json!({
        "id": id,
        "name": name,
        "fits": problem.is_none(),
        "max_context": sizes.map(|sizes| sizes.max_context),
        "context": sizes.map(|sizes| sizes.context),
        "needed": sizes.map(|sizes| sizes.needed),
        "buffers": parts.map(|it| json!({ "weights": it.weights, "cache": it.cache, "scratch": it.scratch })),
        "driver": sizes.and_then(|sizes| sizes.driver),
        "free": sizes.and_then(|sizes| sizes.free),
        "problem": problem.as_ref().map(json::problem),
    })
}
