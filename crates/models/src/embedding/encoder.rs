//! The one encoder, which turns any [`EncoderSpec`] into a graph. Its modules go by GGUF's names.

use std::sync::Arc;

use surefoot_core::{Error, Format, FullAttentionExtras, Index, Result, Rope, Value, WeightId};

use super::distances::{BUCKETS, FARTHEST};
use super::draft::Draft;
use super::spec::{EncoderSpec, NATIVE};
use super::tensors::{Affine, Tensors};
use crate::families::EncoderFamily;
use crate::spec::{Attention, Dense, Spec};
use crate::weights::Content;
use crate::{Outline, Recipe, Rotary};

pub(super) const SEGMENTS: &str = "token_types";
pub(super) const DISTANCES: &str = "attn_rel_b";
pub(super) const POSITIONS: &str = "position_embd";

/// The norms of attention and of the feed-forward block, each as `[before it, on its result, after the sum]`.
const NORMS: [[&str; 3]; 2] = [
    ["attn_norm", "post_attention_norm", "attn_output_norm"],
    ["ffn_norm", "post_ffw_norm", "layer_output_norm"],
];

/// An encoder with every tensor that it needs, in the right shape.
#[derive(Clone)]
pub(super) struct Encoder {
    #[cfg_attr(target_family = "wasm", allow(dead_code, reason = "only writing a model needs it"))]
    pub family: &'static EncoderFamily,
    pub spec: EncoderSpec,
    /// The modules outside the layers.
    pub outer: Vec<Affine>,
    pub layers: Vec<Vec<Affine>>,
}

fn blocks(stack: &Spec) -> impl Iterator<Item = (&Attention, &Dense)> {
    stack.layers.iter().filter_map(|layer| layer.attention().zip(layer.dense()))
}

impl Encoder {
    pub fn take(family: &'static EncoderFamily, spec: EncoderSpec, tensors: &mut Tensors) -> Result<Self> {
        let (stack, norm_bias, hidden) = (&spec.stack, spec.norm_bias, spec.stack.hidden);
        let heads = stack.attention().next().map_or(1, |attention| attention.heads);
        let outer = tensors.modules(
            None,
            &[
                (true, "token_embd", &[stack.vocabulary, hidden], false),
                (spec.segments > 0, SEGMENTS, &[spec.segments, hidden], false),
                (stack.learnt_positions, POSITIONS, &[spec.first_position + stack.context, hidden], false),
                (stack.embedding_norm.is_some(), "token_embd_norm", &[hidden], norm_bias),
                (spec.has_distance_bias, DISTANCES, &[BUCKETS, heads], false),
                (!spec.norms_follow, "output_norm", &[hidden], norm_bias),
            ],
        )?;
        let mut layers = vec![];
        for (at, (attention, dense)) in blocks(stack).enumerate() {
            let Attention { heads, kv_heads, head_dim, qkv_bias, output_bias, head_norm, .. } = *attention;
            let (queries, keys, inner) = (heads * head_dim, kv_heads * head_dim, dense.width);
            let joins_qkv = tensors.has(Some(at), "attn_qkv");
            let has_gate = dense.gated && tensors.has(Some(at), "ffn_gate");
            let ups = if dense.gated && !has_gate { 2 * inner } else { inner };
            let (follows, after) = (spec.norms_follow, stack.layers[at].mixer_norms.after.is_some());
            let is_normed = follows || at == 0 && stack.embedding_norm.is_some();
            layers.push(tensors.modules(
                Some(at),
                &[
                    (!is_normed, NORMS[0][0], &[hidden], norm_bias),
                    (joins_qkv, "attn_qkv", &[queries + 2 * keys, hidden], qkv_bias),
                    (!joins_qkv, "attn_q", &[queries, hidden], qkv_bias),
                    (!joins_qkv, "attn_k", &[keys, hidden], qkv_bias),
                    (!joins_qkv, "attn_v", &[keys, hidden], qkv_bias),
                    (head_norm.is_some(), "attn_q_norm", &[head_dim], norm_bias),
                    (head_norm.is_some(), "attn_k_norm", &[head_dim], norm_bias),
                    (true, "attn_output", &[hidden, queries], output_bias),
                    (after, NORMS[0][1], &[hidden], norm_bias),
                    (follows, NORMS[0][2], &[hidden], norm_bias),
                    (!follows, NORMS[1][0], &[hidden], norm_bias),
                    (has_gate, "ffn_gate", &[inner, hidden], dense.bias),
                    (true, "ffn_up", &[ups, hidden], dense.bias),
                    (true, "ffn_down", &[hidden, inner], dense.bias),
                    (after, NORMS[1][1], &[hidden], norm_bias),
                    (follows, NORMS[1][2], &[hidden], norm_bias),
                ],
            )?);
        }
        Ok(Self { family, spec, outer, layers })
    }

