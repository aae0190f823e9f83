//! Cases for the indexer, and for attention to the positions that it chooses.

use super::Suite;
use super::attention::{LONG, MIXED, poison, tolerance};
use super::case::{Case, Draft, EXACT, Turn};
use crate::{AttentionExtras, CacheFormat, NormKind, Pairing, Result, Selection};

#[derive(Clone, Copy, Debug)]
struct Sizes {
    heads: usize,
    head_dim: usize,
    group: usize,
    chosen: usize,
}

/// Its inputs are small whole numbers, so every back end finds the same scores, many of which are equal.
fn choose(draft: &mut Draft, Sizes { heads, head_dim, group, chosen }: Sizes) -> Result<Selection> {
    let mut input = |width: usize| {
        let mut rows = Vec::from_iter(draft.input_rows(width, 1.5).into_iter().map(f32::round));
        // Token 0 overflows the cache.
        rows[..width].fill(1e9);
        draft.input_of(width, &rows)
    };
    let inputs = [input(heads * head_dim)?, input(head_dim)?];
    draft.graph.indexer(inputs, group, chosen)
}

fn alone(sizes: Sizes, turns: &[&[Turn]]) -> Result<Case> {
    let mut draft = Draft::default();
    let groups = choose(&mut draft, sizes)?.groups;
    let mut case = draft.with_turns(groups, EXACT, turns)?;
    poison(&mut case);
    Ok(case)
}

/// Normed, turned and gated, as in the models that have an indexer.
pub(super) fn attend(
    draft: &mut Draft,
    [heads, kv_heads, head_dim]: [usize; 3],
    chosen: usize,
) -> Result<crate::Value> {
    let selection = Some(choose(draft, Sizes { heads: 2, head_dim: 32, group: 4, chosen })?);
    let rope = draft.rope(1400, [head_dim, head_dim / 4], Pairing::Halves)?;
    let mut turned = |heads: usize| {
        let input = draft.input(heads * head_dim, 1.0)?;
        let normed = draft.norm(input, NormKind::Rms, head_dim)?;
        draft.graph.rope(normed, rope)
    };
    let inputs = [turned(heads)?, turned(kv_heads)?, draft.input(kv_heads * head_dim, 1.0)?];
    let extras =
        AttentionExtras { gate: Some(draft.input(heads * head_dim, 3.0)?), selection, ..Default::default() };
    draft.graph.attention_with(inputs, extras, head_dim, None, 1.5 / (head_dim as f32).sqrt())
}

pub(super) fn add(suite: &mut Suite) {
    for (sizes, turns) in [
        (Sizes { heads: 4, head_dim: 256, group: 4, chosen: 8 }, MIXED),
        (Sizes { heads: 16, head_dim: 128, group: 4, chosen: 17 }, MIXED),
        (Sizes { heads: 3, head_dim: 24, group: 2, chosen: 1 }, MIXED),
        (Sizes { heads: 1, head_dim: 32, group: 2, chosen: 512 }, LONG),
    ] {
        suite.add(format!("indexer {sizes:?}"), move || alone(sizes, turns));
    }
    for (format, shape, chosen, turns) in [
        (CacheFormat::F16, [8, 1, 256], 16, MIXED),
        (CacheFormat::F16, [6, 2, 40], 3, MIXED),
        (CacheFormat::F16, [2, 1, 32], 150, LONG),
        (CacheFormat::Q8_0, [4, 2, 64], 5, MIXED),
    ] {
        suite.add(format!("attention with a selection of {chosen}, {format} {shape:?}"), move || {
            let mut draft = Draft::default();
            let output = attend(&mut draft, shape, chosen)?;
            let mut case = draft.with_turns(output, tolerance(format), turns)?;
            case.graph = case.graph.with_cache_format(format);
            poison(&mut case);
            Ok(case)
        });
    }
}
