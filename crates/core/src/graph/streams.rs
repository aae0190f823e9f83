//! Several residual streams that lie side by side in one value, as maps, sums and projections.
//!
//! They need no op of their own. A back end that has kernels for a whole read finds it with [`StreamRead::find`].

use super::{
    Activation, Columns, Expression, Function, Graph, GraphBuilder, Linear, Node, Op, Operand, Projection,
    Term, Value, WeightId,
};
use crate::Result;

/// The sizes of the streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Streams {
    /// How many there are.
    pub count: usize,
    /// Values in each.
    pub width: usize,
}

/// The weights with which a block reads the streams.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StreamReader {
    /// Of an RMS norm of each stream. It is as wide as all of them.
    pub gain: WeightId,
    /// That norm's.
    pub epsilon: f32,
    /// From the normed streams to a few values.
    pub down: WeightId,
    /// From those to a gate for each value of the streams.
    pub up: WeightId,
}

impl Streams {
    /// The same row for each stream.
    pub fn to_each(self, x: Value) -> Expression {
        Expression::Columns(x, Columns::tiled(0, self.width))
    }

    /// Each stream's own number for all of its columns.
    pub fn of_each(self, numbers: Value) -> Expression {
        Expression::Columns(numbers, Columns::stretched(self.count, self.width))
    }

    /// An RMS norm of each stream of `x`.
    pub fn norm(self, graph: &mut GraphBuilder, x: Value, gain: WeightId, epsilon: f32) -> Result<Value> {
        let squares = graph.sum(self.count, self.width, Expression::from(x) * x)?;
        graph.map(self.normed(x, squares, gain, epsilon))
    }

    /// A block's input, which is a gated mean of the normed streams, and then those.
    pub fn read(self, graph: &mut GraphBuilder, x: Value, reader: StreamReader) -> Result<[Value; 2]> {
        let normed = self.norm(graph, x, reader.gain, reader.epsilon)?;
        let narrow = graph.linear(normed, Projection { weight: reader.down, bias: None })?;
        let narrow = graph.map(self.activated(narrow))?;
        let gates = graph.linear(narrow, Projection { weight: reader.up, bias: None })?;
        Ok([graph.map_to(self.width, self.mixed(normed, gates))?, normed])
    }

    /// The streams `x` after each has taken its share of a block's `update`.
    pub fn updated(self, x: Value, update: Value, shares: Value) -> Expression {
        let share = (self.of_each(shares) * self.share()).apply(Function::Sigmoid) * 2.0;
        Expression::from(x) + share * self.to_each(update)
    }

    fn share(self) -> f32 {
        (self.count as f32).recip()
    }

    fn normed(self, x: Value, squares: Value, gain: WeightId, epsilon: f32) -> Expression {
        let mean = self.of_each(squares) * (self.width as f32).recip();
        let gain = Expression::Table(gain, Columns::tiled(0, self.count * self.width));
        Expression::from(x) * (mean + epsilon).apply(Function::InverseRoot) * gain
    }

    fn activated(self, narrow: Value) -> Expression {
        (Expression::from(narrow) * self.share()).through(Activation::Silu)
    }

    fn mixed(self, normed: Value, gates: Value) -> Expression {
        let gated = |stream: usize| {
            let columns = Columns::tiled(stream * self.width, self.width);
            Expression::Columns(normed, columns)
                * Expression::Columns(gates, columns).apply(Function::Sigmoid)
        };
        (1..self.count).fold(gated(0), |sum, stream| sum + gated(stream)) * self.share()
    }
}

/// The neighbouring nodes that [`Streams::read`] adds, with any update just before them.
#[derive(Clone, Copy, Debug)]
pub struct StreamRead {
    /// How many nodes they are.
    pub nodes: usize,
    /// The sizes.
    pub streams: Streams,
    /// The weights.
    pub reader: StreamReader,
    /// The arguments of [`Streams::updated`], if the first node is that.
    pub update: Option<[Value; 3]>,
    /// The streams that are read, which any update gives.
    pub x: Value,
    /// A further projection of the normed streams that was fused with the first, and its result.
    pub shares: Option<(WeightId, Value)>,
    /// The block's input.
    pub output: Value,
    /// The values that lie between.
    pub between: [Value; 5],
}

impl StreamRead {
    /// The one with which `nodes` start.
    pub fn find(graph: &Graph, nodes: &[Node]) -> Option<Self> {
        let Op::Map(first) = &nodes.first()?.op else { return Self::without_update(graph, nodes) };
        let (read, &[x, shares, update]) =
            (Self::without_update(graph, &nodes[1..])?, <&[_; 3]>::try_from(&first.inputs()[..]).ok()?);
        let widths = [update, shares].map(|it| graph.shape(it).width);
        let fits = *first == read.streams.updated(x, update, shares)
            && nodes[0].outputs[0] == read.x
            && widths == [read.streams.width, read.streams.count];
        fits.then_some(Self { nodes: read.nodes + 1, update: Some([x, update, shares]), ..read })
    }

    fn without_update(graph: &Graph, nodes: &[Node]) -> Option<Self> {
        let own: &[Node; 6] = nodes.first_chunk()?;
        let [
            &Op::Sum { ref terms, run },
            Op::Map(norm),
            Op::Linear(down),
            Op::Map(activation),
            Op::Linear(up),
            Op::Map(mix),
        ] = own.each_ref().map(|node| &node.op)
        else {
            return None;
        };
        let [between @ .., output] = own.each_ref().map(|node| node.outputs[0]);
        let [squares, normed, narrow, activated, gates] = between;
        let (streams, x) =
            (Streams { count: graph.shape(squares).width, width: run }, *terms.inputs().first()?);
        let postfix = norm.postfix();
        let (&Operand::Table(gain), &Term::Constant(epsilon)) =
            (postfix.operands.last()?, postfix.terms.get(4)?)
        else {
            return None;
        };
        let is_bare = |linear: &Linear, from: Value, most: usize| {
            (linear.input, linear.norm, linear.residual) == (from, None, None)
                && linear.projections.len() <= most
                && linear.projections.iter().all(|it| it.bias.is_none())
        };
        let fits = *terms == Expression::from(x) * x
            && *norm == streams.normed(x, squares, gain, epsilon)
            && is_bare(down, normed, 2)
            && *activation == streams.activated(narrow)
            && is_bare(up, activated, 1)
            && *mix == streams.mixed(normed, gates)
            && [output, gates].map(|it| graph.shape(it).width) == [run, streams.count * run];
        let reader =
            StreamReader { gain, epsilon, down: down.projections[0].weight, up: up.projections[0].weight };
        let shares = down.projections.get(1).map(|it| (it.weight, own[2].outputs[1]));
        fits.then_some(Self { nodes: own.len(), streams, reader, update: None, x, shares, output, between })
    }
}
