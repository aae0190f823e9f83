//! Finds neighbouring nodes that the kernels can run together, though no fusion of the core crate names them.

use std::ops::Range;

use surefoot_core::{
    ExpertBiases, ExpertStack, Experts, Gating, Graph, Linear, Norm, Op, Projection, Routing, Value, WeightId,
};

/// The matrices of the block that every token goes through.
#[derive(Clone, Copy, Debug)]
pub struct SharedExpert {
    pub matrices: [WeightId; 3],
    pub score: WeightId,
}

/// What chooses the experts of a [`Mixture`].
#[derive(Clone, Copy, Debug)]
pub enum Chooser {
    /// Earlier launches, which have also run any shared expert.
    Earlier { choices: Value, shared: Option<[Value; 2]> },
    /// Its own.
    Router { router: Projection, routing: Routing, shared: Option<SharedExpert> },
}

/// A layer's experts, with as much of what is around them as their launches can take on.
#[derive(Clone, Copy, Debug)]
pub struct Mixture {
    pub input: Value,
    /// With one, the input is also added to the result.
    pub norm: Option<Norm>,
    pub chooser: Chooser,
    pub stack: ExpertStack,
    pub biases: Option<ExpertBiases>,
}

impl Mixture {
    /// The shared expert, if it computes one.
    pub fn shared(&self) -> Option<SharedExpert> {
        if let Chooser::Router { shared, .. } = self.chooser { shared } else { None }
    }

    /// Whether the product of gates and ups can apply its activation.
    pub fn is_plain(&self) -> bool {
        self.stack.gating == Gating::Plain && self.biases.is_none()
    }
}

/// What a node's launches do.
#[derive(Clone, Copy, Debug)]
#[allow(clippy::large_enum_variant, reason = "there is one for each node, and only while a plan is lowered")]
pub enum Duty {
    /// Its op.
    Own,
    /// Nothing, since a later node's do its work.
    None,
    /// These experts.
    Mix(Mixture),
}

/// Who writes and reads each value of a graph, and what follows from that.
pub struct Folding {
    /// For each node.
    pub duties: Vec<Duty>,
    writers: Vec<usize>,
    /// The graph's output has a reader past the last node.
    readers: Vec<Vec<usize>>,
}

pub fn unbiased(weight: WeightId) -> Projection {
    Projection { weight, bias: None }
}

impl Folding {
    pub fn new(graph: &Graph) -> Self {
        let nodes = graph.nodes();
        let values = nodes.iter().flat_map(|node| &node.outputs).map(|it| it.index() + 1).max().unwrap_or(0);
        let mut folding = Self {
            duties: vec![Duty::Own; nodes.len()],
            writers: vec![0; values],
            readers: vec![vec![]; values],
        };
        for (at, node) in nodes.iter().enumerate() {
            node.outputs.iter().for_each(|output| folding.writers[output.index()] = at);
            node.op.inputs().iter().for_each(|input| folding.readers[input.index()].push(at));
        }
        for value in graph.kept() {
            folding.readers.get_mut(value.index()).into_iter().for_each(|it| it.push(nodes.len()));
        }
        for (at, node) in nodes.iter().enumerate() {
            match node.op {
                Op::Mixture(op) => {
                    let shared = op
                        .shared
                        .map(|it| SharedExpert { matrices: [it.gate, it.up, it.down], score: it.score });
                    let chooser =
                        Chooser::Router { router: unbiased(op.router), routing: op.routing, shared };
                    let (input, norm, stack) = (op.input, Some(op.norm), op.stack);
                    folding.duties[at] = Duty::Mix(Mixture { input, norm, chooser, stack, biases: None });
                }
                Op::Experts(ref op) => folding.fold_experts(graph, at, op),
                _ => (),
            }
        }
        folding
    }

    /// Whether nothing but the nodes `readers` needs `value`.
    pub fn is_only_for(&self, value: Value, readers: Range<usize>) -> bool {
        self.readers[value.index()].iter().all(|at| readers.contains(at))
    }

