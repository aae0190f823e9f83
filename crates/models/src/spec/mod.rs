//! All that the decoder needs to know of a model, whichever family and files it came from.

mod attention;
mod delta_net;
mod experts;
pub(crate) mod residual;

use std::sync::Arc;

use surefoot_core::{Activation, Convolution, NormKind, Result};
use surefoot_files::message::{damaged, unsupported};

pub(crate) use self::attention::inverse_root;
pub use self::attention::{Attention, Gate, Indexer, KeySource, Relative};
pub use self::delta_net::DeltaNet;
pub use self::experts::{Experts, Sigmoid};
pub use self::residual::{Attended, LayerEmbeddings, NGrams, Residual, Streams};
use crate::checks::{LONGEST_SIDE, MOST_LAYERS, check_epsilon, check_positive, check_size};
use crate::rope::{Rotary, Scaling};

/// The shape and the arithmetic of a decoder.
#[derive(Clone, Debug)]
pub struct Spec {
    /// Rows of the token embedding.
    pub vocabulary: usize,
    /// The rows that files may give that embedding and the output matrix, where the last ones belong to no token.
    pub padded_vocabulary: Option<usize>,
    /// The most positions that it was made for.
    pub context: usize,
    /// Whether `context` is known to include the factor of a linearly scaled rope.
    pub context_is_scaled: bool,
    /// Width of the residual stream.
    pub hidden: usize,
    /// Multiplies the token embedding.
    pub embedding_scale: f32,
    /// Multiplies what each block adds to the residual stream.
    pub residual_scale: f32,
    /// Multiplies the logits.
    pub logit_scale: f32,
    /// Holds the logits within this, by a hyperbolic tangent.
    pub logit_cap: Option<f32>,
    /// On the token embedding.
    pub embedding_norm: Option<Norm>,
    /// A further embedding of the token for each layer.
    pub layer_embeddings: Option<LayerEmbeddings>,
    /// How blocks pass on their results.
    pub residual: Residual,
    /// Whether a learnt embedding of the position is added to the token's.
    pub learnt_positions: bool,
    /// In the order in which they run.
    pub layers: Vec<Layer>,
    /// After the last layer.
    pub output_norm: Norm,
    /// Whether the token embedding is also the output matrix.
    pub tied: bool,
}

/// Two blocks, each of which reads the residual stream and adds to it.
#[derive(Clone, Debug)]
pub struct Layer {
    /// The first block, which mixes positions.
    pub mixer: Mixer,
    /// The norms around it.
    pub mixer_norms: Norms,
    /// The second block, which takes each position alone.
    pub feed_forward: FeedForward,
    /// The norms around it.
    pub feed_forward_norms: Norms,
    /// Whether the stream is then multiplied by a learnt number.
    pub has_factor: bool,
    /// What is added before its mixer, in a model with several streams.
    pub n_grams: Option<Arc<NGrams>>,
}

/// The norms around one block.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norms {
    /// On its input.
    pub before: Norm,
    /// On its output, before that joins the residual stream.
    pub after: Option<Norm>,
}

/// One norm.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    /// A LayerNorm has a bias, and an RMS norm has none.
    pub kind: NormKind,
    /// Added under the square root.
    pub epsilon: f32,
    /// Whether it multiplies by a learnt gain.
    pub has_gain: bool,
}

impl Norm {
    /// One with a gain.
    pub fn new(kind: NormKind, epsilon: f32) -> Self {
        Self { kind, epsilon, has_gain: true }
    }
}

/// The kinds of block that mix positions.
#[derive(Clone, Debug)]
pub enum Mixer {
    /// Causal attention.
    Attention(Attention),
    /// A recurrence.
    DeltaNet(DeltaNet),
    /// A short convolution with so many taps, between two gates.
    Convolution(usize),
}

/// The kinds of block that take each position alone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FeedForward {
    /// The same matrices for every token.
    Dense(Dense),
    /// A few of many, chosen for each token.
    Experts(Experts),
    /// The sum of the two, each between norms of its own.
    Both(Dense, Experts),
}

impl From<Dense> for FeedForward {
    fn from(dense: Dense) -> Self {
        Self::Dense(dense)
    }
}

impl From<Experts> for FeedForward {
    fn from(experts: Experts) -> Self {
        Self::Experts(experts)
    }
}

/// One layer's dense feed-forward block.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dense {
    /// Values between its projections.
    pub width: usize,
    /// Its function.
    pub activation: Activation,
    /// Whether that function's result multiplies a second projection.
    pub gated: bool,
    /// Whether each projection adds a bias.
    pub bias: bool,
}

impl Spec {
    /// A decoder of `count` layers that are alike, with the same norm after them. Errors name `file`.
    pub fn repeating(
        file: &str,
        (layer, count): (Layer, usize),
        [vocabulary, context, hidden]: [usize; 3],
    ) -> Result<Self> {
        check_size(file, "the number of layers", count, MOST_LAYERS)?;
        Ok(Self {
            vocabulary,
            context,
            context_is_scaled: false,
            hidden,
            embedding_scale: 1.0,
            residual_scale: 1.0,
            logit_scale: 1.0,
            padded_vocabulary: None,
            logit_cap: None,
            embedding_norm: None,
            layer_embeddings: None,
            residual: Residual::Plain,
            learnt_positions: false,
            output_norm: layer.mixer_norms.before,
            layers: vec![layer; count],
            tied: false,
        })
    }

