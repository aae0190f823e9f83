//! The paged cache, attention over it, and attention without it.

use std::ops::Range;

use half::f16;

use super::host::filled;
use super::math;
use crate::{Attention, CacheFormat, CacheInfo, FullAttention, PAGE_TOKENS, Result, Step};

/// Keys and values as `[page][position in page][kv head]`. They start as NaN, so reading an
/// entry that was never written shows in the result.
pub(super) struct Cache {
    pub info: CacheInfo,
    pub keys: Vec<u8>,
    pub values: Vec<u8>,
}

/// The numbers of an [`Attention`]'s extras. Those that it lacks are empty.
pub(super) struct Extras<'a> {
    /// One row for all tokens, or a row for each.
    pub sinks: Vec<f32>,
    /// The queries, and the table's rows.
    pub bias: Option<(&'a [f32], Vec<Vec<f32>>)>,
    /// A row for each token.
    pub groups: Vec<&'a [f32]>,
}

impl Extras<'_> {
    /// For the query head that has this number in the step.
    fn bias(&self, head: usize, distance: usize) -> f32 {
        let Some((queries, table)) = &self.bias else { return 0.0 };
        table.get(distance).map_or(0.0, |row| math::dot(&queries[head * row.len()..][..row.len()], row))
    }
}

/// The largest magnitude of an 8-bit level.
const TOP_LEVEL: f32 = 127.0;

/// Stores a head. In 8 bits, each group is its scale and then its levels.
fn encode(format: CacheFormat, head: &[f32], bytes: &mut [u8]) {
    match format {
        CacheFormat::F16 => {
            bytes
                .as_chunks_mut()
                .0
                .iter_mut()
                .zip(head)
                .for_each(|(to, &x)| *to = f16::from_f32(x).to_le_bytes());
        }
        CacheFormat::Q8_0 => {
            for (group, bytes) in
                head.chunks(CacheFormat::GROUP).zip(bytes.chunks_mut(2 + CacheFormat::GROUP))
            {
                // NaN is the largest magnitude in this order, so it is not lost.
                let largest = group.iter().map(|x| x.abs()).max_by(f32::total_cmp).unwrap_or(0.0);
                let scale = f16::from_f32(largest / TOP_LEVEL);
                bytes[..2].copy_from_slice(&scale.to_le_bytes());
                for (level, x) in bytes[2..].iter_mut().zip(group) {
                    *level = (x / scale.to_f32()).round_ties_even().clamp(-TOP_LEVEL, TOP_LEVEL) as i8 as u8;
                }
            }
        }
    }
}

fn decode(format: CacheFormat, bytes: &[u8]) -> Vec<f32> {
    let half = |bytes: &[u8]| f16::from_le_bytes([bytes[0], bytes[1]]).to_f32();
    match format {
        CacheFormat::F16 => bytes.chunks(2).map(half).collect(),
        CacheFormat::Q8_0 => bytes
            .chunks(2 + CacheFormat::GROUP)
            .flat_map(|group| group[2..].iter().map(move |&level| half(group) * f32::from(level as i8)))
            .collect(),
    }
}

impl Cache {
    pub(super) fn new(info: CacheInfo, pages: usize) -> Result<Self> {
        let len = (info.page_bytes() / 2).saturating_mul(pages as u64);
        Ok(Self { info, keys: filled(len, u8::MAX)?, values: filled(len, u8::MAX)? })
    }

