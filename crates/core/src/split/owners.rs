//! Gives each node of a graph its owner.

use std::collections::HashMap;

use super::{Hosted, HostedBlock, Shares, Source};
use crate::{ExpertStack, Experts, Graph, Node, Op, Rows, Section, Value, WeightId, WeightInfo};

/// In a dense block, a matrix that is so many times smaller than the largest is an adapter's, and is not streamed.
const FAR_SMALLER: u64 = 8;

/// Who runs a node. The host's own nodes are exchanges, which only tell what it reads and writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    Device(usize),
    LookUp { layer: usize },
    Stream { layer: usize, card: usize },
}

/// A graph with the nodes and windows that its hosted blocks add.
pub(super) struct Owned {
    pub graph: Graph,
    /// One for each node.
    pub owners: Vec<Owner>,
    /// One for each weight.
    pub sources: Vec<Source>,
    pub blocks: Vec<HostedBlock>,
}

impl Graph {
    /// Its nodes, section by section.
    pub fn sections(&self) -> Vec<(Section, &[Node])> {
        let starts: HashMap<_, _> = self.sections.iter().copied().collect();
        let start = |node: &Node| node.outputs.first().and_then(|value| starts.get(value)).copied();
        let sections = self.nodes.chunk_by(|_, next| start(next).is_none());
        sections.map(|nodes| (start(&nodes[0]).unwrap_or(Section::Embedding), nodes)).collect()
    }
}

impl Owned {
    pub fn new(whole: &Graph, shares: &Shares, streams: bool) -> Self {
        let mut graph = whole.clone();
        graph.nodes.clear();
        let sources = (0..whole.weights.len()).map(Source::Own).collect();
        let mut owned = Self { graph, owners: vec![], sources, blocks: vec![] };
        for (section, nodes) in whole.sections() {
            let device = match (section, &shares.hosted) {
                (Section::FeedForward(layer), Some(hosted)) if hosted.layers.contains(&layer) => {
                    owned.add_hosted(layer, nodes, hosted, streams);
                    continue;
                }
                (Section::Embedding, _) => shares.embedding,
                (Section::Mixer(layer) | Section::FeedForward(layer), _) => shares.layers[layer],
                (Section::Head, _) => shares.head,
            };
            nodes.iter().for_each(|node| owned.add(Owner::Device(device), node.clone()));
        }
        owned
    }

    fn add(&mut self, owner: Owner, node: Node) {
        self.graph.nodes.push(node);
        self.owners.push(owner);
    }

    fn value_like(&mut self, value: Value) -> Value {
        self.graph.shapes.push(self.graph.shape(value));
        Value(self.graph.shapes.len() - 1)
    }

    fn add_window(&mut self, info: WeightInfo, source: Source) -> WeightId {
        // A layer that runs several times has one of each.
        WeightId(self.sources.iter().rposition(|&known| known == source).unwrap_or_else(|| {
            self.graph.weights.push(info);
            self.sources.push(source);
            self.sources.len() - 1
        }))
    }

    /// `nodes` may be only the start of a block, in a graph that was cut off.
    fn add_hosted(&mut self, layer: usize, nodes: &[Node], hosted: &Hosted, streams: bool) {
        let (card, host) = (Owner::Device(hosted.card), Owner::Device(hosted.host));
        let experts =
            nodes.iter().find_map(|node| if let Op::Experts(op) = node.op { Some(op) } else { None });
        if experts.is_none() && self.graph.routed_layers.contains(&layer) {
            return nodes.iter().for_each(|node| self.add(card, node.clone()));
        }
        let matrices = experts.map_or_else(|| self.large_matrices(nodes), |op| Op::Experts(op).matrices());
        let count = experts.map_or(1, |op| op.stack.count);
        let cached = if experts.is_some() { hosted.cached.min(count) } else { 0 };
        let indices = matrices.iter().map(|id| id.index()).collect();
        if self.blocks.iter().all(|block| block.layer != layer) {
            self.blocks.push(HostedBlock { layer, matrices: indices, experts: count, cached });
        }

        if streams && self.graph.shape(nodes[0].outputs[0]).rows == Rows::Tokens {
            self.add(
                Owner::Stream { layer, card: hosted.card },
                Node { op: Op::Exchange(vec![]), outputs: vec![] },
            );
            let window = |&id: &WeightId| {
                (id, self.add_window(self.graph.weight(id).clone(), Source::Streamed(id.index())))
            };
            let windows: HashMap<_, _> = matrices.iter().map(window).collect();
            for mut node in nodes.iter().cloned() {
                node.op
                    .weights_mut()
                    .into_iter()
                    .for_each(|id| *id = windows.get(id).copied().unwrap_or(*id));
                self.add(card, node);
            }
            return;
        }
        let Some(experts) = experts else {
            return nodes.iter().for_each(|node| self.add(host, node.clone()));
        };
        let [hits, misses] = [(); 2].map(|()| self.value_like(experts.choices));
        for node in nodes {
            let missed = Experts { choices: misses, ..experts };
            if !matches!(node.op, Op::Experts(_)) {
                self.add(card, node.clone());
            } else if cached == 0 {
                self.add(host, Node { op: Op::Experts(missed), outputs: node.outputs.clone() });
            } else {
                // The card's leg is started first, and runs while the CPU computes.
                let sums = [(); 2].map(|()| self.value_like(node.outputs[0]));
                let hit = Experts { choices: hits, stack: self.cache_of(experts.stack, cached), ..experts };
                self.add(card, Node { op: Op::Experts(hit), outputs: vec![sums[0]] });
                self.add(
                    host,
                    Node { op: Op::Experts(Experts { shared: None, ..missed }), outputs: vec![sums[1]] },
                );
                self.add(card, Node { op: Op::Add(sums[0], sums[1]), outputs: node.outputs.clone() });
            }
            if node.outputs == [experts.choices] {
                let look_up = Node { op: Op::Exchange(vec![experts.choices]), outputs: vec![hits, misses] };
                self.add(Owner::LookUp { layer }, look_up);
            }
        }
    }

    fn large_matrices(&self, nodes: &[Node]) -> Vec<WeightId> {
        let products = nodes.iter().filter(|node| matches!(node.op, Op::Linear(_)));
        let mut matrices: Vec<_> = products.flat_map(|node| node.op.matrices()).collect();
        let values = |&id: &WeightId| self.graph.weight(id).rows as u64 * self.graph.weight(id).cols as u64;
        let largest = matrices.iter().map(values).max().unwrap_or(0);
        matrices.retain(|id| FAR_SMALLER * values(id) > largest);
        matrices
    }

    fn cache_of(&mut self, stack: ExpertStack, cached: usize) -> ExpertStack {
        let windows = [stack.gate, stack.up, stack.down].map(|id| {
            let whole = self.graph.weight(id);
            let info = WeightInfo { rows: whole.rows / stack.count * cached, ..whole.clone() };
            self.add_window(info, Source::Cached(id.index()))
        });
        ExpertStack { gating: stack.gating, ..ExpertStack::new(cached, windows, stack.activation) }
    }
}