    /// The attention of each layer that has some.
    pub fn attention(&self) -> impl Iterator<Item = &Attention> {
        self.layers.iter().filter_map(Layer::attention)
    }

    /// The same, to be changed.
    pub fn attention_mut(&mut self) -> impl Iterator<Item = &mut Attention> {
        self.layers.iter_mut().filter_map(Layer::attention_mut)
    }

    pub(crate) fn streams(&self) -> Option<Streams> {
        if let Residual::Streams(streams) = self.residual { Some(streams) } else { None }
    }

    pub(crate) fn attended(&self) -> Option<Attended> {
        if let Residual::Attended(attended) = self.residual { Some(attended) } else { None }
    }

    /// Whether each layer reads nothing but one residual stream.
    pub fn has_separate_layers(&self) -> bool {
        let shares = self.attention().any(|attention| matches!(attention.keys, KeySource::Layer(_)));
        self.residual == Residual::Plain && self.layer_embeddings.is_none() && !shares
    }

    /// Each of its ropes once. Those of the layers that see every position come first.
    pub fn ropes(&self) -> Vec<&Arc<Rotary>> {
        let mut blocks = Vec::from_iter(self.attention());
        blocks.sort_by_key(|attention| attention.window.is_some());
        let mut ropes: Vec<&Arc<Rotary>> = vec![];
        for rope in blocks.into_iter().flat_map(|attention| &attention.rope) {
            if !ropes.iter().any(|known| Arc::ptr_eq(known, rope)) {
                ropes.push(rope);
            }
        }
        ropes
    }

    /// Gives the layers that have a window a rope of their own.
    pub(crate) fn set_window_rope(&mut self, rope: Rotary) {
        let rope = Arc::new(rope);
        for attention in self.attention_mut().filter(|attention| attention.window.is_some()) {
            attention.rope = Some(rope.clone());
        }
    }

    /// That of the rope that reaches furthest.
    fn scaling(&self) -> &Scaling {
        self.ropes().first().map_or(&Scaling::None, |rope| &rope.scaling)
    }

    /// The longest context to choose when the user names none. A longrope model turns positions
    /// differently once the context is longer than it was first trained for, so it stays within that.
    pub fn default_context(&self) -> usize {
        match *self.scaling() {
            Scaling::Long { original, .. } => original.min(self.context),
            _ => self.context,
        }
    }

    /// The longest context that may be asked for. Linear scaling is meant to lengthen it by its factor, but
    /// most files do not tell whether `context` has been raised already.
    pub fn longest_context(&self) -> usize {
        match *self.scaling() {
            Scaling::Linear { factor } if !self.context_is_scaled => {
                self.context.max(stretched(self.context, factor))
            }
            _ => self.context,
        }
    }

    /// With the context that YaRN gives it, which people who turn YaRN on seldom write down.
    pub(crate) fn with_yarn_context(mut self) -> Self {
        if let Scaling::Yarn { factor, original, .. } = *self.scaling() {
            self.context = self.context.max(stretched(original, factor));
        }
        self
    }

    /// Refuses sizes and numbers that no model can have. After this no product of two sides overflows.
    pub fn check(&self, file: &str) -> Result<()> {
        check_size(file, "the number of layers", self.layers.len(), MOST_LAYERS)?;
        check_size(file, "the size of the vocabulary", self.vocabulary, LONGEST_SIDE)?;
        check_size(file, "the context length", self.context, LONGEST_SIDE)?;
        check_size(file, "the hidden size", self.hidden, LONGEST_SIDE)?;
        self.layers.iter().try_for_each(|layer| layer.check(file, self.hidden))?;
        if self.attention().next().is_none() {
            let fix = "Use a model in which at least one has.";
            return Err(unsupported(file, "none of its layers has attention", fix));
        }
        self.check_links(file)?;
        self.logit_cap.iter().try_for_each(|&cap| check_positive(file, "the logits' soft cap", cap))?;
        check_epsilon(file, self.output_norm.epsilon)?;
        check_positive(file, "the embedding's scale", self.embedding_scale)?;
        check_positive(file, "the logits' scale", self.logit_scale)?;
        check_positive(file, "the residual scale", self.residual_scale)?;
        let norms = self.layers.iter().flat_map(|it| [it.mixer_norms.before, it.feed_forward_norms.before]);
        let mut norms = norms.chain([self.output_norm]).filter(|norm| norm.epsilon > 0.0);
        if self.on_stream(self.embedding_scale).is_normal()
            && norms.all(|norm| self.stream_norm(norm).epsilon.is_normal())
        {
            return Ok(());
        }
        let why = format!(
            "its residual scale, {:e}, is too far from 1 to be computed exactly",
            self.residual_scale
        );
        Err(unsupported(file, why, "Check that number in the model's files."))
    }

