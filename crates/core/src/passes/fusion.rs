//! Folds neighbouring ops into one. With every fusion a Llama layer is five ops: norm and QKV;
//! rope and attention; output projection and residual; norm, gate and up; down and residual.

use crate::{Attention, Graph, HeadTransform, Linear, Node, Norm, Op, Projection, Value};

/// A rewrite that a back end may accept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fusion {
    /// Two projections, an activation and a product become [`Op::Gated`].
    Gated,
    /// Up to three projections of one input become one [`Linear`].
    SharedInput,
    /// An addition to a projection becomes [`Linear::residual`].
    Residual,
    /// A norm of whole rows moves into the linear or gated op that alone reads it.
    NormLinear,
    /// The norms and rope of queries and keys move into attention, as [`HeadTransform`].
    HeadTransform,
    /// [`Fusion::SharedInput`] goes up to four projections.
    FourProjections,
    /// A norm, a router, its experts, a shared expert and the residual become [`Op::Mixture`].
    Mixture,
    /// The norm of the values' heads moves into attention.
    ValueNorm,
}

impl Fusion {
    /// Every fusion, in the order in which they are applied. Its length grows, so it is not public API.
    #[doc(hidden)]
    pub const ALL: [Self; 8] = [
        Self::Mixture,
        Self::Gated,
        Self::SharedInput,
        Self::FourProjections,
        Self::Residual,
        Self::NormLinear,
        Self::HeadTransform,
        Self::ValueNorm,
    ];
}

pub(crate) fn fuse(graph: &Graph, accepted: &[Fusion]) -> Graph {
    let mut nodes = graph.nodes.clone();
    let most_projections = if accepted.contains(&Fusion::FourProjections) { 4 } else { 3 };
    for fusion in Fusion::ALL.into_iter().filter(|fusion| accepted.contains(fusion)) {
        let mut fuser = Fuser::new(graph, nodes);
        for at in 0..fuser.nodes.len() {
            match fusion {
                Fusion::Gated => fuser.gated(at),
                Fusion::SharedInput => fuser.shared_input(at, most_projections),
                Fusion::FourProjections => None,
                Fusion::Mixture => fuser.mixture(at),
                Fusion::Residual => fuser.residual(at),
                Fusion::NormLinear => fuser.norm_linear(at),
                Fusion::HeadTransform => fuser.head_transform(at),
                Fusion::ValueNorm => fuser.value_norm(at),
            };
        }
        nodes = fuser.nodes.into_iter().flatten().collect();
    }
    let mut fused = graph.clone();
    fused.nodes = nodes;
    fused
}

/// One fusion's walk over the nodes. Each rule returns `None` where it does not apply.
pub(super) struct Fuser<'a> {
    pub graph: &'a Graph,
    /// `None` once a node has been folded into another.
    nodes: Vec<Option<Node>>,
    pub writer: Vec<usize>,
    pub readers: Vec<Vec<usize>>,
    /// For each node, the exchanges before it. No op moves past one, as the host may change weights there.
    legs: Vec<usize>,
}

impl<'a> Fuser<'a> {
    fn new(graph: &'a Graph, nodes: Vec<Node>) -> Self {
        let (mut writer, mut readers) = (vec![0; graph.shapes.len()], vec![vec![]; graph.shapes.len()]);
        let (mut legs, mut leg) = (vec![], 0);
        for (at, node) in nodes.iter().enumerate() {
            legs.push(leg);
            leg += usize::from(matches!(node.op, Op::Exchange(_)));
            node.op.inputs().iter().for_each(|input| readers[input.0].push(at));
            node.outputs.iter().for_each(|output| writer[output.0] = at);
        }
        Self { graph, nodes: nodes.into_iter().map(Some).collect(), writer, readers, legs }
    }

    pub fn op(&self, at: usize) -> Option<&Op> {
        self.nodes[at].as_ref().map(|node| &node.op)
    }

    /// The op that writes `value`, if nothing but one reader needs the value to exist.
    pub fn foldable(&self, value: Value) -> Option<&Op> {
        (self.readers[value.0].len() == 1 && self.graph.kept().all(|kept| kept != value))
            .then(|| self.op(self.writer[value.0]))?
    }

    /// The input and projection of a foldable linear op that has had nothing folded into it.
    pub fn bare_projection(&self, value: Value) -> Option<(Value, Projection)> {
        match self.foldable(value)? {
            Op::Linear(Linear { input, norm: None, projections, residual: None })
                if projections.len() == 1 =>
            {
                Some((*input, projections[0]))
            }
            _ => None,
        }
    }

    /// Puts `op` at `at`, and removes the nodes that wrote `folded`.
    pub fn replace(&mut self, at: usize, op: Op, folded: &[Value]) -> Option<()> {
        folded.iter().all(|value| self.legs[self.writer[value.0]] == self.legs[at]).then_some(())?;
        self.nodes[at].as_mut()?.op = op;
        folded.iter().for_each(|value| self.nodes[self.writer[value.0]] = None);
        Some(())
    }

    fn gated(&mut self, at: usize) -> Option<()> {
        let &Op::Multiply(activated, raised) = self.op(at)? else { return None };
        let &Op::Activation { input: gating, activation } = self.foldable(activated)? else { return None };
        let ((input, gate), (other, up)) = (self.bare_projection(gating)?, self.bare_projection(raised)?);
        if input != other || self.graph.weight(gate.weight).format != self.graph.weight(up.weight).format {
            return None;
        }
        self.replace(at, Op::Gated { input, norm: None, gate, up, activation }, &[activated, gating, raised])
    }

