//! Adds routing and experts.

use super::{GraphBuilder, require};
use crate::{ExpertBiases, ExpertStack, Experts, Op, Result, Role, Routing, Section, Shape, Value, WeightId};

impl GraphBuilder {
    /// See [`Routing`].
    pub fn route(&mut self, scores: Value, mut routing: Routing) -> Result<Value> {
        let shape = self.shape(scores);
        require((1..=shape.width).contains(&routing.chosen), "the router", || {
            format!("it would choose {} of {} experts", routing.chosen, shape.width)
        })?;
        routing.tables_mut().try_for_each(|table| self.check_vector(*table, shape.width))?;
        Ok(self.push(Op::Route { scores, routing }, Shape { width: 2 * routing.chosen, ..shape }))
    }

    /// See [`Experts`].
    pub fn experts(
        &mut self,
        input: Value,
        choices: Value,
        stack: ExpertStack,
        shared: Option<[Value; 2]>,
    ) -> Result<Value> {
        self.biased_experts(input, choices, stack, shared, None)
    }

    /// The same with any [biases](ExpertBiases) of gate, up and down.
    pub fn biased_experts(
        &mut self,
        input: Value,
        choices: Value,
        stack: ExpertStack,
        shared: Option<[Value; 2]>,
        biases: Option<[WeightId; 3]>,
    ) -> Result<Value> {
        let shape @ Shape { width, .. } = self.shape(input);
        let inner = self.weight(stack.down, Role::Matrix)?.cols;
        for (id, rows, cols) in
            [(stack.gate, inner, width), (stack.up, inner, width), (stack.down, width, inner)]
        {
            let info = self.weight(id, Role::Matrix)?;
            let wanted = (stack.count.saturating_mul(ExpertStack::stride(rows)), cols);
            require((info.rows, info.cols) == wanted, &info.name, || {
                format!(
                    "it is {}×{}, which is not {} experts of {rows}×{cols}",
                    info.rows, info.cols, stack.count
                )
            })?;
        }
        let (gate, up) = (&self.weights[stack.gate.0], &self.weights[stack.up.0]);
        require(gate.format == up.format, &up.name, || {
            format!(
                "it is {} and {} is {}, and experts need one format for both",
                up.format, gate.name, gate.format
            )
        })?;
        // Kernels index the stack by the choices, so nothing but a router may have written them.
        let is_routed = matches!(self.writer(choices), Some(&Op::Route { scores, .. })
            if self.shape(scores) == Shape { width: stack.count, ..shape });
        require(is_routed, "experts", || format!("their choices are not a router's among {}", stack.count))?;
        let fits = shared
            .is_none_or(|values| values.map(|it| self.shape(it)) == [shape, Shape { width: 1, ..shape }]);
        require(fits, "the shared expert", || "its result or its score has the wrong shape".to_owned())?;
        for (table, cols) in biases.into_iter().flatten().zip([inner, inner, width]) {
            self.check_table(table, stack.count, cols)?;
        }
        let biases = biases.map(|[gate, up, down]| ExpertBiases { gate, up, down, choices });
        if let Some(&(_, Section::FeedForward(layer))) = self.sections.last() {
            self.routed_layers.push(layer);
        }
        self.expert_format.get_or_insert(self.weights[stack.gate.0].format);
        Ok(self.push(Op::Experts(Experts { input, choices, stack, shared, biases }), shape))
    }
}