    /// The same for what ties its layers together.
    fn check_links(&self, file: &str) -> Result<()> {
        self.residual.check(file, self.hidden, self.layers.len())?;
        self.layer_embeddings.iter().try_for_each(|it| it.check(file, self.vocabulary, self.layers.len()))?;
        if let Some(rows) = self.padded_vocabulary.filter(|&rows| rows < self.vocabulary) {
            return Err(damaged(
                file,
                format!("its embedding has {rows} rows for {} tokens", self.vocabulary),
            ));
        }
        for (index, layer) in self.layers.iter().enumerate() {
            layer.n_grams.iter().try_for_each(|n_grams| n_grams.check(file))?;
            let Some((attention, KeySource::Layer(source))) = layer.attention().map(|it| (it, it.keys))
            else {
                continue;
            };
            let sizes = |it: &Attention| (it.kv_heads, it.head_dim, it.window);
            let source = self.layers[..index].get(source).and_then(Layer::attention);
            if source.is_none_or(|it| matches!(it.keys, KeySource::Layer(_)) || sizes(it) != sizes(attention))
            {
                return Err(damaged(
                    file,
                    format!("layer {index} would share a cache that does not suit it"),
                ));
            }
        }
        Ok(())
    }

    /// The scale with which an embedding of this `scale` joins a graph's residual stream.
    ///
    /// A graph holds the stream divided by [`residual_scale`](Self::residual_scale), so that blocks add to it
    /// unscaled. That is exact because only norms read the stream: see [`Self::stream_norm`].
    pub(crate) fn on_stream(&self, scale: f32) -> f32 {
        scale / self.residual_scale
    }

    /// The norm that gives from a graph's stream what `norm` gives from the model's.
    pub(crate) fn stream_norm(&self, norm: Norm) -> Norm {
        Norm { epsilon: self.on_stream(self.on_stream(norm.epsilon)), ..norm }
    }
}

fn stretched(context: usize, factor: f32) -> usize {
    ((context as f64 * f64::from(factor)).round() as usize).min(LONGEST_SIDE)
}

impl Layer {
    /// Attention and a feed-forward block, with `norm` before each.
    pub fn new(attention: Attention, feed_forward: impl Into<FeedForward>, norm: Norm) -> Self {
        let norms = Norms { before: norm, after: None };
        Self {
            mixer: Mixer::Attention(attention),
            mixer_norms: norms,
            feed_forward: feed_forward.into(),
            feed_forward_norms: norms,
            has_factor: false,
            n_grams: None,
        }
    }

    /// Its mixer, if that is attention.
    pub fn attention(&self) -> Option<&Attention> {
        match &self.mixer {
            Mixer::Attention(attention) => Some(attention),
            _ => None,
        }
    }

    pub(crate) fn attention_mut(&mut self) -> Option<&mut Attention> {
        match &mut self.mixer {
            Mixer::Attention(attention) => Some(attention),
            _ => None,
        }
    }

    /// Its mixer, if that is DeltaNet.
    pub fn delta_net(&self) -> Option<&DeltaNet> {
        if let Mixer::DeltaNet(net) = &self.mixer { Some(net) } else { None }
    }

    /// Those of its mixer, if that is a convolution.
    pub fn convolution_taps(&self) -> Option<usize> {
        if let Mixer::Convolution(taps) = self.mixer { Some(taps) } else { None }
    }

    /// Its dense feed-forward block, if it has one.
    pub fn dense(&self) -> Option<&Dense> {
        if let FeedForward::Dense(dense) | FeedForward::Both(dense, _) = &self.feed_forward {
            Some(dense)
        } else {
            None
        }
    }

    /// Its mixture of experts, if it has one.
    pub fn experts(&self) -> Option<&Experts> {
        if let FeedForward::Experts(experts) | FeedForward::Both(_, experts) = &self.feed_forward {
            Some(experts)
        } else {
            None
        }
    }

    fn check(&self, file: &str, hidden: usize) -> Result<()> {
        self.dense()
            .iter()
            .try_for_each(|dense| check_size(file, "the feed-forward size", dense.width, LONGEST_SIDE))?;
        self.experts().iter().try_for_each(|experts| experts.check(file, hidden))?;
        match &self.mixer {
            Mixer::Convolution(taps) => {
                check_size(
                    file,
                    "the reach of the convolution",
                    taps.saturating_sub(1),
                    Convolution::LONGEST_REACH,
                )?;
                check_size(file, "the width of the convolution's projection", 3 * hidden, LONGEST_SIDE)?;
            }
            Mixer::Attention(attention) => attention.check(file)?,
            Mixer::DeltaNet(net) => net.check(file)?,
        }
        let norms = [self.mixer_norms, self.feed_forward_norms].map(|it| [Some(it.before), it.after]);
        norms.as_flattened().iter().flatten().try_for_each(|norm| check_epsilon(file, norm.epsilon))
    }
}

impl Dense {
    /// Llama's, which is gated by SiLU and has no biases.
    pub fn new(width: usize) -> Self {
        Self { width, activation: Activation::Silu, gated: true, bias: false }
    }
}
