//! Whether a checkpoint is of the run that is asked for.

use serde_json::{Map, Value};
use surefoot_core::Graph;
use surefoot_core::setting;
use surefoot_models::Weights;

use crate::data::Data;
use crate::folder::History;
use crate::{Error, ErrorKind, Problem, Result};

/// The settings that hold a [`data_digest`], or the empty string where there is no such file.
pub(crate) const DATA: [&str; 2] = ["data or context", "validation data"];

/// FNV-1a, which is the same in every release.
pub(crate) fn digest(words: impl IntoIterator<Item = u32>) -> String {
    let mix = |hash: u64, word| (hash ^ u64::from(word)).wrapping_mul(0x100_0000_01b3);
    format!("{:016x}", words.into_iter().fold(0xcbf2_9ce4_8422_2325, mix))
}

pub(crate) fn data_digest(data: &Data) -> String {
    let examples = data.rows.iter().flatten();
    digest(
        examples
            .flat_map(|it| it.spans.iter().map(|span| span.start as u32).chain(it.tokens.iter().copied())),
    )
}

/// The first row of each weight tells models apart, and takes no time to read.
pub(crate) fn model_digest(graph: &Graph, weights: &Weights, count: usize) -> Result<String> {
    let (mut all, mut row) = (vec![], vec![]);
    for index in (0..count).filter(|&index| graph.weights()[index].role == surefoot_core::Role::Matrix) {
        weights.read(index, 0..1, &mut row)?;
        all.extend(row.iter().map(|&byte| u32::from(byte)));
    }
    Ok(digest(all))
}

/// The releases that wrote version 1 made other tokens of some rows, so its digests cannot tell whether the data
/// is the same. They give way to those of `now`, and the user is told if that changes any.
pub(crate) fn migrate(history: &mut History, now: &Map<String, Value>) -> Option<Problem> {
    let mut differs = false;
    for name in DATA.into_iter().filter(|_| history.is_version_1) {
        if let (Some(before), Some(now)) = (history.settings.get_mut(name), now.get(name))
            && *before != ""
            && now != ""
        {
            differs |= std::mem::replace(before, now.clone()) != *now;
        }
    }
    differs.then(|| {
        Problem::new(
            "training goes on with other tokens than it started with",
            "an earlier release wrote the checkpoint, and either it read some rows otherwise or the data has changed",
            "Check that the data and the context are the same. To learn from the right tokens alone, start afresh.",
        )
    })
}

/// Refuses to resume a run that was started otherwise.
pub(crate) fn require_same(before: &Map<String, Value>, now: &Map<String, Value>) -> Result<()> {
    let Some(name) = now.keys().find(|&name| before.get(name) != now.get(name)) else { return Ok(()) };
    let was =
        before.get(name).and_then(Value::as_str).filter(|was| was.len() < 16 && was.parse::<f64>().is_ok());
    let (was, lora) = (was.map(|was| format!(" ({was})")).unwrap_or_default(), setting("lora"));
    let why = format!("the checkpoint's run differs in its {name}{was}");
    let fix = format!("Give what it was started with, or start a new run from its adapter with {lora}.");
    Err(Error::new(ErrorKind::Usage, "cannot train", why, fix))
}