    pub fn outline(&self) -> Outline {
        Outline { layers: self.layers.len(), tied: false, grouped: false, experts: 0 }
    }

    /// The last hidden rows of texts of up to `context` tokens: all of them, or with `selects` the wanted ones.
    pub fn forward(
        &self,
        draft: &mut Draft,
        context: usize,
        quant: Option<Recipe>,
        selects: bool,
    ) -> Result<Value> {
        let modules = &self.outer;
        let mut pass = Pass { encoder: self, draft, context, quant, modules, ropes: vec![], bias: None };
        let mut x = pass.embeddings()?;
        for (at, (attention, dense)) in blocks(&self.spec.stack).enumerate() {
            pass.modules = &self.layers[at];
            let input = pass.norm(x, NORMS[0][0])?;
            let mut attended = pass.attention(input, attention)?;
            if selects && at + 1 == self.layers.len() {
                // From here on no row reads another, so only the wanted ones are computed.
                (x, attended) = (pass.draft.graph.select(x)?, pass.draft.graph.select(attended)?);
            }
            x = pass.join(x, attended, "attn_output", NORMS[0])?;
            let input = pass.norm(x, NORMS[1][0])?;
            let inner = pass.feed_forward(input, dense)?;
            x = pass.join(x, inner, "ffn_down", NORMS[1])?;
        }
        pass.modules = modules;
        pass.norm(x, "output_norm")
    }
}

/// An encoder's graph under construction.
struct Pass<'a> {
    encoder: &'a Encoder,
    draft: &'a mut Draft,
    context: usize,
    quant: Option<Recipe>,
    /// Those of the layer at hand, or those outside the layers.
    modules: &'a [Affine],
    ropes: Vec<(&'a Arc<Rotary>, WeightId)>,
    /// The heads' biases for each distance.
    bias: Option<WeightId>,
}

