//! Finds a layer's whole mixture of experts among its unfused ops.

use super::fusion::Fuser;
use crate::{Activation, Gating, Mixture, Norm, Op, SharedExpert, Value, WeightId};

impl Fuser<'_> {
    /// Applies only if the block is exactly what [`Mixture`] describes. One with an adapter in it stays as it is.
    pub(super) fn mixture(&mut self, at: usize) -> Option<()> {
        let &Op::Add(input, update) = self.op(at)? else { return None };
        let &Op::Experts(experts) = self.foldable(update)? else { return None };
        let &Op::Route { scores, routing } = self.foldable(experts.choices)? else { return None };
        (routing.is_plain() && experts.stack.gating == Gating::Plain && experts.biases.is_none())
            .then_some(())?;
        let (x, stack) = (experts.input, experts.stack);
        let mut folded = vec![update, experts.choices, scores, x];
        let (router, norm) = (self.matrix_from(x, scores)?, self.plain_norm(input, x)?);
        let shared = match experts.shared {
            Some(values) => Some(self.shared_expert(x, values, stack.activation, &mut folded)?),
            None => None,
        };
        let readers = if shared.is_some() { 5 } else { 2 };
        if self.readers[x.0].len() != readers || self.graph.kept().any(|kept| kept == x) {
            return None;
        }
        self.replace(at, Op::Mixture(Mixture { input, norm, router, routing, stack, shared }), &folded)
    }

    /// The norm that makes `output` of `input`, if it is an RMS norm of whole rows without bias.
    fn plain_norm(&self, input: Value, output: Value) -> Option<Norm> {
        let &Op::Norm { input: source, norm } = self.op(self.writer[output.0])? else { return None };
        let is_whole = self.graph.weight(norm.gain).cols == self.graph.shape(input).width;
        (source == input && is_whole && norm.is_plain_rms()).then_some(norm)
    }

    /// The matrix that alone makes `output` of `input`.
    fn matrix_from(&self, input: Value, output: Value) -> Option<WeightId> {
        let (source, projection) = self.bare_projection(output)?;
        (source == input && projection.bias.is_none()).then_some(projection.weight)
    }

    fn shared_expert(
        &self,
        x: Value,
        [result, scored]: [Value; 2],
        activation: Activation,
        folded: &mut Vec<Value>,
    ) -> Option<SharedExpert> {
        let (between, _) = self.bare_projection(result)?;
        let &Op::Multiply(activated, raised) = self.foldable(between)? else { return None };
        let &Op::Activation { input: gating, activation: own } = self.foldable(activated)? else {
            return None;
        };
        let (gate, up) = (self.matrix_from(x, gating)?, self.matrix_from(x, raised)?);
        let (down, score) = (self.matrix_from(between, result)?, self.matrix_from(x, scored)?);
        folded.extend([result, scored, between, activated, raised, gating]);
        let is_alike = own == activation && self.graph.weight(gate).format == self.graph.weight(up).format;
        is_alike.then_some(SharedExpert { gate, up, down, score })
    }
}
