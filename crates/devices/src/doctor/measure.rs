//! Times a device's memory and its matrix products, through the kernels that models use.

use std::time::{Duration, Instant};

use surefoot_core::{
    Backend, Bindings, DeviceKind, Format, GraphBuilder, Index, Limits, Output, PIECE_ROWS, Plan, Projection,
    Result, Sampling, Step,
};

use crate::selection::Opened;

/// The side of each matrix. In F16 one takes 32 MiB.
const WIDTH: usize = 4096;
const MATRIX_BYTES: u64 = (2 * WIDTH * WIDTH) as u64;

/// Each rate is the best of the steps that fit in this time, and of three at least.
const TIME: Duration = Duration::from_millis(300);

/// What a device was measured to do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rates {
    /// Bytes of F16 weights read in a second by matrix-vector products, which bounds decoding.
    pub bandwidth: f64,
    /// Operations in a second of products with F16 matrices, which bounds prefill.
    pub flops: f64,
}

/// Takes a few seconds, and up to 2 GiB or half of the device's free memory.
pub fn measure(opened: &Opened) -> Result<Rates> {
    let backend = opened.backend().as_ref();
    // The weights must be far larger than any cache, and a slow device must not be given long steps.
    let (matrices, product) = match backend.describe().kind {
        DeviceKind::Discrete => (64, [4, 4096]),
        DeviceKind::Integrated => (16, [1, 512]),
        DeviceKind::Cpu => (16, [1, 256]),
        _ => (2, [1, 32]),
    };
    let room = opened.memory().map_or(matrices, |memory| memory.free / 2 / MATRIX_BYTES);
    let matrices = matrices.min(room).max(1);
    let [layers, tokens] = product;
    Ok(Rates {
        bandwidth: (matrices * MATRIX_BYTES) as f64 / seconds(backend, matrices as usize, 1)?,
        flops: (2 * layers * tokens * WIDTH * WIDTH) as f64 / seconds(backend, layers, tokens)?,
    })
}

/// The time of one step of `tokens` rows through a chain of `layers` matrices.
fn seconds(backend: &dyn Backend, layers: usize, tokens: usize) -> Result<f64> {
    let mut graph = GraphBuilder::new();
    let table = graph.matrix("input", Format::F16, PIECE_ROWS, WIDTH)?;
    let mut value = graph.embed(table, Index::Token, 1.0)?;
    for _ in 0..layers {
        let weight = graph.matrix("matrix", Format::F16, WIDTH, WIDTH)?;
        value = graph.linear(value, Projection { weight, bias: None })?;
    }
    let output = graph.select(value)?;
    let graph = graph.finish(output)?;
    let limits = Limits::new(tokens, 1, 1, tokens, vec![]);
    let plan = Plan::for_backend(&graph, backend, limits)?;
    backend.check(plan.graph())?;

    // Zeros would flatter a card, which draws less power on them. ±1/64 keeps the rows' size as it is.
    let mut state = 1_u64;
    let mut draw = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (0x2400 | (state >> 48) as u16 & 0x80ff).to_le_bytes()
    };
    let piece: Vec<u8> = (0..PIECE_ROWS * WIDTH).flat_map(|_| draw()).collect();
    let mut bindings = Bindings::default();
    for info in graph.weights() {
        let weight = backend.create_weight(info)?;
        (0..info.rows).step_by(PIECE_ROWS).try_for_each(|row| backend.upload(&weight, row, &piece))?;
        bindings.weights.push(weight);
    }
    let mut program = plan.compile(backend, bindings)?;

    let (mut step, mut output) = (Step::default(), Output::default());
    let ids: Vec<u32> = (0..tokens).map(|token| (token % PIECE_ROWS) as u32).collect();
    let rows = step.push_sequence::<&[u32]>(&ids, 0, &[], None);
    step.want(rows.end - 1, Sampling::GREEDY, &[], &[]);
    step.read_output();
    let (start, mut best, mut runs) = (Instant::now(), Duration::MAX, 0);
    while runs < 3 || start.elapsed() < TIME {
        let run = Instant::now();
        program.run(&step)?;
        program.wait(&mut output)?;
        (best, runs) = (best.min(run.elapsed()), runs + 1);
    }
    Ok(best.as_secs_f64())
}