    /// Whether the last of `nodes` can do the work of all: they are in one leg, and nothing else needs what the others give.
    fn is_closed(&self, graph: &Graph, nodes: &[usize]) -> bool {
        let (Some(&first), Some(&last)) = (nodes.iter().min(), nodes.iter().max()) else { return false };
        let outputs = nodes.iter().filter(|&&at| at != last).flat_map(|&at| &graph.nodes()[at].outputs);
        outputs.flat_map(|value| &self.readers[value.index()]).all(|reader| nodes.contains(reader))
            && graph.nodes()[first..last].iter().all(|node| !matches!(node.op, Op::Exchange(_)))
    }

    /// Gives the experts at `at` as much as they can take. Their input is alive until the last node that they take.
    fn fold_experts(&mut self, graph: &Graph, at: usize, op: &Experts) {
        let chooser = Chooser::Earlier { choices: op.choices, shared: op.shared };
        let mut mixture =
            Mixture { input: op.input, norm: None, chooser, stack: op.stack, biases: op.biases };
        let mut nodes = vec![at];
        if let Some((chooser, more)) = self.router(graph, op, &mixture)
            && self.is_closed(graph, &[&more[..], &nodes].concat())
        {
            mixture.chooser = chooser;
            nodes.extend(more);
            if let Some((input, norm, more)) = self.norm_and_residual(graph, at, op)
                && self.is_closed(graph, &[&more[..], &nodes].concat())
            {
                (mixture.input, mixture.norm) = (input, Some(norm));
                nodes.extend(more);
            }
        }
        nodes.iter().for_each(|&node| self.duties[node] = Duty::None);
        self.duties[nodes.into_iter().fold(at, usize::max)] = Duty::Mix(mixture);
    }

    fn writer<'a>(&self, graph: &'a Graph, value: Value) -> (usize, &'a Op) {
        let at = self.writers[value.index()];
        (at, &graph.nodes()[at].op)
    }

    /// The node, the input and the projection that alone give `output`.
    fn projection(&self, graph: &Graph, output: Value) -> Option<(usize, Value, Projection)> {
        let (at, Op::Linear(Linear { input, norm: None, projections, residual: None })) =
            self.writer(graph, output)
        else {
            return None;
        };
        let place = graph.nodes()[at].outputs.iter().position(|&it| it == output)?;
        Some((at, *input, projections[place]))
    }

    /// The router and the shared expert, with their nodes, if they read the experts' own input.
    fn router(&self, graph: &Graph, op: &Experts, mixture: &Mixture) -> Option<(Chooser, Vec<usize>)> {
        let (route, &Op::Route { scores, routing }) = self.writer(graph, op.choices) else { return None };
        let (linear, input, router) = self.projection(graph, scores)?;
        (input == op.input && op.biases.is_none_or(|it| it.choices == op.choices)).then_some(())?;
        let Some([result, score]) = op.shared else {
            return Some((Chooser::Router { router, routing, shared: None }, vec![route, linear]));
        };
        let (last, between, down) = self.projection(graph, result)?;
        let (scorer, scored, score) = self.projection(graph, score)?;
        let (first, &Op::Gated { input, norm: None, gate, up, activation }) = self.writer(graph, between)
        else {
            return None;
        };
        let fits = mixture.is_plain()
            && [input, scored] == [op.input; 2]
            && activation == op.stack.activation
            && [gate, up, down, score].iter().all(|it| it.bias.is_none());
        let shared =
            Some(SharedExpert { matrices: [gate, up, down].map(|it| it.weight), score: score.weight });
        fits.then(|| (Chooser::Router { router, routing, shared }, vec![route, linear, scorer, first, last]))
    }

    /// The stream, its norm and their nodes, if the experts at `at` read that norm and are added to that stream.
    fn norm_and_residual(&self, graph: &Graph, at: usize, op: &Experts) -> Option<(Value, Norm, [usize; 2])> {
        let (first, &Op::Norm { input, norm }) = self.writer(graph, op.input) else { return None };
        let output = graph.nodes()[at].outputs[0];
        let last = *self.readers[output.index()].first()?;
        let fits = graph.nodes().get(last)?.op == Op::Add(input, output)
            && norm.is_plain_rms()
            && graph.weight(norm.gain).cols == graph.shape(input).width;
        fits.then_some((input, norm, [first, last]))
    }
}
