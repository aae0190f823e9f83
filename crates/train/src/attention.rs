//! Causal attention and its derivative, a block of queries at a time. No scores are kept between the two.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use surefoot_core::CacheInfo;

use crate::rows::{accumulate, stacked};
use crate::{Result, Tensor};

/// Added to the scores of keys that a query does not see. Shaders need not keep infinities.
const UNSEEN: f32 = -1e30;

/// By how far the queries start after the keys, how many they are, and the window.
type Masks = HashMap<(usize, usize, Option<usize>), Tensor>;

pub(crate) struct Sequences {
    pub rows: Vec<Range<usize>>,
    pub masks: Mutex<Masks>,
}

pub(crate) struct Attention {
    pub shape: CacheInfo,
    pub scale: f32,
    /// Queries, keys and values, with a row for each token.
    pub inputs: [Tensor; 3],
    pub sequences: Arc<Sequences>,
    /// The most scores in a block.
    pub block_values: usize,
}

/// Its tensors are `[key heads, rows, values]`. The query heads that share a key head follow each other.
struct Block {
    queries: Range<usize>,
    keys: Range<usize>,
    operands: [Tensor; 3],
    weights: Tensor,
}

impl Attention {
    fn by_head(&self, x: &Tensor, rows: &Range<usize>) -> Result<Tensor> {
        let CacheInfo { kv_heads, head_dim, .. } = self.shape;
        let heads = x.shape()[1] / head_dim;
        let heads_first =
            x.narrow(0, rows.start, rows.len())?.reshape(&[rows.len(), heads, head_dim])?.transpose(0, 1)?;
        heads_first.reshape(&[kv_heads, heads / kv_heads * rows.len(), head_dim])
    }

    fn by_token(&self, x: &Tensor, rows: &Range<usize>) -> Result<Tensor> {
        let (rows, head_dim) = (rows.len(), self.shape.head_dim);
        x.reshape(&[x.len() / rows / head_dim, rows, head_dim])?
            .transpose(0, 1)?
            .reshape(&[rows, x.len() / rows])
    }

    fn blocks(&self, sequence: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let heads = self.inputs[0].shape()[1] / self.shape.head_dim;
        let (rows, end) = (1 << (self.block_values / heads / sequence.len()).max(16).ilog2(), sequence.end);
        sequence.clone().step_by(rows).map(move |first| first..end.min(first + rows))
    }

    fn block(&self, sequence: &Range<usize>, queries: Range<usize>) -> Result<Block> {
        let keys = sequence.start + self.shape.first_visible(queries.start - sequence.start)..queries.end;
        let (lead, [query, key, value]) = (queries.start - keys.start, &self.inputs);
        let mut masks = self.sequences.masks.lock().unwrap_or_else(PoisonError::into_inner);
        let mask = match masks.entry((lead, queries.len(), self.shape.window)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let row = |at: usize| {
                    let seen = self.shape.first_visible(at)..=at;
                    (0..keys.len()).map(move |key| if seen.contains(&key) { 0.0 } else { UNSEEN })
                };
                let values: Vec<f32> = (lead..keys.len()).flat_map(row).collect();
                place.insert(Tensor::from_slice(&values, &[queries.len(), keys.len()], query.device())?)
            }
        };
        let query = self.by_head(query, &queries)?.mul(f64::from(self.scale))?;
        let (key, value) = (self.by_head(key, &keys)?, self.by_head(value, &keys)?);
        let scores = query.matmul(&key.transpose(1, 2)?)?;
        let masked = scores.reshape(&[scores.len() / mask.len(), queries.len(), keys.len()])?.add(&*mask)?;
        let weights = masked.softmax(2)?.reshape(scores.shape())?;
        Ok(Block { queries, keys, operands: [query, key, value], weights })
    }

    pub fn forward(&self) -> Result<Tensor> {
        let mut parts = vec![];
        for sequence in &self.sequences.rows {
            for queries in self.blocks(sequence) {
                let Block { queries, operands: [.., value], weights, .. } = self.block(sequence, queries)?;
                parts.push(self.by_token(&weights.matmul(&value)?, &queries)?);
            }
        }
        stacked(&parts)
    }

    /// The gradients of the three inputs, given the `output` and its gradient.
    pub fn back(&self, output: &Tensor, gradient: &Tensor) -> Result<[Tensor; 3]> {
        let (mut parts, products): ([Vec<Tensor>; 3], _) = (Default::default(), output.mul(gradient)?);
        for sequence in &self.sequences.rows {
            let mut sums: [Option<Tensor>; 2] = [None, None];
            for queries in self.blocks(sequence) {
                let Block { queries, keys, operands: [query, key, value], weights } =
                    self.block(sequence, queries)?;
                let gradient = self.by_head(gradient, &queries)?;
                let mean = self.by_head(&products, &queries)?.totals()?;
                let of_scores = gradient.matmul(&value.transpose(1, 2)?)?.sub(&mean)?.mul(&weights)?;
                parts[0].push(self.by_token(&of_scores.matmul(&key)?.mul(f64::from(self.scale))?, &queries)?);
                for (sum, (factors, rows)) in sums.iter_mut().zip([(of_scores, query), (weights, gradient)]) {
                    // The smaller operand is the one that is read across its rows.
                    let part = rows.transpose(1, 2)?.matmul(&factors)?.transpose(1, 2)?;
                    let part = self
                        .by_token(&part, &keys)?
                        .padded(0, [keys.start - sequence.start, sequence.end - keys.end])?;
                    accumulate(sum, part)?;
                }
            }
            parts[1..].iter_mut().zip(sums).for_each(|(parts, sum)| parts.extend(sum));
        }
        Ok([stacked(&parts[0])?, stacked(&parts[1])?, stacked(&parts[2])?])
    }
}
