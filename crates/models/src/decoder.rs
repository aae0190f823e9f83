//! The one decoder: a [`Spec`] becomes an unfused graph.

use std::ops::Range;

use surefoot_core::{Graph, GraphBuilder, Index, Norm, NormKind, Projection, Result, Rope, Value, WeightId};

use crate::parameter::{Parameter, Part};
use crate::{Rotary, Spec};

/// Declares weights in a graph, and remembers where their numbers will come from.
pub(crate) trait Declare {
    fn parameter(&mut self, graph: &mut GraphBuilder, parameter: Parameter) -> Result<WeightId>;

    fn rope_table(&mut self, graph: &mut GraphBuilder, rotary: &Rotary) -> Result<WeightId>;
}

/// The graph from tokens to logits and sampled tokens, for sequences of up to `context` positions.
pub(crate) fn build(spec: &Spec, context: usize, weights: &mut dyn Declare) -> Result<Graph> {
    let mut decoder = Decoder { spec, context, weights, graph: GraphBuilder::new(), layer: None };
    let embedding = decoder.weight(Part::TokenEmbedding)?;
    let hidden = decoder.forward(embedding)?;
    let weight = if spec.tied { embedding } else { decoder.weight(Part::Output)? };
    let logits = decoder.graph.linear(hidden, Projection { weight, bias: None })?;
    decoder.graph.finish_sampling(logits)
}

/// The same graph as far as the normed hidden state of the wanted rows, and still open.
pub(crate) fn build_body(
    spec: &Spec,
    context: usize,
    weights: &mut dyn Declare,
) -> Result<(GraphBuilder, Value)> {
    let mut decoder = Decoder { spec, context, weights, graph: GraphBuilder::new(), layer: None };
    let embedding = decoder.weight(Part::TokenEmbedding)?;
    let hidden = decoder.forward(embedding)?;
    Ok((decoder.graph, hidden))
}

/// The graph of one layer alone, from rows of the residual stream to rows of it.
pub(crate) fn build_layer(
    spec: &Spec,
    context: usize,
    layer: usize,
    weights: &mut dyn Declare,
) -> Result<Graph> {
    let mut decoder = Decoder { spec, context, weights, graph: GraphBuilder::new(), layer: None };
    let input = decoder.graph.input(spec.hidden)?;
    let output = decoder.layers(input, layer..layer + 1)?;
    decoder.graph.finish(output)
}

struct Decoder<'a> {
    spec: &'a Spec,
    context: usize,
    weights: &'a mut dyn Declare,
    graph: GraphBuilder,
    /// The layer being built, whose weights a [`Part`] stands for.
    layer: Option<usize>,
}

impl Decoder<'_> {
    fn forward(&mut self, embedding: WeightId) -> Result<Value> {
        let spec = self.spec;
        let mut x = self.graph.embed(embedding, Index::Token, spec.embedding_scale)?;
        if spec.rope.is_none() {
            let table = self.weight(Part::PositionEmbedding)?;
            let positions = self.graph.embed(table, Index::Position, 1.0)?;
            x = self.graph.add(x, positions)?;
        }
        x = self.layers(x, 0..spec.layers())?;
        self.norm(x, Part::OutputNorm)
    }

    fn layers(&mut self, mut x: Value, layers: Range<usize>) -> Result<Value> {
        let (spec, last) = (self.spec, layers.end - 1);
        let rope = self.rope(spec.rope.as_ref(), |window| window.is_none() || spec.window_rope.is_none())?;
        let window_rope = self.rope(spec.window_rope.as_ref(), |window| window.is_some())?;
        for (layer, window) in layers.map(|layer| (layer, spec.windows[layer])) {
            self.layer = Some(layer);
            let mut attended = self.attention(x, window, window.and(window_rope).or(rope))?;
            if layer == last {
                // From here on no row reads another, so only the wanted ones are computed.
                (x, attended) = (self.graph.select(x)?, self.graph.select(attended)?);
            }
            let update = self.linear(attended, Part::AttentionOutput, spec.biases.attention_output)?;
            x = self.residual(x, update, Part::PostAttentionNorm)?;
            let update = self.feed_forward(x)?;
            x = self.residual(x, update, Part::PostFeedForwardNorm)?;
        }
        self.layer = None;
        Ok(x)
    }

    fn attention(&mut self, x: Value, window: Option<usize>, rope: Option<Rope>) -> Result<Value> {
        let spec = self.spec;
        let x = self.norm(x, Part::AttentionNorm)?;
        let mut query = self.linear(x, Part::Query, spec.biases.qkv)?;
        let mut key = self.linear(x, Part::Key, spec.biases.qkv)?;
        let value = self.linear(x, Part::Value, spec.biases.qkv)?;
        if spec.head_norms {
            (query, key) = (self.norm(query, Part::QueryNorm)?, self.norm(key, Part::KeyNorm)?);
        }
        if let Some(rope) = rope {
            (query, key) = (self.graph.rope(query, rope)?, self.graph.rope(key, rope)?);
        }
        // A window that the context never fills would only cost a second page table.
        let window = window.filter(|&window| window < self.context);
        self.graph.attention([query, key, value], spec.head_dim, window, spec.attention_scale)
    }

    fn feed_forward(&mut self, x: Value) -> Result<Value> {
        let (activation, biased) = (self.spec.activation, self.spec.biases.feed_forward);
        let x = self.norm(x, Part::FeedForwardNorm)?;
        let first = self.linear(x, if self.spec.gated { Part::Gate } else { Part::Up }, biased)?;
        let mut inner = self.graph.activation(first, activation);
        if self.spec.gated {
            let up = self.linear(x, Part::Up, biased)?;
            inner = self.graph.multiply(inner, up)?;
        }
        self.linear(inner, Part::Down, biased)
    }

    fn residual(&mut self, x: Value, update: Value, post_norm: Part) -> Result<Value> {
        let update = if self.spec.post_norms { self.norm(update, post_norm)? } else { update };
        self.graph.add(x, update)
    }

    fn linear(&mut self, x: Value, part: Part, biased: bool) -> Result<Value> {
        let projection = Projection { weight: self.weight(part)?, bias: self.bias(part, biased)? };
        self.graph.linear(x, projection)
    }

    fn norm(&mut self, x: Value, part: Part) -> Result<Value> {
        let (kind, epsilon) = (self.spec.norm, self.spec.epsilon);
        let (gain, bias) = (self.weight(part)?, self.bias(part, kind == NormKind::Layer)?);
        self.graph.norm(x, Norm { kind, gain, bias, epsilon })
    }

    /// Declares the table of `rotary`, if it `serves` the window of any layer.
    fn rope(
        &mut self,
        rotary: Option<&Rotary>,
        serves: impl Fn(&Option<usize>) -> bool,
    ) -> Result<Option<Rope>> {
        let Some(rotary) = rotary.filter(|_| self.spec.windows.iter().any(serves)) else { return Ok(None) };
        let table = self.weights.rope_table(&mut self.graph, rotary)?;
        Ok(Some(Rope { table, head_dim: self.spec.head_dim, pairing: self.spec.pairing }))
    }

    fn weight(&mut self, part: Part) -> Result<WeightId> {
        self.weights.parameter(&mut self.graph, Parameter { part, layer: self.layer, bias: false })
    }

    fn bias(&mut self, part: Part, present: bool) -> Result<Option<WeightId>> {
        let parameter = Parameter { part, layer: self.layer, bias: true };
        present.then(|| self.weights.parameter(&mut self.graph, parameter)).transpose()
    }
}
