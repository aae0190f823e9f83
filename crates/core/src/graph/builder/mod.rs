//! Builds unfused graphs, checking every shape once.

mod attention;
mod experts;
mod maps;
mod recurrent;

pub use attention::{AttentionExtras, FullAttentionExtras};

use super::{
    Activation, CacheInfo, FileTable, Graph, Index, Linear, Node, Norm, Op, Pairing, Pooling, Projection,
    Role, Rope, Rows, Section, Shape, StateInfo, Value, WeightId, WeightInfo,
};
use crate::{Error, ErrorKind, Format, Result};

/// The longest side of a weight. Kernels may hold a row or column index in 32 bits with room to spare.
const LONGEST_SIDE: usize = 1 << 24;

/// Collects weights and ops. Ids are valid only in the builder that gave them.
#[derive(Debug, Default)]
pub struct GraphBuilder {
    nodes: Vec<Node>,
    shapes: Vec<Shape>,
    weights: Vec<WeightInfo>,
    caches: Vec<CacheInfo>,
    states: Vec<StateInfo>,
    windows: Vec<Option<usize>>,
    sections: Vec<(Value, Section)>,
    routed_layers: Vec<usize>,
    expert_format: Option<Format>,
    vocabulary: Option<usize>,
    positions: Option<usize>,
    segments: Option<usize>,
}

fn require(holds: bool, what: &str, why: impl FnOnce() -> String) -> Result<()> {
    if holds {
        return Ok(());
    }
    let fix = "Check that the weights and the configuration belong to the same model.";
    Err(Error::new(ErrorKind::Shape, format!("cannot use {what}"), why(), fix))
}

fn lower(limit: &mut Option<usize>, to: usize) {
    *limit = Some(limit.map_or(to, |limit| limit.min(to)));
}

impl GraphBuilder {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// Declares a matrix of `rows` outputs and `cols` inputs.
    pub fn matrix(&mut self, name: &str, format: Format, rows: usize, cols: usize) -> Result<WeightId> {
        self.declare(WeightInfo { name: name.to_owned(), role: Role::Matrix, format, rows, cols })
    }

    /// Declares an F32 table: a gain or a bias (one row), or a rope table.
    pub fn table(&mut self, name: &str, rows: usize, cols: usize) -> Result<WeightId> {
        self.declare(WeightInfo { name: name.to_owned(), role: Role::Table, format: Format::F32, rows, cols })
    }

    fn declare(&mut self, info: WeightInfo) -> Result<WeightId> {
        let WeightInfo { ref name, format, rows, cols, .. } = info;
        require([rows, cols].iter().all(|side| (1..=LONGEST_SIDE).contains(side)), name, || {
            format!("it is {rows}×{cols}, and each side must be 1 to {LONGEST_SIDE}")
        })?;
        require(format.bytes(cols).is_some(), name, || {
            format!("its rows of {cols} are not whole {format} blocks of {}", format.block_len())
        })?;
        self.weights.push(info);
        Ok(WeightId(self.weights.len() - 1))
    }

    fn weight(&self, id: WeightId, role: Role) -> Result<&WeightInfo> {
        let info = &self.weights[id.0];
        require(info.role == role, &info.name, || format!("it is a {:?}, not a {role:?}", info.role))?;
        Ok(info)
    }

    fn check_vector(&self, id: WeightId, len: usize) -> Result<()> {
        self.check_table(id, 1, len)
    }

    /// The shape of a value made so far.
    pub fn shape(&self, value: Value) -> Shape {
        self.shapes[value.0]
    }

    fn push(&mut self, op: Op, shape: Shape) -> Value {
        let output = Value(self.shapes.len());
        self.shapes.push(shape);
        self.nodes.push(Node { op, outputs: vec![output] });
        output
    }

    fn writer(&self, value: Value) -> Option<&Op> {
        self.nodes.iter().rev().find(|node| node.outputs == [value]).map(|node| &node.op)
    }

