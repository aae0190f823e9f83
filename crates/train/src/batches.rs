//! Which rows each step takes, and how they are packed for a pass.

use std::ops::Range;

use surefoot_tensor::split_mix;

use crate::data::{Example, Row};

/// The rows of every epoch in turn, each epoch in an order that only its number and the seed decide.
pub(crate) struct Batches<'a> {
    rows: &'a [Row],
    seed: u64,
    epoch: Option<(u64, Vec<usize>)>,
}

impl<'a> Batches<'a> {
    pub fn new(rows: &'a [Row], seed: u64) -> Self {
        Self { rows, seed, epoch: None }
    }

    /// The examples of a step of `size` rows, counted from 0.
    pub fn of_step(&mut self, step: usize, size: usize) -> Vec<&'a Example> {
        let (rows, first) = (self.rows, step as u64 * size as u64);
        (first..first + size as u64).flat_map(|place| &rows[self.row_at(place)]).collect()
    }

    fn row_at(&mut self, place: u64) -> usize {
        let count = self.rows.len();
        let epoch = place / count as u64;
        self.epoch.take_if(|known| known.0 != epoch);
        let (_, order) = self.epoch.get_or_insert_with(|| {
            let mut draw = split_mix(self.seed ^ (epoch + 1).rotate_right(24));
            let mut order = Vec::from_iter(0..count);
            (1..count).for_each(|at| order.swap(at, (draw() % (at as u64 + 1)) as usize));
            (epoch, order)
        });
        order[(place % count as u64) as usize]
    }
}

/// Sequences end to end, with no padding. None sees another.
#[derive(Default)]
pub(crate) struct Pack {
    pub tokens: Vec<u32>,
    pub positions: Vec<u32>,
    pub sequences: Vec<Range<usize>>,
    /// The rows that predict something, and the token that each should predict.
    pub wanted: Vec<Range<usize>>,
    pub targets: Vec<u32>,
}

/// Packs of up to `most` tokens. A longer example has one to itself.
pub(crate) fn pack<'a>(examples: impl IntoIterator<Item = &'a Example>, most: usize) -> Vec<Pack> {
    let (mut packs, mut open) = (vec![], Pack::default());
    for Example { tokens, spans } in examples {
        let fed = &tokens[..tokens.len() - 1];
        if !open.tokens.is_empty() && open.tokens.len() + fed.len() > most {
            packs.push(std::mem::take(&mut open));
        }
        let first = open.tokens.len();
        open.tokens.extend(fed);
        open.positions.extend(0..fed.len() as u32);
        open.sequences.push(first..first + fed.len());
        for span in spans {
            let rows = first + span.start - 1..first + span.end - 1;
            match open.wanted.last_mut() {
                Some(last) if last.end == rows.start => last.end = rows.end,
                _ => open.wanted.push(rows),
            }
            open.targets.extend(&tokens[span.clone()]);
        }
    }
    packs.push(open);
    packs
}
