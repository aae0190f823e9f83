//! Launches of `kernels/training_loss.cu`, between the products with each slab.

use bytemuck::{Pod, Zeroable};
use surefoot_core::Result;
use surefoot_core::array::{Array, Arrays, DType};
use surefoot_core::training::{Matrix, Precision, Prediction, Projection};

use super::product::project;
use super::{Placed, Training, require};
use crate::memory::Address;

/// The values in the kernels' `Running`.
const RUNNING: usize = 4;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Soften {
    logits: Placed,
    weights: Placed,
    targets: Address,
    before: Address,
    after: Address,
    fades: Address,
    first: u32,
    count: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Conclude {
    sums: Placed,
    wanted: Placed,
    gradient: Placed,
    running: Address,
    losses: Address,
}

pub fn loss(on: &Training, op: &Prediction, wants_gradient: bool) -> Result<(Array, Option<Array>)> {
    let &Prediction { hidden, targets, wanted, slabs, slab } = op;
    let (rows, wanted) = (targets.len(), on.floats(wanted)?);
    require(hidden.values.sides() == wanted.sides() && wanted.rows as usize == rows && !slabs.is_empty())?;
    let targets = on.arrays.upload(bytemuck::cast_slice(targets))?;
    let optional = |sides, precision| {
        let (matrix, placed) = wants_gradient.then(|| on.matrix(sides, precision)).transpose()?.unzip();
        Result::<_>::Ok((matrix, placed.unwrap_or_default()))
    };
    let (mut running, mut sums) = (None, None);
    for ids in slabs {
        let weight = &slab(ids.clone())?;
        let forward =
            Projection { input: hidden, weight, backward: false, update: None, bias: None, addend: None };
        let scores = project(on, &forward, None)?;
        let logits = on.floats(&scores)?;
        require(ids.len() <= logits.cols as usize)?;
        let (softened, weights) = optional(logits.sides(), Precision::Half)?;
        let (after, fades) = (on.array(DType::F32, [rows, RUNNING])?, on.array(DType::F32, [rows, 1])?);
        let work = Soften {
            logits,
            weights,
            targets: on.arrays.address(&targets, 0)?,
            before: on.table(running.as_ref(), rows * RUNNING)?,
            after: after.1,
            fades: fades.1,
            first: ids.start as u32,
            count: ids.len() as u32,
        };
        on.by_rows("train_soften", logits, &work)?;
        running = Some(after.0);
        if let Some(input) = &softened {
            let back = Projection { input, backward: true, addend: sums.as_ref(), ..forward };
            sums = Some(project(on, &back, Some(&fades.0))?);
        }
    }
    let ((made, gradient), losses) =
        (optional(wanted.sides(), Precision::Full)?, on.array(DType::F32, [rows, 1])?);
    let (sums, running) = (sums.map(Matrix::from), running.as_ref());
    let work = Conclude {
        sums: on.like(sums.as_ref(), wanted.sides())?,
        wanted,
        gradient,
        running: on.table(running, rows * RUNNING)?,
        losses: losses.1,
    };
    on.by_rows("train_conclude", wanted, &work).map(|()| (losses.0, made.map(|gradient| gradient.values)))
}
