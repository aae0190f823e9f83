//! The one encoder, whose layers are BERT's.

use surefoot_core::{Activation, Format, Index, Result, Value};

use super::spec::EncoderSpec;
use super::tensors::{Affine, Draft, Tensors};
use crate::view::View;
use crate::{Outline, Recipe};

/// Whose names the tensors have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Naming {
    Transformers,
    Gguf,
}

#[derive(Clone, Debug)]
struct Layer {
    qkv: [Affine; 3],
    attention_output: Affine,
    attention_norm: Affine,
    up: Affine,
    down: Affine,
    output_norm: Affine,
}

/// An encoder with every tensor that it needs, in the right shape.
#[derive(Clone, Debug)]
pub(super) struct Encoder {
    pub spec: EncoderSpec,
    tokens: View,
    positions: View,
    segments: View,
    norm: Affine,
    layers: Vec<Layer>,
}

impl Encoder {
    pub fn take(spec: EncoderSpec, tensors: &mut Tensors, naming: Naming) -> Result<Self> {
        let (hidden, inner) = (spec.hidden, spec.feed_forward);
        let named = |gguf: String, transformers| if naming == Naming::Gguf { gguf } else { transformers };
        let mut table = |gguf: &str, module: &str, rows| {
            let name = named(format!("{gguf}.weight"), format!("embeddings.{module}_embeddings.weight"));
            tensors.take(&name, &[rows, hidden])
        };
        let tokens = table("token_embd", "word", spec.vocabulary)?;
        let positions = table("position_embd", "position", spec.positions)?;
        let segments = table("token_types", "token_type", spec.segments)?;
        let stem = named("token_embd_norm".to_owned(), "embeddings.LayerNorm".to_owned());
        let norm = tensors.affine("token_embd_norm", &stem, &[hidden], true)?;

        let layer = |layer: usize| {
            let mut part = |gguf: &str, module: &str, shape: &[usize]| {
                let name = format!("blk.{layer}.{gguf}");
                let stem = named(name.clone(), format!("encoder.layer.{layer}.{module}"));
                tensors.affine(&name, &stem, shape, true)
            };
            Ok(Layer {
                qkv: [
                    part("attn_q", "attention.self.query", &[hidden, hidden])?,
                    part("attn_k", "attention.self.key", &[hidden, hidden])?,
                    part("attn_v", "attention.self.value", &[hidden, hidden])?,
                ],
                attention_output: part("attn_output", "attention.output.dense", &[hidden, hidden])?,
                attention_norm: part("attn_output_norm", "attention.output.LayerNorm", &[hidden])?,
                up: part("ffn_up", "intermediate.dense", &[inner, hidden])?,
                down: part("ffn_down", "output.dense", &[hidden, inner])?,
                output_norm: part("layer_output_norm", "output.LayerNorm", &[hidden])?,
            })
        };
        let layers = (0..spec.layers).map(layer).collect::<Result<_>>()?;
        Ok(Self { spec, tokens, positions, segments, norm, layers })
    }

    /// The last layer's output: for every token, or with `selects` for the wanted ones alone.
    pub fn forward(&self, draft: &mut Draft, quant: Option<Recipe>, selects: bool) -> Result<Value> {
        let EncoderSpec { hidden, heads, epsilon, activation, first_position, .. } = self.spec;
        let outline = Outline { layers: self.layers.len(), tied: false, grouped: false, experts: 0 };
        let format = |name: &str, view: &View| -> Format {
            match quant {
                // Their inputs have a few huge channels, and rounding those to 8 bits is half of all
                // the error in MiniLM's vectors.
                Some(Recipe::Q8_0) if name.ends_with("attn_v") && view.format.is_float() => Format::F16,
                Some(recipe) => recipe.format(name, view.cols, outline),
                None => view.held_format(),
            }
        };
        let linear = |draft: &mut Draft, x, affine: &Affine| {
            draft.linear(x, affine, format(&affine.name, &affine.weight))
        };

        let table = draft.matrix("token_embd", &self.tokens, 0, format("token_embd", &self.tokens))?;
        let mut x = draft.graph.embed(table, Index::Token, 1.0)?;
        for (name, view, first_row, index) in [
            ("token_types", &self.segments, 0, Index::Segment),
            ("position_embd", &self.positions, first_position, Index::Position),
        ] {
            let table = draft.matrix(name, view, first_row, view.held_format())?;
            let rows = draft.graph.embed(table, index, 1.0)?;
            x = draft.graph.add(x, rows)?;
        }
        x = draft.layer_norm(x, &self.norm, epsilon)?;

        let head_dim = hidden / heads;
        for (at, layer) in self.layers.iter().enumerate() {
            let [query, key, value] = layer.qkv.each_ref().map(|affine| linear(draft, x, affine));
            let scale = (head_dim as f32).sqrt().recip();
            let mut attended = draft.graph.full_attention([query?, key?, value?], head_dim, scale)?;
            if selects && at + 1 == self.layers.len() {
                // From here on no row reads another, so only the wanted ones are computed.
                (x, attended) = (draft.graph.select(x)?, draft.graph.select(attended)?);
            }
            let update = linear(draft, attended, &layer.attention_output)?;
            x = draft.graph.add(x, update)?;
            x = draft.layer_norm(x, &layer.attention_norm, epsilon)?;

            let inner = linear(draft, x, &layer.up)?;
            let inner = draft.graph.activation(inner, activation);
            let update = linear(draft, inner, &layer.down)?;
            x = draft.graph.add(x, update)?;
            x = draft.layer_norm(x, &layer.output_norm, epsilon)?;
        }
        Ok(x)
    }
}

/// A step after pooling.
#[derive(Clone, Debug)]
pub(super) enum Stage {
    Dense(Box<Affine>, Option<Activation>),
    Normalize,
}

impl Stage {
    pub fn forward(&self, draft: &mut Draft, x: Value) -> Result<Value> {
        match self {
            Self::Dense(affine, activation) => {
                let x = draft.linear(x, affine, affine.weight.held_format())?;
                Ok(activation.map_or(x, |activation| draft.graph.activation(x, activation)))
            }
            Self::Normalize => draft.normalize(x),
        }
    }
}