    /// The bytes of one head at one position.
    fn entry(&self, table: &[u32], position: usize, kv_head: usize) -> Range<usize> {
        let slot = table[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS;
        let (index, len) =
            (slot * self.info.kv_heads + kv_head, self.info.format.head_bytes(self.info.head_dim));
        index * len..(index + 1) * len
    }

    pub(super) fn write(&mut self, step: &Step, keys: &[f32], values: &[f32]) {
        let CacheInfo { kv_heads, head_dim, format, .. } = self.info;
        for sequence in step.sequences() {
            for (row, position) in sequence.rows.clone().zip(sequence.start..) {
                for head in 0..kv_heads {
                    let entry = self.entry(step.page_table(sequence, self.info.table), position, head);
                    let at = (row * kv_heads + head) * head_dim;
                    encode(format, &keys[at..][..head_dim], &mut self.keys[entry.clone()]);
                    encode(format, &values[at..][..head_dim], &mut self.values[entry]);
                }
            }
        }
    }

    pub(super) fn attend(
        &self,
        step: &Step,
        queries: &[f32],
        attention: &Attention,
        extras: &Extras,
    ) -> Vec<f32> {
        let (head_dim, heads) = (self.info.head_dim, attention.heads);
        let mut output = vec![0.0; queries.len()];
        for sequence in step.sequences() {
            let table = step.page_table(sequence, self.info.table);
            let first = self.info.first_visible(sequence.start);
            for head in 0..heads {
                let kv_head = head / (heads / self.info.kv_heads);
                let read = |half: &[u8]| -> Vec<Vec<f32>> {
                    let entry =
                        |position| decode(self.info.format, &half[self.entry(table, position, kv_head)]);
                    (first..sequence.end()).map(entry).collect()
                };
                let (keys, values) = (read(&self.keys), read(&self.values));
                for (row, position) in sequence.rows.clone().zip(sequence.start..) {
                    let end = if attention.sees_ahead { sequence.end() } else { position + 1 };
                    let mut seen = Vec::from_iter(self.info.first_visible(position)..end);
                    if let Some(group) = attention.selection.map(|it| it.group) {
                        let is_kept =
                            |it| it == (position + 1) / group || extras.groups[row].contains(&(it as f32));
                        seen.retain(|seen| is_kept(seen / group));
                    }
                    let (number, at) = (row * heads + head, (row * heads + head) * head_dim);
                    let score = |&seen: &usize| {
                        math::dot(&queries[at..][..head_dim], &keys[seen - first]) * attention.scale
                            + extras.bias(number, position.abs_diff(seen))
                    };
                    let sink = number.checked_rem(extras.sinks.len()).map(|at| extras.sinks[at]);
                    for (weight, seen) in
                        softmax(seen.iter().map(score).chain(sink).collect()).iter().zip(seen)
                    {
                        let value = &values[seen - first];
                        output[at..].iter_mut().zip(value).for_each(|(sum, value)| *sum += weight * value);
                    }
                }
            }
        }
        output
    }
}

/// `bias` has the rows of the op's table, if it has one.
pub(super) fn attend_fully(
    step: &Step,
    [queries, keys, values]: [&[f32]; 3],
    op: &FullAttention,
    bias: &[Vec<f32>],
) -> Vec<f32> {
    let mut output = vec![0.0; queries.len()];
    let place = |number: usize| number * op.head_dim..(number + 1) * op.head_dim;
    for sequence in step.sequences() {
        for (row, head) in sequence.rows.clone().flat_map(|row| (0..op.heads).map(move |head| (row, head))) {
            let own = place(row * op.heads + head);
            let at = |seen: usize| place(seen * op.kv_heads + head / (op.heads / op.kv_heads));
            let seen =
                sequence.rows.clone().filter(|seen| op.reach.is_none_or(|it| seen.abs_diff(row) <= it));
            let score = |seen: usize| {
                let column = |table: &Vec<f32>| {
                    table[(seen + table.len() / 2).saturating_sub(row).min(table.len() - 1)]
                };
                op.scale * math::dot(&queries[own.clone()], &keys[at(seen)])
                    + bias.get(head).map_or(0.0, column)
            };
            for (weight, seen) in softmax(seen.clone().map(score).collect()).into_iter().zip(seen) {
                output[own.clone()]
                    .iter_mut()
                    .zip(&values[at(seen)])
                    .for_each(|(sum, value)| *sum += weight * value);
            }
        }
    }
    output
}

fn softmax(scores: Vec<f32>) -> Vec<f32> {
    let largest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let weights: Vec<f32> = scores.iter().map(|score| (score - largest).exp()).collect();
    let total = weights.iter().map(|&weight| f64::from(weight)).sum::<f64>() as f32;
    weights.iter().map(|weight| weight / total).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stored(head: &[f32]) -> Vec<f32> {
        let mut bytes = vec![0; CacheFormat::Q8_0.head_bytes(head.len())];
        encode(CacheFormat::Q8_0, head, &mut bytes);
        decode(CacheFormat::Q8_0, &bytes)
    }

    #[test]
    fn each_group_rounds_to_its_own_scale() {
        let mut head = [0.0; 67];
        head[..3].copy_from_slice(&[-254.0, 2.9, 3.1]);
        head[64..].copy_from_slice(&[63.5, -0.3, 0.2]);
        let found = stored(&head);
        assert_eq!((&found[..3], &found[64..]), (&[-254.0, 2.0, 4.0][..], &[63.5, -0.5, 0.0][..]));
        assert_eq!(found[3..64], [0.0; 61]);
    }

    #[test]
    fn what_cannot_be_stored_never_becomes_a_number() {
        for wild in [f32::NAN, -f32::NAN, f32::NEG_INFINITY, 1e9] {
            assert!(!stored(&[1.0, wild, 2.0])[1].is_finite(), "{wild}");
        }
    }
}
