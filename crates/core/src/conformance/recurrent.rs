//! Cases for Gated DeltaNet, the convolution and their slots.

use super::Suite;
use super::case::{Case, Draft, EXACT, Turn};
use crate::{
    DeltaGate, DeltaTables, HeadOrder, Norm, NormKind, Result, Sampling, StateInfo, StateSlots, Step, Value,
};

/// Leaves room for the operands of a chunk's products in F16.
const TOLERANCE: f64 = 3e-3;

/// Turns shorter than the convolution, turns on and off a chunk's edge, and batches that a GPU would pad.
const MIXED: &[&[Turn]] = &[
    &[(0, 64), (1, 1)],
    &[(0, 1)],
    &[(0, 1)],
    &[(1, 2), (2, 70), (0, 1)],
    &[(2, 1), (0, 1), (1, 1)],
    &[(2, 1), (0, 1), (1, 1)],
    &[(0, 1), (1, 1), (2, 1)],
    &[(0, 131), (2, 3), (3, 2)],
    &[(0, 1)],
    &[(1, 17), (3, 1)],
    &[(1, 1), (0, 1)],
    &[(2, 16)],
    &[(0, 1), (3, 6), (2, 2)],
    &[(3, 1), (2, 1)],
];

const LONG: &[&[Turn]] = &[&[(0, 500)], &[(0, 1)], &[(0, 333), (1, 9)], &[(0, 1)], &[(1, 1), (0, 1)]];

/// `spread` is that of the input. Heads range from one that hardly forgets to one that keeps nothing.
pub(super) fn layer(draft: &mut Draft, info: StateInfo, order: HeadOrder, spread: f32) -> Result<Value> {
    gated_layer(draft, info, order, spread, DeltaGate::Silu)
}

fn gated_layer(
    draft: &mut Draft,
    info: StateInfo,
    order: HeadOrder,
    spread: f32,
    gate: DeltaGate,
) -> Result<Value> {
    let heads = info.value_heads;
    let inputs = [
        draft.input(info.channels(), spread)?,
        draft.input(heads * info.value_dim, 1.0)?,
        draft.input(heads, 2.0)?,
        draft.input(heads, 2.0)?,
    ];
    let taps = draft.random.values(info.taps * info.channels(), 0.0, 0.5);
    let scales: Vec<f32> = (0..heads).map(|head| [-0.3, -0.002, -40.0, -0.03][head % 4]).collect();
    let tables = DeltaTables::new(
        draft.table(info.channels(), &taps)?,
        draft.vector(heads, -1.0)?,
        draft.table(heads, &scales)?,
        Norm {
            kind: NormKind::Rms,
            gain: draft.vector(info.value_dim, 1.0)?,
            bias: None,
            epsilon: 1e-4 * spread * spread,
        },
    );
    draft.graph.delta_net_with(inputs, info, tables, order, gate)
}

/// With `runs`, each token adds its own weights for so many runs of channels.
pub(super) fn convolution(
    draft: &mut Draft,
    [channels, taps, dilation]: [usize; 3],
    runs: Option<usize>,
) -> Result<Value> {
    let (input, weights) = (draft.input(channels, 1.0)?, draft.random.values(taps * channels, 0.0, 0.5));
    let (weights, dynamic) =
        (draft.table(channels, &weights)?, runs.map(|runs| draft.input(runs * taps, 0.5)));
    draft.graph.convolution(input, weights, dilation, dynamic.transpose()?)
}

fn convolution_case(sizes: [usize; 3], runs: Option<usize>) -> Result<Case> {
    let mut draft = Draft::default();
    let output = convolution(&mut draft, sizes, runs)?;
    draft.with_turns(output, EXACT, MIXED)
}

fn case<T: AsRef<[Turn]>>(info: StateInfo, order: HeadOrder, spread: f32, turns: &[T]) -> Result<Case> {
    let mut draft = Draft::default();
    let output = layer(&mut draft, info, order, spread)?;
    draft.with_turns(output, TOLERANCE, turns)
}

