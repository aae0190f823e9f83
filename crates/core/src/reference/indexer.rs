//! The indexer's cache of keys, and its choice among them.

use half::f16;

use super::attention::Cache;
use super::math::dot;
use crate::{Indexer, PAGE_TOKENS, Step};

/// Writes the step's keys, and gives each row's groups. A key's first half lies among the cache's keys, and its second
/// among the values.
pub(super) fn choose(cache: &mut Cache, step: &Step, op: &Indexer, [queries, keys]: [&[f32]; 2]) -> Vec<f32> {
    let (&Indexer { heads, head_dim, group, chosen, .. }, mut output) = (op, vec![]);
    for sequence in step.sequences() {
        let table = step.page_table(sequence, cache.info.table);
        let bytes_of = |number: usize| {
            let position = number * group;
            let first =
                (table[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS) / group;
            first * head_dim..(first + 1) * head_dim
        };
        for (row, position) in sequence.rows.clone().zip(sequence.start..) {
            let complete = (position + 1) / group;
            if (position + 1).is_multiple_of(group) {
                let key = keys[row * head_dim..][..head_dim].iter();
                let bytes = Vec::from_iter(key.flat_map(|&x| f16::from_f32(x).to_le_bytes()));
                cache.keys[bytes_of(complete - 1)].copy_from_slice(&bytes[..head_dim]);
                cache.values[bytes_of(complete - 1)].copy_from_slice(&bytes[head_dim..]);
            }
            let score = |number| -> f32 {
                let bytes = [&cache.keys[bytes_of(number)], &cache.values[bytes_of(number)]].concat();
                let key =
                    Vec::from_iter(bytes.as_chunks().0.iter().map(|&it| f16::from_le_bytes(it).to_f32()));
                let query = queries[row * heads * head_dim..][..heads * head_dim].chunks(head_dim);
                // Adding zero makes -0 equal to 0.
                query.map(|head| dot(head, &key).max(0.0)).sum::<f32>() + 0.0
            };
            let (scores, mut ranked) =
                (Vec::from_iter((0..complete).map(score)), Vec::from_iter(0..complete));
            ranked.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
            ranked.truncate(chosen);
            ranked.sort_unstable();
            output.extend((0..chosen).map(|rank| ranked.get(rank).map_or(-1.0, |&number| number as f32)));
        }
    }
    output
}
