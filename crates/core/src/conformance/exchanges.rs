//! Cases for steps that pause to exchange values with the host, and for matrices that stream from it.

use std::collections::HashMap;
use std::sync::Arc;

use super::Suite;
use super::case::{Case, Draft, Manner, tolerance};
use crate::panels::{self, PANEL_ROWS, Panels};
use crate::streaming::{Origin, RowCopy, Window};
use crate::{
    Backend, Bindings, Buffer, EXPERT_ROWS, Error, Format, Fusion, NormKind, Op, Output, Plan, Program,
    Result, Value, WeightInfo,
};

/// Steps of one token each, a padded batch of them, and prompts.
const TURNS: &[&[(usize, usize)]] = &[
    &[(0, 5), (1, 3), (2, 70)],
    &[(0, 1)],
    &[(0, 1), (1, 1), (2, 1)],
    &[(2, 1), (1, 1), (0, 1)],
    &[(1, 1)],
    &[(0, 9)],
];

/// What the host gives back for these values: each doubled, in the reverse order.
fn mirror(draft: &mut Draft, sent: &[Value]) -> Vec<Value> {
    let shapes: Vec<_> = sent.iter().rev().map(|&value| draft.graph.shape(value)).collect();
    draft.graph.exchange(sent, &shapes)
}

/// Values cross at awkward widths, before and after attention and the choice of rows.
fn crossing(wants: fn(usize) -> bool) -> Result<Case> {
    let mut draft = Draft::default();
    draft.graph.exchange(&[], &[]);
    let x = draft.input(64, 1.0)?;
    let narrow = draft.linear(x, Format::F16, 37, false)?;
    let back = mirror(&mut draft, &[x, narrow]);
    draft.graph.exchange(&[], &[]);
    let query = draft.linear(back[0], Format::F16, 64, false)?;
    let mixed = draft.graph.attention([query, back[1], back[1]], 32, None, 0.05)?;
    let (sum, selected) = (draft.graph.add(mixed, x)?, draft.graph.select(mixed)?);
    let back = mirror(&mut draft, &[selected, sum]);
    let sum = draft.graph.select(back[0])?;
    let output = draft.graph.add(sum, back[1])?;
    let output = mirror(&mut draft, &[output])[0];
    draft.with_wanted(output, 2.0 * tolerance(Format::F16), TURNS, wants)
}

/// Two legs, whose matrices differ in shape and format and share their memory.
fn streamed(format: Format) -> Result<Case> {
    let mut draft = Draft::default();
    let width =
        if format.is_float() { 203 } else { format.block_len() * 300_usize.div_ceil(format.block_len()) };
    let x = draft.input(width, 1.0)?;
    draft.graph.exchange(&[], &[]);
    let normed = draft.norm(x, NormKind::Rms, width)?;
    let inner = draft.linear(normed, format, 165, false)?;
    draft.graph.exchange(&[], &[]);
    let output = draft.linear(inner, Format::F16, 96, true)?;
    let mut case = draft.with_counts(output, tolerance(format) + tolerance(Format::F16), &[40, 1, 3])?;
    case.manner = Manner::Streamed;
    Ok(case)
}

pub(super) fn add(suite: &mut Suite) {
    suite.add("exchange of all rows", || crossing(|_| true));
    suite.add("exchange of some rows or none", || crossing(|row| row % 4 == 2));
    for format in Format::ALL {
        suite.add(format!("streamed {format}"), move || streamed(format));
    }
}

/// Runs each step of `case`, and calls `before` with the number of each leg but the first.
pub(super) fn run_legs(
    case: &Case,
    program: &mut dyn Program,
    mut before: impl FnMut(&mut dyn Program, usize) -> Result<()>,
) -> Result<Vec<Output>> {
    let mut outputs = vec![Output::default(); case.steps.len()];
    for (step, output) in case.steps.iter().zip(&mut outputs) {
        program.run(step)?;
        let exchanges = case.graph.nodes().iter().filter(|node| matches!(node.op, Op::Exchange(_)));
        for (leg, node) in (1..).zip(exchanges) {
            let mut values = vec![vec![f32::NAN]; node.outputs.len()];
            if !values.is_empty() {
                program.sent(step, &mut values)?;
            }
            values.iter_mut().flatten().for_each(|value| *value *= 2.0);
            before(program, leg)?;
            program.resume(step, &values.iter().rev().map(Vec::as_slice).collect::<Vec<_>>())?;
        }
        program.wait(output)?;
    }
    Ok(outputs)
}

