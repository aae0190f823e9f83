//! Cross-entropy by a running softmax over slabs of the vocabulary.
//!
//! Its gradient is the mean of the output matrix's rows under the softmax, less the target's row.

use surefoot_core::Result;
use surefoot_core::array::Array;
use surefoot_core::training::{Prediction, transposed};

use super::{Training, made, reading};
use crate::arrays::product::{Additions, run_one};
use crate::memory::Disjoint;

pub fn loss(on: &Training, op: &Prediction, wants_gradient: bool) -> Result<(Array, Option<Array>)> {
    let (&Prediction { hidden, targets, wanted, slabs, slab }, width) = (op, op.wanted.sides()[1]);
    // For each row: the highest logit, the total in units of its exponential, and the target's logit.
    let mut running = vec![[f32::MIN, 0.0, 0.0]; targets.len()];
    let [mut sums, mut next] = [(); 2].map(|()| vec![0.0; if wants_gradient { wanted.len() } else { 0 }]);
    for ids in slabs {
        let matrix = slab(ids.clone())?.values;
        let weights = made(&[targets.len(), ids.len()], |logits| {
            run_one(&on.0, [&hidden.values, &transposed(&matrix)?], &Additions::default(), logits)?;
            let (running, sums) = (Disjoint::new(&mut running), Disjoint::new(&mut sums));
            on.each_row(logits, ids.len(), |row, logits| {
                let width = if wants_gradient { width } else { 0 };
                // SAFETY: each row is visited once.
                let (running, sums) =
                    unsafe { (running.part(row..row + 1), sums.part(row * width..(row + 1) * width)) };
                let [before, total, of_target] = running[0];
                let of_target =
                    *logits.get((targets[row] as usize).wrapping_sub(ids.start)).unwrap_or(&of_target);
                let [highest, more] = on.0.kernels.training().soften(logits, before);
                let fade = (before - highest).exp();
                running[0] = [highest, total * fade + more, of_target];
                sums.iter_mut().for_each(|sum| *sum *= fade);
            })
        })?;
        if wants_gradient {
            let additions = Additions { addend: Some(&sums), ..Additions::default() };
            run_one(&on.0, [&weights, &matrix], &additions, &mut next)?;
            std::mem::swap(&mut sums, &mut next);
        }
    }
    let losses = made(&[targets.len(), 1], |losses| {
        let pairs = losses.iter_mut().zip(&running);
        pairs.for_each(|(loss, [highest, total, of_target])| *loss = highest - of_target + total.ln());
        Ok(())
    })?;
    let gradient = |[rows]: [&[f32]; 1]| {
        made(wanted.sides(), |output| {
            on.each_row(output, width, |row, output| {
                for ((to, sum), wanted) in
                    output.iter_mut().zip(&sums[row * width..]).zip(&rows[row * width..])
                {
                    *to = sum / running[row][1] - wanted;
                }
            })
        })
    };
    Ok((losses, wants_gradient.then(|| reading([Some(wanted)], gradient)).transpose()?))
}