    fn check_table(&self, id: WeightId, rows: usize, cols: usize) -> Result<()> {
        let info = self.weight(id, Role::Table)?;
        require((info.rows, info.cols) == (rows, cols), &info.name, || {
            format!("it is {}×{}, where {rows}×{cols} is expected", info.rows, info.cols)
        })
    }

    fn per_token(&self, value: Value, what: &str) -> Result<usize> {
        let Shape { rows, width } = self.shape(value);
        require(rows == Rows::Tokens, what, || "it needs a row for each token".to_owned())?;
        Ok(width)
    }

    /// Starts a section with the next op.
    pub fn begin(&mut self, section: Section) {
        self.sections.push((Value(self.shapes.len()), section));
    }

    /// See [`Op::Exchange`]. Returns a value for each of the `received` shapes.
    pub fn exchange(&mut self, sent: &[Value], received: &[Shape]) -> Vec<Value> {
        let outputs: Vec<_> = (self.shapes.len()..).map(Value).take(received.len()).collect();
        self.shapes.extend(received);
        self.nodes.push(Node { op: Op::Exchange(sent.to_vec()), outputs: outputs.clone() });
        outputs
    }

    /// See [`Op::Input`].
    pub fn input(&mut self, width: usize) -> Result<Value> {
        require(self.nodes.is_empty() && (1..=LONGEST_SIDE).contains(&width), "the input", || {
            format!("it must come first, and its rows of {width} must have 1 to {LONGEST_SIDE} values")
        })?;
        Ok(self.push(Op::Input, Shape { rows: Rows::Tokens, width }))
    }

    /// See [`Op::Embed`].
    pub fn embed(&mut self, weight: WeightId, index: Index, scale: f32) -> Result<Value> {
        let &WeightInfo { rows, cols, .. } = self.weight(weight, Role::Matrix)?;
        let limit = match index {
            Index::Token => &mut self.vocabulary,
            Index::Position => &mut self.positions,
            Index::Segment => &mut self.segments,
        };
        lower(limit, rows);
        Ok(self.push(Op::Embed { weight, index, scale }, Shape { rows: Rows::Tokens, width: cols }))
    }

    /// See [`Op::Lookup`]. A table that spans several tokens needs a graph with state, in whose slots they are kept.
    pub fn look_up(&mut self, table: FileTable) -> Result<Value> {
        let (name, width) = (table.0.name(), table.0.width());
        require((1..=LONGEST_SIDE).contains(&width) && table.0.span() > 0, name, || {
            format!("its rows of {width} must have 1 to {LONGEST_SIDE} values")
        })?;
        Ok(self.push(Op::Lookup(table), Shape { rows: Rows::Tokens, width }))
    }

    /// See [`Norm`].
    pub fn norm(&mut self, input: Value, norm: Norm) -> Result<Value> {
        let (shape, gain) = (self.shape(input), &self.weights[norm.gain.0]);
        require(shape.width.is_multiple_of(gain.cols), &gain.name, || {
            format!("its {} values do not divide rows of {}", gain.cols, shape.width)
        })?;
        for id in [norm.gain].into_iter().chain(norm.bias) {
            self.check_vector(id, gain.cols)?;
        }
        Ok(self.push(Op::Norm { input, norm }, shape))
    }

    /// See [`Projection`].
    pub fn linear(&mut self, input: Value, projection: Projection) -> Result<Value> {
        let (shape, weight) = (self.shape(input), self.weight(projection.weight, Role::Matrix)?);
        require(weight.cols == shape.width, &weight.name, || {
            format!("it takes {} inputs and is given {}", weight.cols, shape.width)
        })?;
        let width = weight.rows;
        if let Some(bias) = projection.bias {
            self.check_vector(bias, width)?;
        }
        let linear = Linear { input, norm: None, projections: vec![projection], residual: None };
        Ok(self.push(Op::Linear(linear), Shape { width, ..shape }))
    }

