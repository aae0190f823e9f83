//! The short convolution. One job computes the output and only reads the slots, and a second moves them on.
//!
//! A slot is the last rows of the input, oldest first.

use std::sync::PoisonError;

use surefoot_core::{Convolution, Result, Sequence};

use super::recurrent::State;
use super::{Context, TASK_VALUES, Team};
use crate::kernels::convolution::Taps;
use crate::memory::Disjoint;

pub fn run(cx: Context, team: &mut Team, op: &Convolution, state: &State, output: &mut [f32]) -> Result<()> {
    let mut memory = state.memory.lock().unwrap_or_else(PoisonError::into_inner);
    let (channels, reach) = (state.info.channels(), state.info.taps - 1);
    let (memory, len) = (memory.as_mut_slice::<f32>(), reach * channels);
    let (input, weights, sequences) = (cx.values(op.input), cx.table(op.weights), cx.step.sequences());
    let place = |slot: u32| slot as usize * len..(slot as usize + 1) * len;

    team.split_rows(output, [channels, TASK_VALUES], |row, columns, output, _| {
        let sequence = &sequences[sequences.partition_point(|it| it.rows.end <= row)];
        let Some(slots) = sequence.slots else { return };
        let (earlier, before) = (&memory[place(slots.read)], row - sequence.rows.start);
        let mut inputs = [&[][..]; Convolution::LONGEST_REACH + 1];
        let inputs = &mut inputs[..=reach.min(sequence.start + before) / op.dilation];
        for (seen, distance) in inputs.iter_mut().zip((0..).step_by(op.dilation)) {
            *seen = match distance <= before {
                true => &input[(row - distance) * channels..],
                false => &earlier[(reach + before - distance) * channels..],
            };
        }
        let dynamic = op.dynamic.map(|it| &cx.values(it)[row * cx.width(it)..][..cx.width(it)]);
        cx.kernels.extended().convolve(&Taps { inputs, weights, channels, dynamic }, columns, output);
    })?;

    let (memory, together) = (Disjoint::new(memory), TASK_VALUES.div_ceil(len));
    let move_on = |sequence: &Sequence| {
        let Some(slots) = sequence.slots else { return };
        let fresh = sequence.rows.len().min(reach) * channels;
        // SAFETY: `Plan::check` has seen that no other sequence uses this slot.
        let slot = unsafe { memory.part(place(slots.write)) };
        if sequence.start == 0 {
            slot[..len - fresh].fill(0.0);
        } else if slots.read == slots.write {
            slot.copy_within(fresh.., 0);
        } else {
            // SAFETY: `Plan::check` has seen that no sequence writes this slot.
            slot[..len - fresh].copy_from_slice(&unsafe { memory.view(place(slots.read)) }[fresh..]);
        }
        slot[len - fresh..].copy_from_slice(&input[sequence.rows.end * channels - fresh..][..fresh]);
    };
    team.run(sequences.len().div_ceil(together), &|task, _| {
        sequences[task * together..].iter().take(together).for_each(move_on);
    })
}
