//! What a model's routers choose for given tokens, read back from the device that ran them.

use std::ops::Range;

use surefoot_core::{
    Backend, Buffer, Error, Graph, Limits, Op, PAGE_TOKENS, Plan, Result, Routing, WeightInfo,
};

use crate::engine::Engine;

/// One [`Op::Route`] of an unfused graph.
pub struct Router {
    /// Its place in the graph.
    pub node: usize,
    /// Experts that it chooses among.
    pub experts: usize,
    pub routing: Routing,
    /// Its part of a row that has every router's choices.
    columns: Range<usize>,
}

impl Router {
    pub fn all(graph: &Graph) -> Vec<Self> {
        let mut routers = Vec::<Self>::new();
        for (node, it) in graph.nodes().iter().enumerate() {
            if let Op::Route { scores, routing } = it.op {
                let first = routers.last().map_or(0, |last| last.columns.end);
                let columns = first..first + 2 * routing.chosen;
                routers.push(Self { node, experts: graph.shape(scores).width, routing, columns });
            }
        }
        routers
    }

    /// The experts that it chose in a row of [`Recorder::choices`], with their weights.
    pub fn chosen(&self, row: &[f32]) -> impl Iterator<Item = (usize, f32)> {
        let (numbers, weights) = row[self.columns.clone()].split_at(self.routing.chosen);
        let numbers = numbers.iter().map(|number| (number.round() as usize).min(self.experts - 1));
        numbers.zip(weights.iter().copied())
    }
}

/// A program that runs a model as far as its last router, on weights that are on the device already.
pub struct Recorder {
    engine: Engine,
    width: usize,
}

impl Recorder {
    /// For sequences of up to `context` tokens. It has a cache of its own.
    pub fn new(backend: &dyn Backend, graph: &Graph, weights: &[Buffer], context: usize) -> Result<Self> {
        /// Small steps take little memory, of which the model may have left only its headroom.
        const MOST_STEP_TOKENS: usize = 256;
        let no_router = || Error::internal("cannot record a model's choices", "it has no router");
        let (graph, matrices) = graph.with_choices_as_output().ok_or_else(no_router)?;
        let mut all = weights.to_vec();
        for (info, values) in graph.weights()[weights.len()..].iter().zip(&matrices) {
            all.push(upload_floats(backend, info, values)?);
        }
        let tokens = backend.step_tokens().min(context).min(MOST_STEP_TOKENS);
        let pages = vec![context.div_ceil(PAGE_TOKENS); graph.windows().len()];
        let limits = Limits::new(tokens, 1, tokens, context, pages).with_state_slots(1);
        let engine = Engine::compile(backend, Plan::for_backend(&graph, backend, limits)?, all)?;
        Ok(Self { engine, width: graph.shape(graph.output()).width })
    }

    /// A row for each of `tokens` from `from` on.
    pub fn choices(&self, tokens: &[u32], from: usize) -> Result<Vec<Vec<f32>>> {
        let mut rows = vec![];
        self.engine.score(tokens, from, usize::MAX, |more| {
            rows.extend(more.chunks(self.width).map(<[f32]>::to_vec));
            Ok(())
        })?;
        Ok(rows)
    }
}

/// Makes an F32 weight of `values`.
pub fn upload_floats(backend: &dyn Backend, info: &WeightInfo, values: &[f32]) -> Result<Buffer> {
    let buffer = backend.create_weight(info)?;
    let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    backend.upload(&buffer, 0, &bytes).map(|()| buffer)
}
