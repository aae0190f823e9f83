//! Gives a program the rows of its [tables that stay in files](crate::Op::Lookup).
//!
//! Rewriting has put one exchange at the graph's start in their place, so no back end knows of them. The host must know a
//! step's tokens before it starts, so it first waits for the step before. A prompt's rows are read while that step runs.

use std::ops::Range;

use crate::streaming::RowCopy;
use crate::{
    Buffer, CachePart, Error, FileTable, NO_TOKEN, Output, Plan, Program, Result, SAMPLED, STEPS_IN_FLIGHT,
    Step, SwapLayout,
};

pub(crate) struct Feeding {
    inner: Box<dyn Program>,
    plan: Plan,
    /// The tokens that a slot keeps.
    kept: usize,
    /// The last tokens of each slot's sequence, oldest first.
    histories: Vec<u32>,
    /// The token of each output, as last sampled.
    sampled: Vec<u32>,
    /// That of a step that has ended before its caller came to wait for it.
    early: Option<Output>,
    is_running: bool,
    rows: Vec<Vec<f32>>,
}

impl Feeding {
    /// Prepares for `plan`, and gives what wraps its program.
    pub fn wrapper(plan: &Plan) -> impl FnOnce(Box<dyn Program>) -> Box<dyn Program> + use<> {
        let plan = plan.clone();
        move |inner| {
            let (tables, limits) = (&plan.tables, plan.limits());
            let kept = tables.iter().map(|table| table.0.span() - 1).max().unwrap_or(0);
            Box::new(Self {
                inner,
                kept,
                histories: vec![NO_TOKEN; kept * limits.state_slots],
                sampled: vec![0; limits.outputs],
                early: None,
                is_running: false,
                rows: vec![vec![]; tables.len()],
                plan,
            })
        }
    }

    fn finish(&mut self, output: &mut Output) -> Result<()> {
        self.is_running = false;
        self.inner.wait(output)?;
        self.sampled.iter_mut().zip(&output.tokens).for_each(|(kept, &token)| *kept = token);
        Ok(())
    }

    fn history(&self, slot: u32) -> Range<usize> {
        slot as usize * self.kept..(slot as usize + 1) * self.kept
    }

    /// For each row, the kept tokens before it and then its own. Leaves each sequence's last ones in its slot.
    fn spans(&mut self, step: &Step) -> Vec<u32> {
        let (mut spans, mut seen) = (vec![], vec![]);
        for sequence in step.sequences() {
            seen.clear();
            match sequence.slots.filter(|_| sequence.start > 0) {
                Some(slots) => seen.extend_from_slice(&self.histories[self.history(slots.read)]),
                None => seen.resize(self.kept, NO_TOKEN),
            }
            seen.extend(step.tokens()[sequence.rows.clone()].iter().map(|&token| {
                match token & SAMPLED {
                    0 => token,
                    _ => Some(self.sampled[(token & !SAMPLED) as usize])
                        .filter(|&id| (id as usize) < self.plan.graph().vocabulary())
                        .unwrap_or(0),
                }
            }));
            spans.extend(seen.windows(self.kept + 1).flatten());
            if let Some(history) = sequence.slots.map(|slots| self.history(slots.write)) {
                self.histories[history].copy_from_slice(&seen[seen.len() - self.kept..]);
            }
        }
        spans
    }

    /// For a step that has been checked.
    fn read(&mut self, step: &Step) -> Result<()> {
        let spans = self.spans(step);
        self.plan.tables.iter().zip(&mut self.rows).try_for_each(|(FileTable(table), rows)| {
            let own = spans.chunks(self.kept + 1).flat_map(|span| &span[span.len() - table.span()..]);
            rows.resize(step.tokens().len() * table.width(), 0.0);
            table.read(&Vec::from_iter(own.copied()), rows)
        })
    }

