//! The paged cache, attention over it, and attention without it.

use half::f16;

use super::host::filled;
use super::math;
use crate::{Attention, CacheInfo, FullAttention, PAGE_TOKENS, Result, Step};

/// Keys and values as `[page][position in page][kv head][value]`. They start as NaN, so reading an
/// entry that was never written shows in the result.
pub(super) struct Cache {
    info: CacheInfo,
    pub keys: Vec<f16>,
    pub values: Vec<f16>,
}

impl Cache {
    pub(super) fn new(info: CacheInfo, pages: usize) -> Result<Self> {
        let len = (info.page_bytes() / 4).saturating_mul(pages as u64);
        Ok(Self { info, keys: filled(len, f16::NAN)?, values: filled(len, f16::NAN)? })
    }

    fn width(&self) -> usize {
        self.info.kv_heads * self.info.head_dim
    }

    fn offset(&self, table: &[u32], position: usize) -> usize {
        (table[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS) * self.width()
    }

    pub(super) fn write(&mut self, step: &Step, keys: &[f32], values: &[f32]) {
        let width = self.width();
        for sequence in step.sequences() {
            for (row, position) in sequence.rows.clone().zip(sequence.start..) {
                let at = self.offset(step.page_table(sequence, self.info.table), position);
                for i in 0..width {
                    self.keys[at + i] = f16::from_f32(keys[row * width + i]);
                    self.values[at + i] = f16::from_f32(values[row * width + i]);
                }
            }
        }
    }

    pub(super) fn attend(&self, step: &Step, queries: &[f32], attention: &Attention) -> Vec<f32> {
        let (head_dim, heads) = (self.info.head_dim, attention.heads);
        let mut output = vec![0.0; queries.len()];
        for sequence in step.sequences() {
            let table = step.page_table(sequence, self.info.table);
            let first = self.info.first_visible(sequence.start);
            for head in 0..heads {
                let within = head / (heads / self.info.kv_heads) * head_dim;
                let read = |half: &[f16]| -> Vec<Vec<f32>> {
                    let entry = |position| &half[self.offset(table, position) + within..][..head_dim];
                    (first..sequence.end())
                        .map(|position| entry(position).iter().map(|x| x.to_f32()).collect())
                        .collect()
                };
                let (keys, values) = (read(&self.keys), read(&self.values));
                for (row, position) in sequence.rows.clone().zip(sequence.start..) {
                    let seen = self.info.first_visible(position) - first..=position - first;
                    let at = (row * heads + head) * head_dim;
                    let scores =
                        keys[seen.clone()].iter().map(|key| math::dot(&queries[at..][..head_dim], key));
                    let weights = softmax(scores.map(|score| score * attention.scale).collect());
                    for (weight, value) in weights.iter().zip(&values[seen]) {
                        output[at..].iter_mut().zip(value).for_each(|(sum, value)| *sum += weight * value);
                    }
                }
            }
        }
        output
    }
}

pub(super) fn attend_fully(
    step: &Step,
    [queries, keys, values]: [&[f32]; 3],
    op: &FullAttention,
) -> Vec<f32> {
    let mut output = vec![0.0; queries.len()];
    for sequence in step.sequences() {
        for (row, head) in sequence.rows.clone().flat_map(|row| (0..op.heads).map(move |head| (row, head))) {
            let at =
                |row: usize| (row * op.heads + head) * op.head_dim..(row * op.heads + head + 1) * op.head_dim;
            let score = |seen| op.scale * math::dot(&queries[at(row)], &keys[at(seen)]);
            let weights = softmax(sequence.rows.clone().map(score).collect());
            for (seen, weight) in sequence.rows.clone().zip(weights) {
                output[at(row)]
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
