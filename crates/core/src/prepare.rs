//! From a graph to a program on one back end.

use crate::{Ability, Backend, Bindings, Error, Fusion, Graph, Limits, Plan, Program, Result, passes};

impl Graph {
    /// Refuses it, by name, if `backend` cannot run it.
    pub fn check_on(&self, backend: &dyn Backend) -> Result<()> {
        backend.check(&passes::rewrite(self, backend).map_err(|lack| passes::refusal(backend, lack))?.graph)
    }
}

impl Plan {
    /// Rewrites or refuses what `backend` does not declare, applies its fusions, and lays out the memory.
    pub fn for_backend(graph: &Graph, backend: &dyn Backend, limits: Limits) -> Result<Self> {
        Self::rewriting(graph, backend, backend.fusions(), limits)
    }

    pub(crate) fn rewriting(
        graph: &Graph,
        backend: &dyn Backend,
        fusions: &[Fusion],
        limits: Limits,
    ) -> Result<Self> {
        let done = passes::rewrite(graph, backend).map_err(|lack| passes::refusal(backend, lack))?;
        let mut plan = Self::new(&done.graph, fusions, limits)?;
        (plan.constants, plan.rewritten, plan.tables) = (done.constants, done.replaced, done.tables);
        plan.takes_rope_offsets = backend.abilities().contains(&Ability::RopeOffset);
        Ok(plan)
    }

    /// Compiles it on the back end that it was made for. `bindings` has the weights of the graph that it was
    /// made from; the tables that rewriting added are made here.
    pub fn compile(self, backend: &dyn Backend, mut bindings: Bindings) -> Result<Box<dyn Program>> {
        let (given, added) =
            self.graph().weights().split_at(self.graph().weights().len() - self.constants.len());
        if bindings.weights.len() != given.len() {
            return Err(Error::internal("cannot compile a plan", "its buffers do not match its graph"));
        }
        for (info, &constant) in added.iter().zip(&self.constants) {
            let table = backend.create_weight(info)?;
            backend.upload(&table, 0, bytemuck::cast_slice(&vec![constant; info.cols]))?;
            bindings.weights.push(table);
        }
        #[cfg(not(target_family = "wasm"))]
        if !self.tables.is_empty() {
            let wrap = crate::feeding::Feeding::wrapper(&self);
            return backend.compile(self, bindings).map(wrap);
        }
        backend.compile(self, bindings)
    }
}
