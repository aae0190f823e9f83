//! The slots of recurrent state, and Gated DeltaNet cut into tasks: one key head of one sequence.

use std::sync::{Mutex, PoisonError};

use surefoot_core::{DeltaNet, Result, StateInfo};

use super::{Context, Team};
use crate::kernels::recurrent::{Layer, state_lines};
use crate::memory::{Block, Disjoint, Pages};
use crate::simd::{LANES, Line};

/// One layer's state, by slot and then by key head, if it has heads.
pub struct State {
    pub info: StateInfo,
    pub slots: usize,
    pub memory: Mutex<Block>,
}

impl State {
    /// The bytes that it takes once every slot has been used.
    pub fn bytes(info: &StateInfo, slots: usize) -> u64 {
        if info.key_heads == 0 {
            return info.slot_bytes().saturating_mul(slots as u64);
        }
        let factors = [size_of::<Line>(), info.key_heads, slots];
        factors.into_iter().fold(state_lines(info), |bytes, factor| bytes.saturating_mul(factor as u64))
    }

    pub fn new(info: &StateInfo, slots: usize) -> Result<Self> {
        let memory = Block::new("the recurrent state", Self::bytes(info, slots), Pages::Small)?;
        Ok(Self { info: *info, slots, memory: Mutex::new(memory) })
    }
}

pub fn run(cx: Context, team: &mut Team, op: &DeltaNet, state: &State, output: &mut [f32]) -> Result<()> {
    let (info, mut memory) = (&state.info, state.memory.lock().unwrap_or_else(PoisonError::into_inner));
    let (memory, lines) = (Disjoint::new(memory.as_mut_slice::<Line>()), state_lines(info) as usize);
    let layer = Layer {
        input: cx.values(op.input),
        gate: cx.values(op.gate),
        decay: cx.values(op.decay),
        strength: cx.values(op.strength),
        convolution: cx.table(op.tables.convolution),
        decay_bias: cx.table(op.tables.decay_bias),
        decay_scale: cx.table(op.tables.decay_scale),
        norm: cx.normalizer(op.tables.norm),
        info,
        order: op.order,
        gate_function: op.gate_function,
        output: Disjoint::new(output),
    };
    let sequences = cx.step.sequences();
    // By head first, so that each thread's share has a part of a long prompt.
    team.run(info.key_heads * sequences.len(), &|task, scratch| {
        let (head, sequence) = (task / sequences.len(), &sequences[task % sequences.len()]);
        let Some(slots) = sequence.slots else { return };
        let place = |slot: u32| {
            let at = (slot as usize * info.key_heads + head) * lines;
            at..at + lines
        };
        // SAFETY: `Plan::check` has seen that no other sequence uses this slot, and each task has its own head.
        let state = unsafe { memory.part(place(slots.write)) };
        if sequence.start == 0 {
            state.fill([0.0; LANES]);
        } else if slots.read != slots.write {
            // SAFETY: `Plan::check` has seen that no sequence writes this slot.
            state.copy_from_slice(unsafe { memory.view(place(slots.read)) });
        }
        // SAFETY: tasks differ in their rows or in their heads.
        unsafe { cx.kernels.advance(&layer, (sequence.rows.clone(), head), state, scratch) };
    })
}
