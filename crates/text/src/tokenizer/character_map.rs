//! Checks SentencePiece's table of characters to replace, which the `tokenizers` crate indexes on trust.
//!
//! It is the size in bytes of a double-array trie, the trie's 32-bit units, and the replacement texts.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

/// The `Precompiled` normalizer of a table, as tokenizer.json writes it.
pub(super) fn to_json(table: &[u8]) -> Value {
    json!({"type": "Precompiled", "precompiled_charsmap": BASE64_STANDARD.encode(table)})
}

/// Whether a step of a normalizer has a table in which some text would lead out of bounds.
pub(super) fn is_damaged(step: &Value) -> bool {
    let table = || BASE64_STANDARD.decode(step.get("precompiled_charsmap")?.as_str()?).ok();
    (step["type"] == "Precompiled" || step.get("precompiled_charsmap").is_some())
        && table().and_then(|table| check(&table)).is_none()
}

fn check(table: &[u8]) -> Option<()> {
    /// Marks a unit that holds the place of a replacement, and is no node.
    const VALUE: u32 = 1 << 31;
    const HAS_VALUE: u32 = 1 << 8;
    const FAR: u32 = 1 << 9;
    /// A node's children lie within one block, at their bytes' distances.
    const BLOCK_UNITS: usize = 256;

    let (size, rest) = table.split_first_chunk()?;
    let (trie, texts) = rest.split_at_checked(u32::from_le_bytes(*size) as usize)?;
    let (units, texts) = (trie.as_chunks().0, str::from_utf8(texts).ok()?);
    let unit = |index: usize| units.get(index).copied().map(u32::from_le_bytes);
    (trie.len().is_multiple_of(4 * BLOCK_UNITS) && unit(0)? & VALUE == 0).then_some(())?;
    for (index, node) in (0..).map_while(unit).enumerate().filter(|(_, node)| node & VALUE == 0) {
        let offset = (node >> 10) << if node & FAR == 0 { 0 } else { 8 };
        let place = unit(index ^ offset as usize)? & !VALUE;
        (node & HAS_VALUE == 0 || texts.is_char_boundary(place as usize)).then_some(())?;
    }
    Some(())
}
