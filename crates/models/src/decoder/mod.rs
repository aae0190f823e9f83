//! The one decoder: a [`Spec`] becomes an unfused graph.
//!
//! This file has the loop over the layers. Each kind of block has a file beside it, with the tensors that only it has.

mod attended;
mod attention;
mod convolution;
mod delta_net;
mod feed_forward;
mod layer_embeddings;
#[cfg(not(target_family = "wasm"))]
mod prediction;
mod relative;
mod streams;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use surefoot_core::{
    Activation, Error, ErrorKind, Expression, FileTable, Graph, GraphBuilder, Index, NormKind, Projection,
    Result, Section, Value, WeightId,
};

pub(crate) use self::attended::MESSAGE_QUERIES;
pub(crate) use self::attention::{INDEX_QUERY_KEY, SEPARATE_GATE};
pub(crate) use self::feed_forward::{EXPERT_BIAS, EXPERT_FACTORS, ROUTER_GAIN};
pub(crate) use self::layer_embeddings::LAYER_FACTOR;
pub(crate) use self::relative::DISTANCES;
pub(crate) use self::streams::{FEED_FORWARD_DOWN_INJECT, MIXER_DOWN_INJECT, N_GRAM_TABLE};
use crate::parameter::{Parameter, Part, Tensor};
use crate::rope::Rotary;
use crate::spec::{Layer, Mixer, NGrams, Norm, Residual, Spec};

/// A browser's module has no room for the blocks that only its missing families have.
const HAS_EVERY_BLOCK: bool = cfg!(not(target_family = "wasm"));

const EMBEDDING_NORM: Part =
    Part::Own(&Tensor::gain("token_embd_norm.weight", "embed_tokens.embed_norm.weight"));

/// Declares weights in a graph, and remembers where their numbers will come from.
pub(crate) trait Declare {
    fn parameter(&mut self, graph: &mut GraphBuilder, parameter: Parameter) -> Result<WeightId>;

    /// Row `p` has the angles of position `p - delay`.
    fn rope_table(&mut self, graph: &mut GraphBuilder, rotary: &Rotary, delay: usize) -> Result<WeightId>;

    /// A table with these `values`, in rows of `cols`.
    fn constant(&mut self, graph: &mut GraphBuilder, values: Vec<f32>, cols: usize) -> Result<WeightId>;

    /// One that has a row for each token, or rows for each token's n-grams.
    fn file_table(&mut self, parameter: Parameter, n_grams: Option<&Arc<NGrams>>) -> Result<FileTable>;

    /// The power of two by which a layer's values are divided while they are in the cache.
    fn value_scale(&self, layer: usize) -> f32;
}

/// Builds one graph, for sequences of up to `context` positions.
pub(crate) struct Decoder<'a> {
    spec: &'a Spec,
    context: usize,
    weights: &'a mut dyn Declare,
    graph: GraphBuilder,
    /// Each weight is declared once, though a layer may run several times.
    declared: HashMap<Parameter, WeightId>,
    /// By the bits of their values, and their width.
    constants: HashMap<(Vec<u32>, usize), WeightId>,
    /// With their delays.
    rope_tables: Vec<(&'a Arc<Rotary>, usize, WeightId)>,
    /// The keys and the values of each layer that has its own.
    keys: HashMap<usize, [Value; 2]>,
    /// The layer being built, whose weights a [`Part`] stands for.
    layer: Option<usize>,
    /// The layer from which on only the wanted rows are computed.
    last_layer: Option<usize>,
    /// The streams at the end, if there are several.
    hidden: Option<Value>,
}

impl<'a> Decoder<'a> {
    pub fn new(spec: &'a Spec, context: usize, weights: &'a mut dyn Declare) -> Self {
        let (graph, declared, constants, rope_tables, keys) = Default::default();
        Self {
            spec,
            context,
            weights,
            graph,
            declared,
            constants,
            rope_tables,
            keys,
            layer: None,
            last_layer: None,
            hidden: None,
        }
    }

    /// From tokens to logits and sampled tokens. The logits' scale is left to the output norm's weights.
    /// Also gives the value that a prediction head would go on from.
    pub fn whole(mut self) -> Result<(Graph, Value)> {
        let hidden = self.forward()?;
        self.sample_from(hidden)
    }

    fn sample_from(mut self, hidden: Value) -> Result<(Graph, Value)> {
        let mut logits =
            self.linear(hidden, if self.spec.tied { Part::TokenEmbedding } else { Part::Output }, false)?;
        if let Some(cap) = self.spec.logit_cap {
            logits =
                self.graph.map((Expression::from(logits) * cap.recip()).through(Activation::Tanh) * cap)?;
        }
        Ok((self.graph.finish_sampling(logits)?, self.hidden.unwrap_or(hidden)))
    }

    /// The same as far as the normed hidden state of the wanted rows, and still open.
    pub fn body(mut self) -> Result<(GraphBuilder, Value)> {
        let hidden = self.forward()?;
        Ok((self.graph, hidden))
    }

    /// One layer alone, from rows of the residual stream to rows of it.
    pub fn one_layer(mut self, layer: usize) -> Result<Graph> {
        let why = if self.spec.residual_scale != 1.0 {
            "the model scales what its blocks add to the residual stream"
        } else if !self.spec.has_separate_layers() {
            "the model's layers read more than one residual stream"
        } else {
            let input = self.graph.input(self.spec.hidden)?;
            self.declare_ropes()?;
            let output = self.layers(input, layer..layer + 1)?;
            return self.graph.finish(output);
        };
        Err(Error::new(ErrorKind::Model, "cannot run one layer alone", why, "Run all of it."))
    }