    /// The bytes at the end of `part` that are its tokens.
    fn own_bytes(&self, part: CachePart) -> usize {
        if matches!(part, CachePart::Slot(_)) { 4 * self.kept } else { 0 }
    }
}

impl Program for Feeding {
    fn run(&mut self, step: &Step) -> Result<()> {
        if usize::from(self.is_running) + usize::from(self.early.is_some()) == STEPS_IN_FLIGHT {
            return Err(Error::internal("cannot start a step", "too many have not been waited for"));
        }
        let is_known = step.tokens().iter().all(|token| token & SAMPLED == 0);
        if is_known {
            self.plan.check(step)?;
            self.read(step)?;
        }
        if self.is_running {
            let mut output = Output::default();
            self.finish(&mut output)?;
            self.early = Some(output);
        }
        // This checks the step, and pauses at once.
        self.inner.run(step)?;
        if !is_known {
            self.read(step)?;
        }
        self.inner.resume(step, &Vec::from_iter(self.rows.iter().map(Vec::as_slice)))?;
        // If the graph pauses again, the step starts only with a later leg.
        self.is_running = self.plan.legs() == 2;
        Ok(())
    }

    fn sent(&mut self, step: &Step, values: &mut [Vec<f32>]) -> Result<()> {
        self.inner.sent(step, values)
    }

    fn resume(&mut self, step: &Step, received: &[&[f32]]) -> Result<()> {
        self.inner.resume(step, received)
    }

    fn copy_rows(&mut self, copies: &[RowCopy<'_>]) -> Result<()> {
        self.inner.copy_rows(copies)
    }

    fn is_ready(&mut self) -> Result<bool> {
        if self.early.is_some() { Ok(true) } else { self.inner.is_ready() }
    }

    fn wait(&mut self, output: &mut Output) -> Result<()> {
        let Some(early) = self.early.take() else { return self.finish(output) };
        *output = early;
        Ok(())
    }

    fn copy_output(&mut self, values: Range<usize>, array: &Buffer, first: usize) -> Result<()> {
        self.inner.copy_output(values, array, first)
    }

    fn swap_layout(&self) -> Option<SwapLayout> {
        let inner = self.inner.swap_layout()?;
        Some(SwapLayout { slot_bytes: inner.slot_bytes + 4 * self.kept, ..inner })
    }

    fn save(&mut self, parts: &mut [(CachePart, &mut [u8])]) -> Result<()> {
        let (mut shares, mut ends) = (vec![], vec![]);
        for (part, bytes) in parts {
            let (share, end) = bytes.split_at_mut(bytes.len().saturating_sub(self.own_bytes(*part)));
            shares.push((*part, share));
            ends.push((*part, end));
        }
        // This refuses a slot that does not exist, or has another length.
        self.inner.save(&mut shares)?;
        for (part, end) in ends {
            let CachePart::Slot(slot) = part else { continue };
            let tokens = &self.histories[self.history(slot)];
            end.as_chunks_mut().0.iter_mut().zip(tokens).for_each(|(to, token)| *to = token.to_le_bytes());
        }
        Ok(())
    }

    fn restore(&mut self, parts: &[(CachePart, &[u8])]) -> Result<()> {
        let cut = |&(part, bytes): &(CachePart, &[u8])| bytes.len().saturating_sub(self.own_bytes(part));
        let cuts = Vec::from_iter(parts.iter().map(cut));
        self.inner.restore(&Vec::from_iter(
            parts.iter().zip(&cuts).map(|(&(part, bytes), &cut)| (part, &bytes[..cut])),
        ))?;
        for (&(part, bytes), cut) in parts.iter().zip(cuts) {
            let CachePart::Slot(slot) = part else { continue };
            let (history, tokens) = (self.history(slot), bytes[cut..].as_chunks().0);
            self.histories[history]
                .iter_mut()
                .zip(tokens)
                .for_each(|(to, &from)| *to = u32::from_le_bytes(from));
        }
        Ok(())
    }
}
