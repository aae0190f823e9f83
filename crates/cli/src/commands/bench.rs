//! `surefoot bench`.

use std::num::NonZeroUsize;

use serde_json::json;
use surefoot::tools::{self, Bytes, median};
use surefoot::{Error, ErrorKind, Options, Result, given};

use crate::args::{DrawArgs, JsonArg, ModelArgs, SpeculationArgs};
use crate::progress::Bar;
use crate::{console, json, loading};

/// Measure prefill and decode speed
#[derive(clap::Args)]
#[command(mut_arg("speculate", |it| it.help("Also time a round of speculation with the model's prediction head (mtp)")
    .value_parser(["off", "mtp"])))]
#[command(mut_arg("draft", |it| it.help("Also time a round of speculation with this small model")))]
pub struct Bench {
    #[command(flatten)]
    model: ModelArgs,

    /// Tokens in the prompt that is timed; 0 skips it
    #[arg(long, default_value_t = 512, value_name = "N")]
    prefill: usize,

    /// Tokens that each sequence decodes; 0 skips it
    #[arg(long, default_value_t = 128, value_name = "N")]
    decode: usize,

    /// Tokens that are in the cache before the clock starts
    #[arg(long, default_value_t = 0, value_name = "N")]
    depth: usize,

    /// Sequences that decode together; their tokens are summed
    #[arg(long, default_value = "1", value_name = "N")]
    batch: NonZeroUsize,

    /// Timed runs after the warm-up; the median counts
    #[arg(long, default_value = "3", value_name = "N")]
    runs: NonZeroUsize,

    /// Positions to load the model for [default: as in `run`]
    #[arg(long, value_name = "N")]
    context: Option<usize>,

    /// 0 is greedy [default: 0, or 1 for a model with experts]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,

    #[command(flatten)]
    sampling: DrawArgs,

    #[command(flatten)]
    speculation: SpeculationArgs,

    /// Drafts in such a round [default: 3]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=7))]
    drafts: Option<u8>,

    #[command(flatten)]
    json: JsonArg,
}

impl Bench {
    /// The drafts in a round, if one is to be timed.
    fn drafts(&self) -> Result<Option<usize>> {
        let SpeculationArgs { speculate, draft } = &self.speculation;
        let speculates =
            draft.is_some() || speculate.as_ref().is_some_and(|it| it.eq_ignore_ascii_case("mtp"));
        let why = match speculates {
            true if self.batch.get() > 1 || self.decode == 0 => "that takes one sequence that decodes",
            false if self.drafts.is_some() => "--drafts needs --speculate mtp or --draft",
            _ => return Ok(speculates.then_some(self.drafts.unwrap_or(3).into())),
        };
        Err(Error::new(ErrorKind::Usage, "cannot time a round", why, "See `surefoot bench --help`."))
    }

    pub fn run(mut self) -> Result<()> {
        self.model.settle(|_, _, _| {})?;
        let Self { prefill, decode, depth, context, .. } = self;
        if prefill == 0 && decode == 0 {
            let (why, fix) = ("--prefill and --decode are both 0", "Raise one of them.");
            return Err(Error::new(ErrorKind::Usage, "there is nothing to measure", why, fix));
        }
        let (batch, runs) = (self.batch.get(), self.runs.get());
        let settings = given!(self.sampling.options(Options::new()), temperature: self.temperature);
        settings.check()?;
        let (drafts, builder) = (self.drafts()?, self.model.generator(context).images(false));
        let builder = if drafts.is_some() { self.speculation.configure(builder) } else { builder };
        let bench = tools::Bench { prefill, decode, depth, batch, runs, settings, drafts };
        let model = loading::load(tools::for_bench(builder, &bench))?;
        let bar = Bar::count();
        let speeds =
            tools::bench(&model, &bench, |done, total| bar.set("measuring", done as u64, total as u64))?;
        drop(bar);

        let (prefill_rate, decode_rate) = (median(&speeds.prefill), median(&speeds.decode));
        let gb_per_s = decode_rate.map(|rate| rate * speeds.bytes_per_token / 1e9);
        let peak = speeds.peak_memory;
        if self.json.json {
            let experts = speeds.experts.map(
                |it| json!({ "count": it.count, "prefill": it.prefill, "decode": it.decode, "step": it.step }),
            );
            let document = json!({
                "prefill": prefill_rate,
                "decode": decode_rate,
                "decode_gb_per_s": gb_per_s,
                "experts": experts,
                "hit_rate": speeds.hit_rate,
                "rounds": speeds.rounds,
                "peak_memory": peak,
                "prefill_runs": speeds.prefill,
                "decode_runs": speeds.decode,
            });
            return json::print_from(model.device(), model.placement(), document);
        }
        let at_depth = if depth > 0 { format!(" at depth {depth}") } else { String::new() };
        if let Some(rate) = prefill_rate {
            console::println(format!("prefill {rate:10.1} tokens/s  ({prefill} tokens{at_depth})"))?;
        }
        if let Some((rate, gb_per_s)) = decode_rate.zip(gb_per_s) {
            let times = if batch > 1 { format!("{batch} × ") } else { String::new() };
            console::println(format!(
                "decode  {rate:10.1} tokens/s  ({times}{decode} tokens{at_depth}, {gb_per_s:.1} GB/s)"
            ))?;
        }
        for (replayed, steps) in speeds.rounds.iter().enumerate() {
            let drafts = drafts.unwrap_or(0);
            console::println(format!(
                "round   {steps:10.2} steps     ({drafts} drafts, {replayed} tokens replayed)"
            ))?;
        }
        if let Some(reached) = speeds.experts {
            let parts = [
                (reached.prefill, "prefill"),
                (reached.decode, "decode"),
                (reached.step, "a step of decode"),
            ];
            let parts = parts.iter().filter_map(|(count, part)| Some(format!("{:.1} in {part}", (*count)?)));
            let parts = parts.collect::<Vec<_>>().join(", ");
            console::println(format!("experts {:10.0} a layer   (reached: {parts})", reached.count))?;
        }
        if let Some(rate) = speeds.hit_rate {
            console::println(format!(
                "hits    {:10.1} %         (chosen experts that the card had)",
                100.0 * rate
            ))?;
        }
        peak.map_or(Ok(()), |peak| console::println(format!("memory  {:>10} at its peak", Bytes(peak))))
    }
}