/// A slot is kept while its sequence goes on, is read by several at once, and is then given to new sequences.
fn checkpoints(mut case: Case) -> Case {
    // Each is its first position, its tokens, the slot that it reads and the one that it writes.
    const STEPS: &[&[(usize, u32, u32, u32)]] = &[
        &[(0, 66, 0, 0)],
        &[(66, 1, 0, 1)],
        &[(66, 1, 0, 2), (67, 1, 1, 1), (66, 1, 0, 3)],
        &[(66, 2, 0, 2), (66, 70, 0, 1), (67, 1, 3, 4)],
        &[(0, 1, 0, 0), (68, 1, 2, 2), (136, 1, 1, 1)],
        &[(0, 2, 1, 1), (1, 1, 0, 0), (67, 5, 3, 3), (68, 1, 4, 4)],
        &[(2, 1, 1, 1), (72, 1, 3, 3)],
    ];
    case.steps.clear();
    for (at, sequences) in STEPS.iter().enumerate() {
        let mut step = Step::default();
        for &(start, count, read, write) in *sequences {
            let tokens: Vec<u32> = (0..count).map(|i| (7 * i + 11 * write + at as u32) % 61).collect();
            let rows = step.push_sequence::<&[u32]>(&tokens, start, &[], None);
            step.set_slots(StateSlots { read, write });
            rows.for_each(|row| _ = step.want(row, Sampling::GREEDY, &[], &[]));
        }
        step.read_output();
        case.steps.push(step);
    }
    case
}

pub(super) fn add(suite: &mut Suite) {
    use HeadOrder::{Grouped, Tiled};
    let published = StateInfo::new([2, 128], [4, 128], 4);
    let small = StateInfo::new([2, 16], [4, 32], 4);
    for (info, order, turns) in [
        (published, Grouped, MIXED),
        (StateInfo::new([1, 128], [3, 128], 4), Tiled, LONG),
        (StateInfo::new([2, 64], [2, 64], 2), Grouped, MIXED),
        (small, Tiled, LONG),
        (StateInfo::new([3, 22], [6, 37], 3), Tiled, MIXED),
    ] {
        let StateInfo { key_heads, key_dim, value_heads, value_dim, taps, .. } = info;
        let name =
            format!("delta net [{key_heads}×{key_dim}, {value_heads}×{value_dim}, {taps} taps, {order:?}]");
        suite.add(name, move || case(info, order, 1.0, turns));
    }
    suite.add("delta net with large values", move || case(small, Grouped, 1e6, MIXED));
    suite.add("delta net with many sequences", move || {
        let each =
            |count: usize| (0..35).map(|sequence| (sequence, 1 + count * (sequence % 5))).collect::<Vec<_>>();
        case(small, Grouped, 1.0, &[each(1), each(0), each(0)])
    });
    suite.add("delta net with checkpoints [128]", move || {
        case(published, Tiled, 1.0, &[[(0, 1)]]).map(checkpoints)
    });
    suite.add("delta net with checkpoints [16]", move || {
        case(small, Tiled, 1.0, &[[(0, 1)]]).map(checkpoints)
    });
    for info in [published, small] {
        suite.add(format!("delta net with a sigmoid gate [{}]", info.key_dim), move || {
            let mut draft = Draft::default();
            let output = gated_layer(&mut draft, info, Tiled, 1.0, DeltaGate::Sigmoid)?;
            draft.with_turns(output, TOLERANCE, &MIXED[..5])
        });
    }
    for (sizes, runs) in
        [([1024, 3, 1], None), ([259, 4, 3], None), ([33, 2, 1], None), ([222, 4, 1], Some(3))]
    {
        suite.add(format!("convolution {sizes:?} {runs:?}"), move || convolution_case(sizes, runs));
    }
    suite.add("convolution with checkpoints", || convolution_case([70, 4, 3], None).map(checkpoints));
}
