//! Maps and sums cut into tasks: some consecutive values of the output, in one row or in several.

use surefoot_core::{Operand, Postfix, Result, Value};

use super::{Context, TASK_VALUES, Team};
use crate::kernels::map::{BLOCK, Row};

/// Values, times the terms of their expression, that are worth a task. That is a few microseconds.
const TASK_TERMS: usize = 4 * TASK_VALUES;

/// `written` has the sums of each `run` of the expression's columns. A map has runs of one.
pub fn run(
    cx: Context,
    team: &mut Team,
    (Postfix { operands, terms, .. }, run): (&Postfix, usize),
    written: Value,
    output: &mut [f32],
) -> Result<()> {
    // Each has the values from one of its rows to the next.
    let mut sources = [(&[][..], 0); Postfix::MOST_OPERANDS];
    for (source, operand) in sources.iter_mut().zip(operands) {
        *source = match *operand {
            Operand::Value(value) => (cx.values(value), cx.width(value)),
            Operand::Table(table) => (cx.table(table), 0),
        };
    }
    let len = (TASK_TERMS / terms.len()).next_multiple_of(BLOCK).div_ceil(run);
    team.split_rows(output, [cx.width(written), len], |row, columns, output, scratch| {
        let operands = sources.map(|(values, stride)| &values[row * stride..]);
        // Where the rows are not tokens, no term reads it.
        let position = cx.step.positions().get(row).map_or(0.0, |&position| position as f32);
        cx.kernels.extended().sum(&Row { terms, operands, position }, (columns, run), output, scratch);
    })
}