    /// See [`Rope`].
    pub fn rope(&mut self, input: Value, rope: Rope) -> Result<Value> {
        let width = self.per_token(input, "rope")?;
        let &WeightInfo { rows, cols, .. } = self.weight(rope.table, Role::Table)?;
        require(
            cols.is_multiple_of(2) && cols <= rope.head_dim && width.is_multiple_of(rope.head_dim),
            "rope",
            || format!("it would turn {cols} values of each head of {} in rows of {width}", rope.head_dim),
        )?;
        lower(&mut self.positions, rows);
        Ok(self.push(Op::Rope { input, rope }, self.shape(input)))
    }

    /// See [`Op::Rotate`].
    pub fn rotate(
        &mut self,
        input: Value,
        angles: Value,
        head_dim: usize,
        rotary_dim: usize,
        pairing: Pairing,
    ) -> Result<Value> {
        let (width, given) = (self.per_token(input, "a rotation")?, self.per_token(angles, "a rotation")?);
        let fits = rotary_dim.is_multiple_of(2)
            && rotary_dim <= head_dim
            && width.is_multiple_of(head_dim)
            && given.is_multiple_of(rotary_dim);
        require(fits, "a rotation", || {
            format!(
                "it would turn {rotary_dim} values of each head of {head_dim} in rows of {width}, by {given} cosines and sines"
            )
        })?;
        Ok(self.push(Op::Rotate { input, angles, head_dim, rotary_dim, pairing }, self.shape(input)))
    }

    /// See [`Activation`].
    pub fn activation(&mut self, input: Value, activation: Activation) -> Value {
        self.push(Op::Activation { input, activation }, self.shape(input))
    }

    /// See [`Op::Add`].
    pub fn add(&mut self, a: Value, b: Value) -> Result<Value> {
        self.pairwise(Op::Add(a, b), a, b)
    }

    /// See [`Op::Multiply`].
    pub fn multiply(&mut self, a: Value, b: Value) -> Result<Value> {
        self.pairwise(Op::Multiply(a, b), a, b)
    }

    fn pairwise(&mut self, op: Op, a: Value, b: Value) -> Result<Value> {
        let (a, b) = (self.shape(a), self.shape(b));
        require(a == b, op.name(), || format!("its operands are {a:?} and {b:?}"))?;
        Ok(self.push(op, a))
    }

    /// See [`Op::Select`].
    pub fn select(&mut self, input: Value) -> Result<Value> {
        let width = self.per_token(input, "select")?;
        Ok(self.push(Op::Select(input), Shape { rows: Rows::Outputs, width }))
    }

    /// See [`Op::Pool`].
    pub fn pool(&mut self, input: Value, pooling: Pooling) -> Result<Value> {
        let width = self.per_token(input, "pooling")?;
        Ok(self.push(Op::Pool { input, pooling }, Shape { rows: Rows::Outputs, width }))
    }

    /// Ends a graph whose steps only read `output` back.
    pub fn finish(self, output: Value) -> Result<Graph> {
        require(self.shape(output).rows == Rows::Outputs, "the output", || {
            "its rows were not selected".to_owned()
        })?;
        let remembers =
            self.nodes.iter().any(|node| matches!(&node.op, Op::Lookup(table) if table.0.span() > 1));
        require(!remembers || !self.states.is_empty(), "a table of n-grams", || {
            "the model has no state".to_owned()
        })?;
        Ok(Graph {
            nodes: self.nodes,
            shapes: self.shapes,
            weights: self.weights,
            caches: self.caches,
            states: self.states,
            windows: self.windows,
            sections: self.sections,
            routed_layers: self.routed_layers,
            expert_format: self.expert_format,
            output,
            hidden: None,
            vocabulary: self.vocabulary.unwrap_or(LONGEST_SIDE),
            positions: self.positions.unwrap_or(LONGEST_SIDE),
            segments: self.segments.unwrap_or(LONGEST_SIDE),
            adapters: 0,
        })
    }

    /// Ends a graph that also samples a token from each row of `logits`.
    pub fn finish_sampling(mut self, logits: Value) -> Result<Graph> {
        self.nodes.push(Node { op: Op::Sample(logits), outputs: vec![] });
        self.finish(logits)
    }
}
