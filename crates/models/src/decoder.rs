//! The one decoder: a [`Spec`] becomes an unfused graph.

use std::ops::Range;
use std::sync::Arc;

use surefoot_core::{
    DeltaTables, Error, ErrorKind, ExpertStack, Graph, GraphBuilder, Index, NormKind, Projection, Result,
    Rope, Section, Value, WeightId,
};

use crate::parameter::{Parameter, Part};
use crate::rope::Rotary;
use crate::spec::{Attention, DeltaNet, Dense, Experts, FeedForward, Mixer, Norm, Spec};

/// Declares weights in a graph, and remembers where their numbers will come from.
pub(crate) trait Declare {
    fn parameter(&mut self, graph: &mut GraphBuilder, parameter: Parameter) -> Result<WeightId>;

    fn rope_table(&mut self, graph: &mut GraphBuilder, rotary: &Rotary) -> Result<WeightId>;
}

/// Builds one graph, for sequences of up to `context` positions.
pub(crate) struct Decoder<'a> {
    spec: &'a Spec,
    context: usize,
    weights: &'a mut dyn Declare,
    graph: GraphBuilder,
    rope_tables: Vec<(&'a Arc<Rotary>, WeightId)>,
    /// The layer being built, whose weights a [`Part`] stands for.
    layer: Option<usize>,
    /// The layer from which on only the wanted rows are computed.
    last_layer: Option<usize>,
}

impl<'a> Decoder<'a> {
    pub fn new(spec: &'a Spec, context: usize, weights: &'a mut dyn Declare) -> Self {
        let graph = GraphBuilder::new();
        Self { spec, context, weights, graph, rope_tables: vec![], layer: None, last_layer: None }
    }

    /// From tokens to logits and sampled tokens. The logits' scale is left to the output norm's weights.
    pub fn whole(mut self) -> Result<Graph> {
        let embedding = self.weight(Part::TokenEmbedding)?;
        let hidden = self.forward(embedding)?;
        let weight = if self.spec.tied { embedding } else { self.weight(Part::Output)? };
        let logits = self.graph.linear(hidden, Projection { weight, bias: None })?;
        self.graph.finish_sampling(logits)
    }

    /// The same as far as the normed hidden state of the wanted rows, and still open.
    pub fn body(mut self) -> Result<(GraphBuilder, Value)> {
        let embedding = self.weight(Part::TokenEmbedding)?;
        let hidden = self.forward(embedding)?;
        Ok((self.graph, hidden))
    }

    /// One layer alone, from rows of the residual stream to rows of it.
    pub fn one_layer(mut self, layer: usize) -> Result<Graph> {
        if self.spec.residual_scale != 1.0 {
            let (why, fix) =
                ("the model scales what its blocks add to the residual stream", "Run all of it.");
            return Err(Error::new(ErrorKind::Model, "cannot run one layer alone", why, fix));
        }
        let input = self.graph.input(self.spec.hidden)?;
        let output = self.layers(input, layer..layer + 1)?;
        self.graph.finish(output)
    }

    fn forward(&mut self, embedding: WeightId) -> Result<Value> {
        let spec = self.spec;
        let mut x = self.graph.embed(embedding, Index::Token, spec.on_stream(spec.embedding_scale))?;
        if spec.learnt_positions {
            let table = self.weight(Part::PositionEmbedding)?;
            let positions = self.graph.embed(table, Index::Position, spec.on_stream(1.0))?;
            x = self.graph.add(x, positions)?;
        }
        x = self.layers(x, 0..spec.layers.len())?;
        self.graph.begin(Section::Head);
        self.norm(x, spec.stream_norm(spec.output_norm), Part::OutputNorm)
    }

    fn layers(&mut self, mut x: Value, layers: Range<usize>) -> Result<Value> {
        for rotary in self.spec.ropes() {
            self.rope_tables.push((rotary, self.weights.rope_table(&mut self.graph, rotary)?));
        }
        self.last_layer = layers.clone().last();
        for (index, layer) in layers.map(|index| (index, &self.spec.layers[index])) {
            self.layer = Some(index);
            self.graph.begin(Section::Mixer(index));
            let input = self.norm(x, self.spec.stream_norm(layer.mixer_norms.before), Part::AttentionNorm)?;
            let update = match &layer.mixer {
                Mixer::Attention(attention) => self.attention(input, attention, &mut x)?,
                Mixer::DeltaNet(net) => self.delta_net(input, net, &mut x)?,
            };
            x = self.residual(x, update, layer.mixer_norms.after, Part::PostAttentionNorm)?;

            self.graph.begin(Section::FeedForward(index));
            let input =
                self.norm(x, self.spec.stream_norm(layer.feed_forward_norms.before), Part::FeedForwardNorm)?;
            let update = match &layer.feed_forward {
                FeedForward::Dense(dense) => self.dense(input, dense, [Part::Gate, Part::Up, Part::Down])?,
                FeedForward::Experts(experts) => self.experts(input, experts)?,
            };
            x = self.residual(x, update, layer.feed_forward_norms.after, Part::PostFeedForwardNorm)?;
        }
        self.layer = None;
        Ok(x)
    }