    fn shared_input(&mut self, at: usize, most: usize) -> Option<()> {
        let Op::Linear(Linear { input, .. }) = self.op(at)? else { return None };
        let has_room = |&earlier: &usize| {
            earlier < at
                && self.legs[earlier] == self.legs[at]
                && matches!(self.op(earlier), Some(Op::Linear(l)) if l.projections.len() < most)
        };
        let earlier = self.readers[input.0].iter().copied().find(has_room)?;
        let Node { op: Op::Linear(linear), outputs } = self.nodes[at].take()? else { return None };
        let Node { op: Op::Linear(host), outputs: host_outputs } = self.nodes[earlier].as_mut()? else {
            return None;
        };
        host.projections.extend(linear.projections);
        host_outputs.extend(outputs);
        Some(())
    }

    fn residual(&mut self, at: usize) -> Option<()> {
        let &Op::Add(a, b) = self.op(at)? else { return None };
        let (projected, residual, (input, projection)) =
            [(b, a), (a, b)].into_iter().find_map(|(x, y)| Some((x, y, self.bare_projection(x)?)))?;
        let linear = Linear { input, norm: None, projections: vec![projection], residual: Some(residual) };
        self.replace(at, Op::Linear(linear), &[projected])
    }

    /// The input and norm of a foldable norm over runs of `len` values.
    fn norm_over(&self, value: Value, len: usize) -> Option<(Value, Norm)> {
        match *self.foldable(value)? {
            Op::Norm { input, norm } if self.graph.weight(norm.gain).cols == len => Some((input, norm)),
            _ => None,
        }
    }

    fn norm_linear(&mut self, at: usize) -> Option<()> {
        let mut op = self.op(at)?.clone();
        let (Op::Linear(Linear { input, norm, .. }) | Op::Gated { input, norm, .. }) = &mut op else {
            return None;
        };
        let normed = *input;
        let (source, found) = self.norm_over(normed, self.graph.shape(normed).width)?;
        (*input, *norm) = (source, Some(found));
        self.replace(at, op, &[normed])
    }

    fn head_norm(&self, value: Value, head_dim: usize) -> Option<(Value, Norm)> {
        self.norm_over(value, head_dim).filter(|(_, norm)| norm.is_plain_rms())
    }

    fn value_norm(&mut self, at: usize) -> Option<()> {
        let &Op::Attention(attention) = self.op(at)? else { return None };
        let (value, norm) = self.head_norm(attention.value, self.graph.cache(attention.cache).head_dim)?;
        self.replace(
            at,
            Op::Attention(Attention { value, value_norm: Some(norm), ..attention }),
            &[attention.value],
        )
    }

    fn head_transform(&mut self, at: usize) -> Option<()> {
        let &Op::Attention(mut attention) = self.op(at)? else { return None };
        let head_dim = self.graph.cache(attention.cache).head_dim;
        let mut folded = vec![];
        let mut unwind = |value: &mut Value| {
            let mut transform = HeadTransform::default();
            if let Some(&Op::Rope { input, rope }) = self.foldable(*value)
                && rope.head_dim == head_dim
            {
                folded.push(std::mem::replace(value, input));
                transform.rope = Some(rope);
            }
            if let Some((input, norm)) = self.head_norm(*value, head_dim) {
                folded.push(std::mem::replace(value, input));
                transform.norm = Some(norm);
            }
            transform
        };
        attention.query_transform = unwind(&mut attention.query);
        attention.key_transform = unwind(&mut attention.key);
        self.replace(at, Op::Attention(attention), &folded)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Activation, Format, GraphBuilder, Index, NormKind, Pairing, Result, Rope};

    fn llama_layer(up_format: Format) -> Result<Graph> {
        let mut g = GraphBuilder::new();
        let norm = Norm { kind: NormKind::Rms, gain: g.table("gain", 1, 64)?, bias: None, epsilon: 1e-5 };
        let rope = Rope { table: g.table("rope", 8, 32)?, head_dim: 32, pairing: Pairing::Halves };
        let linear = |g: &mut GraphBuilder, x, format| {
            let weight = g.matrix("w", format, 64, 64)?;
            g.linear(x, Projection { weight, bias: None })
        };
        let table = g.matrix("embedding", Format::F16, 9, 64)?;
        let x = g.embed(table, Index::Token, 1.0)?;
        let normed = g.norm(x, norm)?;
        let mut qkv = [normed; 3];
        for (at, format) in [Format::Q4_0, Format::Q4_0, Format::Q8_0].into_iter().enumerate() {
            let projected = linear(&mut g, normed, format)?;
            qkv[at] = if at < 2 { g.rope(projected, rope)? } else { projected };
        }
        let attended = g.attention(qkv, 32, None, 1.0)?;
        let projected = linear(&mut g, attended, Format::F16)?;
        let x = g.add(x, projected)?;
        let normed = g.norm(x, norm)?;
        let (gate, up) = (linear(&mut g, normed, Format::F16)?, linear(&mut g, normed, up_format)?);
        let activated = g.activation(gate, Activation::Silu);
        let hidden = g.multiply(activated, up)?;
        let down = linear(&mut g, hidden, Format::F16)?;
        let x = g.add(x, down)?;
        let output = g.select(x)?;
        g.finish(output)
    }

    fn names(graph: &Graph) -> String {
        graph.nodes().iter().map(|node| node.op.name()).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_llama_layer_is_five_ops() {
        let fused = fuse(&llama_layer(Format::F16).unwrap(), &Fusion::ALL);
        assert_eq!(names(&fused), "embed linear attention linear gated linear select");
    }

    #[test]
    fn a_gate_in_another_format_only_shares_its_input() {
        let fused = fuse(&llama_layer(Format::Q8_0).unwrap(), &Fusion::ALL);
        assert_eq!(names(&fused), "embed linear attention linear linear activation multiply linear select");
    }
}
