//! Variants of a graph that show what its routers choose, or that choose for them. They measure and compare devices.

use super::{Graph, Index, Node, Op, Rows, Shape, Value};

impl Graph {
    /// This unfused graph up to its last router, with all routers' [choices](super::Routing) side by side as its
    /// output. F32 matrices follow its weights, and their values are returned. `None` if it has no router.
    ///
    /// The choices pass through a product, so an expert's number must be rounded.
    #[doc(hidden)]
    pub fn with_choices_as_output(&self) -> Option<(Self, Vec<Vec<f32>>)> {
        let routes = |node: &Node| matches!(node.op, Op::Route { .. });
        let nodes = &self.nodes[..=self.nodes.iter().rposition(routes)?];
        let width =
            nodes.iter().filter(|node| routes(node)).map(|node| self.shape(node.outputs[0]).width).sum();
        let mut graph = Self { nodes: vec![], ..self.clone() };
        let (mut matrices, mut first, mut sum) = (vec![], 0, None);
        for node in nodes {
            graph.nodes.push(node.clone());
            if !routes(node) {
                continue;
            }
            let own = self.shape(node.outputs[0]).width;
            let mut placing = vec![0.0; width * own];
            (0..own).for_each(|column| placing[(first + column) * own + column] = 1.0);
            matrices.push(placing);
            first += own;
            let (wanted, weight) =
                (graph.select(node.outputs[0]), graph.declare("choices".into(), width, own));
            let placed = graph.project(wanted, weight);
            sum = Some(sum.map_or(placed, |sum| graph.push(Op::Add(sum, placed), graph.shape(placed))));
        }
        Some((Self { output: sum?, ..graph }, matrices))
    }

    /// This unfused graph with routers that look their scores up by position, but for the one that is `free`. No scores
    /// give every set of weights where a routing is not plain, so such a router's choices are looked up themselves.
    ///
    /// An F32 matrix of so many `positions` follows its weights for each router. Its values keep their names.
    #[doc(hidden)]
    pub fn with_given_scores(&self, positions: usize, free: Option<usize>) -> Self {
        let mut graph = Self { nodes: vec![], positions: self.positions.min(positions), ..self.clone() };
        for mut node in self.nodes.iter().cloned() {
            if let Op::Route { scores, routing } = node.op {
                let shape = self.shape(if routing.is_plain() { scores } else { node.outputs[0] });
                let router = graph.weights.len() - self.weights.len();
                let weight = graph.declare("given scores".into(), positions, shape.width);
                let embed = Op::Embed { weight, index: Index::Position, scale: 1.0 };
                let mut given = || graph.push(embed.clone(), Shape { rows: Rows::Tokens, ..shape });
                node.op = match (routing.is_plain(), shape.rows) {
                    _ if free == Some(router) => node.op,
                    (true, Rows::Tokens) => Op::Route { scores: given(), routing },
                    (true, Rows::Outputs) => {
                        let given = given();
                        Op::Route { scores: graph.select(given), routing }
                    }
                    (false, Rows::Tokens) => embed,
                    (false, Rows::Outputs) => Op::Select(given()),
                };
            }
            graph.nodes.push(node);
        }
        graph
    }

    /// The wanted rows of `value`.
    fn select(&mut self, value: Value) -> Value {
        match self.shape(value) {
            Shape { rows: Rows::Outputs, .. } => value,
            shape => self.push(Op::Select(value), Shape { rows: Rows::Outputs, ..shape }),
        }
    }
}