    fn attention(&mut self, x: Value, attention: &Attention, stream: &mut Value) -> Result<Value> {
        let Attention { head_dim, pairing, qkv_bias, .. } = *attention;
        let mut query = self.linear(x, Part::Query, qkv_bias)?;
        let mut key = self.linear(x, Part::Key, qkv_bias)?;
        let value = self.linear(x, Part::Value, qkv_bias)?;
        let gate = attention.gated.then(|| self.linear(x, Part::QueryGate, qkv_bias)).transpose()?;
        if let Some(norm) = attention.head_norm {
            (query, key) = (self.norm(query, norm, Part::QueryNorm)?, self.norm(key, norm, Part::KeyNorm)?);
        }
        let is_own = |rotary| attention.rope.as_ref().is_some_and(|own| Arc::ptr_eq(own, rotary));
        if let Some(&(_, table)) = self.rope_tables.iter().find(|(rotary, _)| is_own(rotary)) {
            let rope = Rope::new(table, head_dim, pairing);
            (query, key) = (self.graph.rope(query, rope)?, self.graph.rope(key, rope)?);
        }
        // A window that the context never fills would only cost a second page table.
        let window = attention.window.filter(|&window| window < self.context);
        let mixed =
            self.graph.gated_attention([query, key, value], gate, head_dim, window, attention.scale)?;
        let mixed = self.keep_wanted(mixed, stream)?;
        self.linear(mixed, Part::AttentionOutput, attention.output_bias)
    }

    fn delta_net(&mut self, x: Value, net: &DeltaNet, stream: &mut Value) -> Result<Value> {
        let mut inputs = [x; 4];
        for (input, part) in
            inputs.iter_mut().zip([Part::DeltaInput, Part::DeltaGate, Part::Decay, Part::Strength])
        {
            *input = self.linear(x, part, false)?;
        }
        let tables = DeltaTables::new(
            self.weight(Part::Convolution)?,
            self.weight(Part::DecayBias)?,
            self.weight(Part::DecayScale)?,
            self.norm_weights(net.norm, Part::DeltaNorm)?,
        );
        let mixed = self.graph.delta_net(inputs, net.state, tables, net.order)?;
        let mixed = self.keep_wanted(mixed, stream)?;
        self.linear(mixed, Part::DeltaOutput, false)
    }

    /// Once the last layer has mixed its positions no row reads another, so only the wanted ones go on.
    fn keep_wanted(&mut self, mixed: Value, stream: &mut Value) -> Result<Value> {
        if self.layer != self.last_layer {
            return Ok(mixed);
        }
        *stream = self.graph.select(*stream)?;
        self.graph.select(mixed)
    }

    fn dense(&mut self, x: Value, dense: &Dense, [gate, up, down]: [Part; 3]) -> Result<Value> {
        let first = self.linear(x, if dense.gated { gate } else { up }, dense.bias)?;
        let mut inner = self.graph.activation(first, dense.activation);
        if dense.gated {
            let up = self.linear(x, up, dense.bias)?;
            inner = self.graph.multiply(inner, up)?;
        }
        self.linear(inner, down, dense.bias)
    }

    fn experts(&mut self, x: Value, experts: &Experts) -> Result<Value> {
        let scores = self.linear(x, Part::Router, false)?;
        let choices = self.graph.route(scores, experts.routing)?;
        let matrices =
            [self.weight(Part::ExpertGate)?, self.weight(Part::ExpertUp)?, self.weight(Part::ExpertDown)?];
        let shared = match experts.shared() {
            Some(dense) => Some([
                self.dense(x, &dense, [Part::SharedGate, Part::SharedUp, Part::SharedDown])?,
                self.linear(x, Part::SharedScore, false)?,
            ]),
            None => None,
        };
        self.graph.experts(x, choices, ExpertStack::new(experts.count, matrices, experts.activation), shared)
    }

    fn residual(&mut self, x: Value, update: Value, norm: Option<Norm>, part: Part) -> Result<Value> {
        let update = norm.map_or(Ok(update), |norm| self.norm(update, norm, part))?;
        self.graph.add(x, update)
    }

    fn linear(&mut self, x: Value, part: Part, biased: bool) -> Result<Value> {
        let projection = Projection { weight: self.weight(part)?, bias: self.bias(part, biased)? };
        self.graph.linear(x, projection)
    }

    fn norm(&mut self, x: Value, norm: Norm, part: Part) -> Result<Value> {
        let norm = self.norm_weights(norm, part)?;
        self.graph.norm(x, norm)
    }

    fn norm_weights(&mut self, Norm { kind, epsilon }: Norm, part: Part) -> Result<surefoot_core::Norm> {
        let (gain, bias) = (self.weight(part)?, self.bias(part, kind == NormKind::Layer)?);
        Ok(surefoot_core::Norm { kind, gain, bias, epsilon })
    }

    fn weight(&mut self, part: Part) -> Result<WeightId> {
        self.weights.parameter(&mut self.graph, Parameter { part, layer: self.layer, bias: false })
    }

    fn bias(&mut self, part: Part, present: bool) -> Result<Option<WeightId>> {
        let parameter = Parameter { part, layer: self.layer, bias: true };
        present.then(|| self.weights.parameter(&mut self.graph, parameter)).transpose()
    }
}
