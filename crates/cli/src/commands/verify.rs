//! `surefoot verify`.

use std::num::NonZeroUsize;

use serde_json::json;
use surefoot::tools::{self, Verdict};
use surefoot::{Device, Error, ErrorKind, Result};

use crate::args::{JsonArg, ModelArgs};
use crate::console::{self, Stream, Style};
use crate::json;
use crate::progress::Bar;

/// Compare a device with the reference on a model, and name the first op that differs
#[derive(clap::Args)]
pub struct Verify {
    #[command(flatten)]
    model: ModelArgs,

    /// Tokens to compare on; the reference is plain and slow
    #[arg(long, default_value = "72", value_name = "N")]
    length: NonZeroUsize,

    #[command(flatten)]
    json: JsonArg,
}

impl Verify {
    pub fn run(mut self) -> Result<()> {
        self.model.settle(|_, _, _| {})?;
        let bar = Bar::count();
        let report = |done, total| bar.set("computing the reference", done as u64, total as u64);
        let (device, verdict) = tools::verify(self.model.generator(None), self.length.get(), &report)?;
        drop(bar);
        console::announce_model(&device, &verdict.shares, "");
        if self.json.json { print_json(&device, &verdict) } else { print_text(&verdict) }?;
        verdict.problem().map_or(Ok(()), |problem| Err(Error::from_problem(ErrorKind::Device, problem)))
    }
}

fn print_text(verdict: &Verdict) -> Result<()> {
    let Verdict { tokens, bound, .. } = *verdict;
    console::println(format!(
        "mean KL divergence from the reference over {tokens} tokens (the bound is {bound:.0e})"
    ))?;
    let print = |divergences: [f64; 2], past: (Style, &str)| {
        ["prefill", "decode"].into_iter().zip(divergences).try_for_each(|(phase, divergence)| {
            let (style, word) = if divergence < bound { (Style::Green, "ok") } else { past };
            console::println(format!("{phase:8} {divergence:8.1e}  {}", Stream::Out.paint(style, word)))
        })
    };
    let differs = (Style::Red, "differs");
    let past =
        if verdict.difference.is_some() { differs } else { (Style::Green, "only by near ties of experts") };
    print([verdict.prefill_divergence, verdict.decode_divergence], past)?;
    let Some(divergences) = verdict.with_same_experts else { return Ok(()) };
    console::println("with the experts that the reference chose")?;
    print(divergences, differs)
}

fn print_json(device: &Device, verdict: &Verdict) -> Result<()> {
    let difference = verdict.difference.as_ref().map(|found| {
        json!({ "node": found.node, "op": found.op, "phase": found.phase, "relative_error": found.relative_error })
    });
    let document = json!({
        "ok": verdict.difference.is_none(),
        "tokens": verdict.tokens,
        "divergence": { "prefill": verdict.prefill_divergence, "decode": verdict.decode_divergence },
        "with_same_experts": verdict.with_same_experts.map(|[prefill, decode]| json!({ "prefill": prefill, "decode": decode })),
        "bound": verdict.bound,
        "difference": difference,
        "problem": verdict.problem().as_ref().map(json::problem),
    });
    json::print_from(device, &verdict.shares, document)
}