struct Packed(WeightInfo, Vec<u8>);

impl Packed {
    fn new(info: &WeightInfo, rows: &[u8]) -> Self {
        let (size, stride) = (info.row_bytes(), panels::row_bytes(info));
        let mut bytes = vec![0; info.rows.next_multiple_of(PANEL_ROWS) * stride];
        for (rows, panel) in rows.chunks(PANEL_ROWS * size).zip(bytes.chunks_mut(PANEL_ROWS * stride)) {
            panels::pack(info.format, rows, size, panel);
        }
        Self(info.clone(), bytes)
    }
}

impl Panels for Packed {
    fn info(&self) -> &WeightInfo {
        &self.0
    }

    fn bytes(&self) -> &[u8] {
        &self.1
    }
}

/// Each matrix gets its second run of rows from a window of its own, which a copier has filled, and the rest from the
/// host. The staging memory is the least that is allowed, so it is used many times over.
pub(super) fn run_streamed(case: &Case, backend: &dyn Backend, fusions: &[Fusion]) -> Result<Vec<Output>> {
    const RUN: usize = EXPERT_ROWS;
    let streaming =
        backend.streaming().ok_or_else(|| Error::internal("cannot stream", "it is not offered"))?;
    let (graph, mut leg, mut legs) = (&case.graph, 0, HashMap::new());
    for node in graph.nodes() {
        leg += usize::from(matches!(node.op, Op::Exchange(_)));
        legs.extend(node.op.matrices().into_iter().filter(|_| leg > 0).map(|id| (leg, id.index())));
    }
    let window = |leg| {
        let info = graph.weights()[legs[&leg]].clone();
        Window { source: Arc::new(Packed::new(&info, &case.weights[legs[&leg]])), info }
    };
    let windows: Vec<_> = (1..=leg).map(window).collect();
    let staging = windows.iter().map(|it| (RUN * panels::row_bytes(&it.info)) as u64).max().unwrap_or(0);
    let (overlaid, mut copier) = (streaming.create_overlaid(&windows)?, streaming.create_copier(staging)?);
    let (mut weights, mut kept) = (case.upload(backend)?, Vec::<Buffer>::new());
    let _pinned = streaming.pin(&windows[0].source)?;
    for (leg, Window { info, source }) in (1..).zip(&windows) {
        weights[legs[&leg]] = overlaid[leg - 1].clone();
        let info = WeightInfo { rows: 3 * RUN, ..info.clone() };
        kept.extend(streaming.create_overlaid(&[Window { info, source: Arc::clone(source) }])?);
        copier.start(&[RowCopy {
            from: Origin::Host,
            rows: 0..2 * RUN,
            to: &kept[leg - 1],
            first_row: RUN,
        }])?;
    }
    copier.is_done(true)?;
    let plan = Plan::rewriting(graph, backend, fusions, case.limits())?.with_staging(staging);
    let bindings = Bindings::for_plan(weights, &plan, backend)?;
    run_legs(case, &mut *plan.compile(backend, bindings)?, |program, leg| {
        let (to, end) = (&overlaid[leg - 1], windows[leg - 1].info.rows);
        program.copy_rows(&[
            RowCopy { from: Origin::Host, rows: 2 * RUN..end, to, first_row: 2 * RUN },
            RowCopy { from: Origin::Window(&kept[leg - 1]), rows: 2 * RUN..3 * RUN, to, first_row: RUN },
            RowCopy { from: Origin::Host, rows: 0..RUN, to, first_row: 0 },
        ])
    })
}