impl<'a> Pass<'a> {
    fn find(&self, part: &str) -> Option<&'a Affine> {
        self.modules.iter().find(|module| module.part() == part)
    }

    fn get(&self, part: &str) -> Result<&'a Affine> {
        self.find(part).ok_or_else(|| Error::internal("cannot build an encoder", format!("it has no {part}")))
    }

    /// That of the share of `module` which plays this `part`.
    fn format(&self, module: &Affine, part: &str) -> Format {
        match self.quant {
            // Their inputs have a few huge channels, and rounding those to 8 bits is half of all
            // the error in MiniLM's vectors.
            Some(Recipe::Q8_0) if part == "attn_v" && module.weight.format.is_float() => Format::F16,
            Some(recipe) => recipe.format(&module.name, module.weight.cols, self.encoder.outline()),
            None => module.weight.held_format(),
        }
    }

    fn linear(&mut self, x: Value, part: &str) -> Result<Value> {
        let module = self.get(part)?;
        self.draft.linear(x, module, 0..module.weight.rows, self.format(module, part))
    }

    /// The same for a matrix that may instead be `len` rows of the module `holder`, from `first` on.
    fn share(&mut self, x: Value, part: &str, holder: &str, [first, len]: [usize; 2]) -> Result<Value> {
        match self.find(holder).filter(|module| NATIVE && module.weight.rows > len) {
            Some(module) => self.draft.linear(x, module, first..first + len, self.format(module, part)),
            None => self.linear(x, part),
        }
    }

    /// Leaves `x` as it is if there is no such norm.
    fn norm(&mut self, x: Value, part: &str) -> Result<Value> {
        let norm = self.encoder.spec.stack.output_norm;
        self.find(part).map_or(Ok(x), |module| self.draft.norm(x, module, norm))
    }

    fn embeddings(&mut self) -> Result<Value> {
        let (spec, tokens) = (&self.encoder.spec, self.get("token_embd")?);
        let table = self.draft.matrix(tokens, 0..tokens.weight.rows, self.format(tokens, "token_embd"))?;
        let mut x = self.draft.graph.embed(table, Index::Token, spec.stack.embedding_scale)?;
        for (part, first, index) in
            [(SEGMENTS, 0, Index::Segment), (POSITIONS, spec.first_position, Index::Position)]
        {
            if let Some(module) = self.find(part) {
                let table =
                    self.draft.matrix(module, first..module.weight.rows, module.weight.held_format())?;
                let rows = self.draft.graph.embed(table, index, 1.0)?;
                x = self.draft.graph.add(x, rows)?;
            }
        }
        if NATIVE && let Some(Affine { weight, .. }) = self.find(DISTANCES) {
            self.draft.contents.push(Content::Distances(weight.clone()));
            self.bias = Some(self.draft.graph.table(DISTANCES, weight.cols, 2 * FARTHEST + 1)?);
        }
        self.norm(x, "token_embd_norm")
    }

    fn attention(&mut self, x: Value, attention: &'a Attention) -> Result<Value> {
        let Attention { heads, kv_heads, head_dim, scale, window, .. } = *attention;
        let (queries, keys) = (heads * head_dim, kv_heads * head_dim);
        let mut query = self.share(x, "attn_q", "attn_qkv", [0, queries])?;
        let mut key = self.share(x, "attn_k", "attn_qkv", [queries, keys])?;
        let value = self.share(x, "attn_v", "attn_qkv", [queries + keys, keys])?;
        if NATIVE && let Some(rotary) = &attention.rope {
            let rope = Rope::new(self.rope_table(rotary)?, head_dim, attention.pairing);
            for (heads, norm) in [(&mut query, "attn_q_norm"), (&mut key, "attn_k_norm")] {
                let normed = self.norm(*heads, norm)?;
                *heads = self.draft.graph.rope(normed, rope)?;
            }
        }
        let extras = FullAttentionExtras { reach: window.map(|window| window / 2), bias: self.bias };
        self.draft.graph.full_attention_with([query, key, value], head_dim, scale, extras)
    }

    fn rope_table(&mut self, rotary: &'a Arc<Rotary>) -> Result<WeightId> {
        if let Some(&(_, table)) = self.ropes.iter().find(|(known, _)| Arc::ptr_eq(known, rotary)) {
            return Ok(table);
        }
        self.draft.contents.push(Content::Rope(Rotary::clone(rotary), self.context, 0));
        self.draft
            .graph
            .table("rope", self.context, rotary.dims)
            .inspect(|&table| self.ropes.push((rotary, table)))
    }

    /// All of the block but its last projection.
    fn feed_forward(&mut self, x: Value, dense: &Dense) -> Result<Value> {
        let is_gated = NATIVE && dense.gated;
        let inner =
            self.share(x, if is_gated { "ffn_gate" } else { "ffn_up" }, "ffn_up", [0, dense.width])?;
        let inner = self.draft.graph.activation(inner, dense.activation);
        if !is_gated {
            return Ok(inner);
        }
        let up = self.share(x, "ffn_up", "ffn_up", [dense.width; 2])?;
        self.draft.graph.multiply(inner, up)
    }

    /// Adds a block's result to the residual stream `x`.
    fn join(&mut self, x: Value, inner: Value, projection: &str, [_, own, last]: [&str; 3]) -> Result<Value> {
        let update = self.linear(inner, projection)?;
        let update = self.norm(update, own)?;
        let sum = self.draft.graph.add(x, update)?;
        self.norm(sum, last)
    }
}
