//! From nodes with owners to a graph for each device, and the actions that run them.

use std::collections::{BTreeSet, HashMap};

use super::owners::{Owned, Owner};
use super::{Action, Cut, Part};
use crate::{CacheId, Graph, Node, Op, Rows, Shape, StateId, Value, WeightId};

/// Neighbouring nodes of one owner.
struct Run<'a> {
    owner: Owner,
    nodes: &'a [Node],
    /// What it reads that its owner has neither written nor received before.
    received: Vec<Value>,
    /// What it writes that another owner reads.
    sent: Vec<Value>,
}

fn runs(Owned { graph, owners, .. }: &Owned) -> Vec<Run<'_>> {
    let (mut runs, mut rest) = (Vec::<Run>::new(), graph.nodes());
    let (mut writers, mut known) = (HashMap::<Value, usize>::new(), Vec::<(Owner, Value)>::new());
    for same in owners.chunk_by(|a, b| a == b) {
        let (owner, nodes) = (same[0], rest.split_off(..same.len()).unwrap_or_default());
        let inputs: BTreeSet<_> = nodes.iter().flat_map(|node| node.op.inputs()).collect();
        let mut received = vec![];
        for value in inputs {
            let Some(writer) = writers.get(&value).map(|&at| &mut runs[at]) else { continue };
            if writer.owner != owner && !known.contains(&(owner, value)) {
                known.push((owner, value));
                received.push(value);
                if !writer.sent.contains(&value) {
                    writer.sent.push(value);
                }
            }
        }
        writers.extend(nodes.iter().flat_map(|node| &node.outputs).map(|&value| (value, runs.len())));
        runs.push(Run { owner, nodes, received, sent: vec![] });
    }
    runs
}

pub(super) fn cut(owned: Owned) -> Cut {
    let runs = runs(&owned);
    let mut devices = vec![];
    for run in runs.iter().rev() {
        if let Owner::Device(device) = run.owner
            && !devices.contains(&device)
        {
            devices.insert(0, device);
        }
    }
    let parts = devices.iter().map(|&device| part(&owned, &runs, device)).collect();
    let (actions, boxes) = actions(&owned.graph, &runs, &devices);
    Cut { parts, actions, boxes, blocks: owned.blocks }
}

fn actions(graph: &Graph, runs: &[Run], devices: &[usize]) -> (Vec<Action>, usize) {
    let part = |device| devices.iter().position(|&it| it == device).unwrap_or(0);
    let readers =
        runs.iter().enumerate().flat_map(|(at, run)| run.received.iter().map(move |&value| (value, at)));
    let (last_readers, mut boxes) = (readers.collect::<HashMap<_, _>>(), HashMap::new());
    let (mut busy_until, mut actions) = (Vec::<usize>::new(), vec![]);
    for (at, Run { owner, nodes, received, sent }) in runs.iter().enumerate() {
        let written = if matches!(owner, Owner::Device(_)) { sent } else { &nodes[0].outputs };
        for value in written {
            let free = busy_until.iter().position(|&until| until < at).unwrap_or(busy_until.len());
            busy_until.resize(busy_until.len().max(free + 1), 0);
            busy_until[free] = last_readers.get(value).copied().unwrap_or(at);
            boxes.insert(*value, free);
        }
        let [read, written] =
            [received, written].map(|values| Vec::from_iter(values.iter().map(|it| boxes[it])));
        actions.push(match *owner {
            Owner::Device(device) => Action::Leg { part: part(device), received: read, sent: written },
            Owner::LookUp { layer } => {
                let chosen = graph.shape(received[0]).width / 2;
                Action::LookUp { layer, chosen, choices: read[0], hits: written[0], misses: written[1] }
            }
            Owner::Stream { layer, card } => Action::Stream { layer, part: part(card) },
        });
    }
    (actions, busy_until.len())
}

/// The place of `index` in `list`, to which it is added if it is new.
fn renumber(list: &mut Vec<usize>, index: usize) -> usize {
    list.iter().rposition(|&known| known == index).unwrap_or_else(|| {
        list.push(index);
        list.len() - 1
    })
}

fn part(Owned { graph: whole, sources, .. }: &Owned, runs: &[Run], device: usize) -> Part {
    let (mut graph, mut sent) = (whole.clone(), vec![]);
    graph.nodes.clear();
    for run in runs.iter().filter(|run| run.owner == Owner::Device(device)) {
        let sent = std::mem::replace(&mut sent, run.sent.clone());
        graph.nodes.push(Node { op: Op::Exchange(sent), outputs: run.received.clone() });
        graph.nodes.extend_from_slice(run.nodes);
    }
    if runs.last().is_some_and(|last| last.owner != Owner::Device(device)) {
        // Every graph has an output. Nobody reads this one.
        graph.output = graph.push(Op::Exchange(sent), Shape { rows: Rows::Outputs, width: 1 });
    }
    let (mut weights, mut caches, mut states) = (vec![], vec![], vec![]);
    for Node { op, .. } in &mut graph.nodes {
        op.weights_mut().into_iter().for_each(|id| *id = WeightId(renumber(&mut weights, id.0)));
        match op {
            Op::Attention(op) => op.cache = CacheId(renumber(&mut caches, op.cache.0)),
            Op::DeltaNet(op) => op.state = StateId(renumber(&mut states, op.state.0)),
            Op::Indexer(op) => op.cache = CacheId(renumber(&mut caches, op.cache.0)),
            Op::Convolution(op) => op.state = StateId(renumber(&mut states, op.state.0)),
            _ => {}
        }
    }
    graph.weights = weights.iter().map(|&index| whole.weights[index].clone()).collect();
    graph.caches = caches.iter().map(|&index| whole.caches[index]).collect();
    graph.states = states.iter().map(|&index| whole.states[index]).collect();
    Part { device, graph, weights: weights.iter().map(|&index| sources[index]).collect(), caches, states }
}