    fn forward(&mut self) -> Result<Value> {
        let (spec, embedding) = (self.spec, self.weight(Part::TokenEmbedding)?);
        let mut x = self.graph.embed(embedding, Index::Token, spec.on_stream(spec.embedding_scale))?;
        if spec.learnt_positions {
            let table = self.weight(Part::PositionEmbedding)?;
            let positions = self.graph.embed(table, Index::Position, spec.on_stream(1.0))?;
            x = self.graph.add(x, positions)?;
        }
        if let Some(norm) = spec.embedding_norm {
            x = self.norm(x, norm, EMBEDDING_NORM)?;
        }
        self.declare_ropes()?;
        x = match spec.residual {
            Residual::Streams(streams) if HAS_EVERY_BLOCK => return self.streams(x, streams),
            Residual::Attended(attended) if HAS_EVERY_BLOCK => self.attended(x, attended)?,
            _ => self.layers(x, 0..spec.layers.len())?,
        };
        self.norm(x, spec.stream_norm(spec.output_norm), Part::OutputNorm)
    }

    /// With one residual stream, to which each block adds. Leaves the head's section begun.
    fn layers(&mut self, mut x: Value, layers: Range<usize>) -> Result<Value> {
        let (spec, mut embedded) = (self.spec, None);
        self.last_layer = layers.clone().last();
        for index in layers {
            self.graph.begin(Section::Mixer(index));
            if let Some(embeddings) = spec.layer_embeddings.filter(|_| HAS_EVERY_BLOCK && index == 0) {
                embedded = Some(self.layer_inputs(x, embeddings)?);
            }
            let layer = self.enter(index);
            let input = self.norm(x, spec.stream_norm(layer.mixer_norms.before), Part::AttentionNorm)?;
            let update =
                self.mixer(input, layer, &mut Vec::from_iter([&mut x].into_iter().chain(&mut embedded)))?;
            x = self.residual(x, update, layer.mixer_norms.after, Part::PostAttentionNorm)?;

            self.graph.begin(Section::FeedForward(index));
            let input =
                self.norm(x, spec.stream_norm(layer.feed_forward_norms.before), Part::FeedForwardNorm)?;
            let update = self.feed_forward(input, x, layer)?;
            x = match HAS_EVERY_BLOCK && (layer.has_factor || embedded.is_some()) {
                true => self.end_layer(x, update, embedded, index)?,
                false => {
                    self.residual(x, update, layer.feed_forward_norms.after, Part::PostFeedForwardNorm)?
                }
            };
        }
        self.leave_layers();
        Ok(x)
    }

    fn enter(&mut self, layer: usize) -> &'a Layer {
        self.layer = Some(layer);
        &self.spec.layers[layer]
    }

    fn leave_layers(&mut self) {
        self.layer = None;
        self.graph.begin(Section::Head);
    }

    /// Once the last layer has mixed its positions no row reads another, so only the wanted ones go on. That holds for
    /// the values that are `carried` past the mixer too.
    fn mixer(&mut self, x: Value, layer: &'a Layer, carried: &mut [&mut Value]) -> Result<Value> {
        let (mut mixed, output, biased) = match &layer.mixer {
            Mixer::Attention(it) => (self.attention(x, it)?, Part::AttentionOutput, it.output_bias),
            Mixer::DeltaNet(net) => (self.delta_net(x, net)?, Part::DeltaOutput, false),
            Mixer::Convolution(_) => (self.gated_convolution(x)?, convolution::OUTPUT, false),
        };
        if self.layer == self.last_layer {
            for value in carried.iter_mut().map(|value| &mut **value).chain([&mut mixed]) {
                *value = self.graph.select(*value)?;
            }
        }
        self.linear(mixed, output, biased)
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

    /// An RMS norm of each run of `len` values, with no gain.
    fn bare_norm(&mut self, x: Value, len: usize, epsilon: f32) -> Result<Value> {
        let gain = self.constant(vec![1.0; len], len)?;
        self.graph.norm(x, surefoot_core::Norm { kind: NormKind::Rms, gain, bias: None, epsilon })
    }

    fn norm_weights(
        &mut self,
        Norm { kind, epsilon, has_gain }: Norm,
        part: Part,
    ) -> Result<surefoot_core::Norm> {
        let len = self.place(part).sides(self.spec).0;
        let gain = if has_gain { self.weight(part)? } else { self.constant(vec![1.0; len], len)? };
        Ok(surefoot_core::Norm { kind, gain, bias: self.bias(part, kind == NormKind::Layer)?, epsilon })
    }

    fn constant(&mut self, values: Vec<f32>, cols: usize) -> Result<WeightId> {
        let key = (Vec::from_iter(values.iter().map(|value| value.to_bits())), cols);
        if let Some(&known) = self.constants.get(&key) {
            return Ok(known);
        }
        self.weights.constant(&mut self.graph, values, cols).inspect(|&id| _ = self.constants.insert(key, id))
    }

    fn place(&self, part: Part) -> Parameter {
        Parameter { part, layer: self.layer, bias: false }
    }

    fn declare(&mut self, parameter: Parameter) -> Result<WeightId> {
        if let Some(&known) = self.declared.get(&parameter) {
            return Ok(known);
        }
        self.weights
            .parameter(&mut self.graph, parameter)
            .inspect(|&id| _ = self.declared.insert(parameter, id))
    }

    fn weight(&mut self, part: Part) -> Result<WeightId> {
        self.declare(self.place(part))
    }

    fn bias(&mut self, part: Part, present: bool) -> Result<Option<WeightId>> {
        present.then(|| self.declare(Parameter { bias: true, ..self.place(part) })).transpose()
    }
}
