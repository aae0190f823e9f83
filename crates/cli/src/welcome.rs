//! `surefoot` alone: the machine's best device, and models that it holds.

use surefoot::devices::{Inventory, Request};
use surefoot::tools::{Bytes, selected};
use surefoot::{DeviceKind, Result};

use crate::columns;
use crate::console;

const MB: u64 = 1_000_000;

/// What a card's driver takes, and a vision tower.
const MARGIN: u64 = 1_000 * MB;
const MOST_SHOWN: usize = 3;

struct Suggestion {
    name: &'static str,
    /// What `fit` gives for CUDA and 32,768 tokens, or for its whole context if that is shorter.
    needs: u64,
    /// Whether a token reads so little of it that a CPU keeps up with a reader.
    is_light: bool,
    about: &'static str,
}

const fn model(name: &'static str, megabytes: u64, is_light: bool, about: &'static str) -> Suggestion {
    Suggestion { name, needs: megabytes * MB, is_light, about }
}

/// The largest first.
const SUGGESTIONS: [Suggestion; 9] = [
    model(
        "unsloth/Qwen3.5-35B-A3B-GGUF:Q4_K_M",
        22_700,
        true,
        "fast for its size; thinks, calls tools, sees images",
    ),
    model("unsloth/Qwen3.5-27B-GGUF:Q4_K_M", 19_700, false, "thinks, calls tools, sees images"),
    model(
        "unsloth/gemma-4-26B-A4B-it-GGUF:Q4_K_M",
        19_200,
        true,
        "fast for its size; thinks, calls tools, sees images",
    ),
    model("ggml-org/gpt-oss-20b-GGUF:MXFP4", 13_700, true, "fast for its size; thinks, calls tools"),
    model("LiquidAI/LFM2-8B-A1B-GGUF:Q4_K_M", 5_900, true, "fast for its size; calls tools"),
    model("unsloth/gemma-4-E4B-it-GGUF:Q4_K_M", 4_600, true, "thinks, calls tools, sees images"),
    model("unsloth/Qwen3.5-4B-GGUF:Q4_K_M", 4_400, true, "thinks, calls tools, sees images"),
    model("LiquidAI/LFM2.5-1.2B-Instruct-GGUF:Q4_K_M", 1_400, true, "small and quick; calls tools"),
    model("HuggingFaceTB/SmolLM2-135M-Instruct", 500, true, "tiny, for a first try"),
];

const COMMANDS: &str = "  surefoot run MODEL    chat, after downloading it if need be
  surefoot serve        offer the downloaded models to apps and agents, with a chat page
  surefoot list         show those that are downloaded
  surefoot --help       show every command";

/// The largest that fit in `free` bytes, and then the smallest of all.
fn suggestions(free: u64, is_card: bool) -> Vec<&'static Suggestion> {
    let [larger @ .., smallest] = &SUGGESTIONS;
    let fitting = larger.iter().filter(|it| it.needs + MARGIN <= free && (is_card || it.is_light));
    fitting.take(MOST_SHOWN).chain([smallest]).collect()
}

pub fn show() -> Result<()> {
    let inventory = Inventory::shared()?;
    let route = selected(&inventory, &Request::current()?)?;
    let device = inventory.get(route.split('+').next().unwrap_or(&route))?;
    let memory = inventory.memory_now(device).map(|(free, _)| free).or(device.free_memory());
    let free = memory.map(|free| format!(", with {} free", Bytes(free))).unwrap_or_default();
    let mut head =
        vec![columns::one_line(&format!("The best device here is {route} ({}){free}.", device.name()))];
    if inventory
        .devices()
        .iter()
        .any(|it| it.problem().is_some() && it.status() != surefoot::devices::Status::Hidden)
    {
        head.push("A device has a fault, which `surefoot doctor` explains.".into());
    }
    let row =
        |it: &Suggestion| vec![Some(it.name).into(), Some(Bytes(it.needs)).into(), Some(it.about).into()];
    let found =
        suggestions(memory.or(device.total_memory()).unwrap_or(0), device.kind() != Some(DeviceKind::Cpu));
    let table = columns::lines(&["MODELS THAT FIT", ">NEEDS", "GOOD TO KNOW"], found.into_iter().map(row));
    console::println(columns::sections(&[head, table, vec![COMMANDS.into()]]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_models_that_fit_are_suggested() {
        let sizes = |gb: u64, is_card| {
            Vec::from_iter(suggestions(gb * 1_000 * MB, is_card).iter().map(|it| it.needs / MB))
        };
        assert_eq!(sizes(8, true), [5_900, 4_600, 4_400, 500]);
        assert_eq!(sizes(24, true), [22_700, 19_700, 19_200, 500]);
        assert_eq!(sizes(24, false), [22_700, 19_200, 13_700, 500]);
        assert_eq!(sizes(2, false), [500]);
    }
}
