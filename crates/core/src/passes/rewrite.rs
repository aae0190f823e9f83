//! Rewrites the ops that a back end does not declare into simpler ones, or refuses the graph by name.

use crate::{
    Activation, Attention, Backend, Error, ErrorKind, Expression, FileTable, Format, Graph, Node, Norm,
    NormKind, Op, Result, Role, Shape, Value, WeightId, WeightInfo, setting,
};

/// A graph that holds nothing but what its back end declares.
#[derive(Clone, Debug)]
pub(crate) struct Rewritten {
    pub graph: Graph,
    /// For each table that was added after the graph's own weights, the number that fills it.
    pub constants: Vec<f32>,
    /// The ops that were replaced, in words.
    pub replaced: Vec<String>,
    /// The tables whose rows the first node now receives from the host.
    pub tables: Vec<FileTable>,
}

/// What `backend` lacks for `graph` even after rewriting is the error, in words.
pub(crate) fn rewrite(graph: &Graph, backend: &dyn Backend) -> Result<Rewritten, String> {
    let mut matrices = graph.weights().iter().filter(|weight| weight.role == Role::Matrix);
    if let Some(weight) = matrices.find(|weight| !backend.formats().contains(&weight.format)) {
        return Err(format!("it has no kernel for the format {} of {}", weight.format, weight.name));
    }
    let lacks =
        |graph: &Graph, op: &Op| graph.needs(op).iter().any(|need| !backend.abilities().contains(need));
    let mut done = Rewritten { graph: graph.clone(), constants: vec![], replaced: vec![], tables: vec![] };
    let mut looked_up = vec![];
    for node in std::mem::take(&mut done.graph.nodes) {
        match &node.op {
            Op::Lookup(table) if cfg!(not(target_family = "wasm")) && lacks(graph, &node.op) => {
                done.tables.push(table.clone());
                looked_up.push(node.outputs[0]);
            }
            Op::Map(expression) if expression.is_plain() && lacks(graph, &node.op) => {
                done.spell_out(expression, node.outputs[0]);
                done.replaced.push(graph.describe(&node));
            }
            &Op::Attention(attention @ Attention { gate: Some(gate), .. }) if lacks(graph, &node.op) => {
                let plain = Op::Attention(Attention { gate: None, ..attention });
                let mixed = done.graph.push(plain, graph.shape(gate));
                let sigmoid = (Expression::from(gate) * 0.5).through(Activation::Tanh) * 0.5 + 0.5;
                done.spell_out(&(sigmoid * mixed), node.outputs[0]);
                done.replaced.push(format!("the gate of {}", graph.describe(&node)));
            }
            _ => done.graph.nodes.push(node),
        }
    }
    if !looked_up.is_empty() {
        done.graph.nodes.insert(0, Node { op: Op::Exchange(vec![]), outputs: looked_up });
    }
    match done.graph.nodes.iter().find(|node| lacks(&done.graph, &node.op)) {
        Some(node) => Err(format!("it has no kernel for the op {}", done.graph.describe(node))),
        None => Ok(done),
    }
}

/// The error for a graph that [`rewrite`] has refused.
pub(crate) fn refusal(backend: &dyn Backend, lack: String) -> Error {
    let fix = format!("Choose another device with {}.", setting("device"));
    Error::new(ErrorKind::Device, format!("{} cannot run this model", backend.describe().id), lack, fix)
}

impl Rewritten {
    /// Adds an op for each term of `expression`, of which the last writes `output`.
    fn spell_out(&mut self, expression: &Expression, output: Value) {
        let op = self.op_for(expression, expression.inputs()[0]);
        self.graph.nodes.push(Node { op, outputs: vec![output] });
    }

    /// `like` is any value of the expression's shape.
    fn op_for(&mut self, expression: &Expression, like: Value) -> Op {
        let mut value = |operand: &Expression| match *operand {
            Expression::Value(value) => value,
            _ => {
                let op = self.op_for(operand, like);
                self.graph.push(op, self.graph.shape(like))
            }
        };
        match expression {
            &Expression::Value(input) => Op::Multiply(input, value(&Expression::Constant(1.0))),
            Expression::Add(operands) => Op::Add(value(&operands[0]), value(&operands[1])),
            Expression::Multiply(operands) => Op::Multiply(value(&operands[0]), value(&operands[1])),
            &Expression::Activation(activation, ref operand) => {
                Op::Activation { input: value(operand), activation }
            }
            // A norm with no gain gives its bias.
            &Expression::Constant(constant) => {
                let [gain, bias] = [0.0, constant].map(|number| self.table(number, self.graph.shape(like)));
                Op::Norm {
                    input: like,
                    norm: Norm { kind: NormKind::Layer, gain, bias: Some(bias), epsilon: 1.0 },
                }
            }
            // No simpler op computes these, so the graph is refused.
            _ => Op::Map(expression.clone()),
        }
    }

    /// A row of `number`s, shared with every other op that needs the same.
    fn table(&mut self, number: f32, Shape { width, .. }: Shape) -> WeightId {
        let first = self.graph.weights.len() - self.constants.len();
        let mut made = self.constants.iter().zip(&self.graph.weights[first..]);
        let known =
            made.position(|(other, table)| (other.to_bits(), table.cols) == (number.to_bits(), width));
        let index = known.unwrap_or_else(|| {
            self.constants.push(number);
            self.graph.weights.push(WeightInfo::new("constant", Role::Table, Format::F32, [1, width]));
            self.constants.len() - 1
        });
        WeightId(first + index)
    }
}
