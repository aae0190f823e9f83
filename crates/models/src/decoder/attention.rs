//! Attention, with its rope and its indexer.

use std::sync::Arc;

use surefoot_core::{AttentionExtras, Expression, Result, Rope, Selection, Sinks, Value, WeightId};

use super::{Decoder, HAS_EVERY_BLOCK};
use crate::parameter::{Kind, Part, Place, Tensor};
use crate::rope::Rotary;
use crate::spec::{Attention, Gate, Indexer, KeySource};

pub(crate) const SEPARATE_GATE: Part =
    Part::Own(&Tensor::linear("attn_gate.weight", "self_attn.gate_proj.weight", |it| {
        it.attention().map(|own| (own.heads * own.head_dim, Some(it.hidden())))
    }));
const SINKS: Part = Part::Own(&Tensor::new(Kind::Vector, "attn_sinks.weight", "self_attn.sinks", |it| {
    Some((it.attention()?.heads, None))
}));

const INDEX_QUERY: Part =
    Part::Own(&Tensor::linear("indexer.q_proj.weight", "self_attn.indexer.q_proj.weight", |it| {
        index_heads(it, |heads| heads)
    }));
const INDEX_KEY: Part =
    Part::Own(&Tensor::linear("indexer.k_proj.weight", "self_attn.indexer.k_proj.weight", |it| {
        index_heads(it, |_| 1)
    }));
pub(crate) const INDEX_QUERY_KEY: Part = Part::Own(&Tensor {
    joins: &[INDEX_QUERY, INDEX_KEY],
    ..Tensor::linear("indexer.qk_proj.weight", "self_attn.indexer.index_qk_proj.weight", |it| {
        index_heads(it, |heads| heads + 1)
    })
});
const INDEX_NORMS: [Part; 2] = [
    Part::Own(&Tensor::new(
        Kind::Gain,
        "indexer.q_norm.weight",
        "self_attn.indexer.q_layernorm.weight",
        index_head,
    )),
    Part::Own(&Tensor::new(
        Kind::Gain,
        "indexer.k_norm.weight",
        "self_attn.indexer.k_layernorm.weight",
        index_head,
    )),
];

fn index_head(place: Place) -> Option<(usize, Option<usize>)> {
    Some((place.attention()?.indexer?.head_dim, None))
}

fn index_heads(place: Place, count: fn(usize) -> usize) -> Option<(usize, Option<usize>)> {
    place.attention()?.indexer.map(|it| (count(it.heads) * it.head_dim, Some(place.hidden())))
}

impl<'a> Decoder<'a> {
    pub(super) fn declare_ropes(&mut self) -> Result<()> {
        self.spec.ropes().into_iter().try_for_each(|rotary| self.rope_table(rotary, 0).map(drop))
    }

    fn rope_table(&mut self, rotary: &'a Arc<Rotary>, delay: usize) -> Result<WeightId> {
        if let Some(&(.., table)) =
            self.rope_tables.iter().find(|it| Arc::ptr_eq(it.0, rotary) && it.1 == delay)
        {
            return Ok(table);
        }
        let table = self.weights.rope_table(&mut self.graph, rotary, delay)?;
        self.rope_tables.push((rotary, delay, table));
        Ok(table)
    }

    /// Heads of `head_dim` values, turned as if they were `delay` positions earlier.
    fn turn(&mut self, x: Value, attention: &'a Attention, head_dim: usize, delay: usize) -> Result<Value> {
        let Some(rotary) = &attention.rope else { return Ok(x) };
        let rope = Rope::new(self.rope_table(rotary, delay)?, head_dim, attention.pairing);
        self.graph.rope(x, rope)
    }

    /// As far as its output projection.
    pub(super) fn attention(&mut self, x: Value, attention: &'a Attention) -> Result<Value> {
        let (&Attention { head_dim, qkv_bias, keys, .. }, layer) = (attention, self.layer.unwrap_or(0));
        let mut query = self.linear(x, Part::Query, qkv_bias)?;
        let [mut key, mut value] = match keys {
            KeySource::Own => [self.linear(x, Part::Key, qkv_bias)?, self.linear(x, Part::Value, qkv_bias)?],
            KeySource::AlsoValues => [self.linear(x, Part::Key, qkv_bias)?; 2],
            KeySource::Layer(earlier) => self.keys[&earlier],
        };
        let mut extras = AttentionExtras { is_sharp: attention.is_sharp, ..Default::default() };
        if let Some(gate) = attention.gate {
            let (part, biased) =
                if gate == Gate::Separate { (SEPARATE_GATE, false) } else { (Part::QueryGate, qkv_bias) };
            extras.gate = Some(self.linear(x, part, biased)?);
        }
        if let Some(norm) = attention.head_norm {
            query = self.norm(query, norm, Part::QueryNorm)?;
        }
        let has_keys = !matches!(keys, KeySource::Layer(_));
        if let Some(norm) = attention.head_norm.filter(|_| has_keys) {
            key = self.norm(key, norm, Part::KeyNorm)?;
        }
        query = self.turn(query, attention, head_dim, 0)?;
        let scale =
            self.weights.value_scale(if let KeySource::Layer(earlier) = keys { earlier } else { layer });
        if has_keys {
            key = self.turn(key, attention, head_dim, 0)?;
            value = attention
                .value_norm
                .map_or(Ok(value), |norm| self.bare_norm(value, head_dim, norm.epsilon))?;
            value = self.scaled(value, scale.recip())?;
            self.keys.insert(layer, [key, value]);
        }
        extras.sinks = attention.has_sinks.then(|| self.weight(SINKS).map(Sinks::Fixed)).transpose()?;
        if let Some(indexer) = attention.indexer.filter(|_| HAS_EVERY_BLOCK) {
            extras.selection = Some(self.select_groups(x, attention, indexer)?);
        }
        let mixed = self.attend([query, key, value], extras, attention)?;
        self.scaled(mixed, scale)
    }

    pub(super) fn attend(
        &mut self,
        inputs: [Value; 3],
        extras: AttentionExtras,
        attention: &Attention,
    ) -> Result<Value> {
        // A window that the context never fills would only cost a second page table.
        let window = attention.window.filter(|&window| window < self.context);
        self.graph.attention_with(inputs, extras, attention.head_dim, window, attention.scale)
    }

    fn scaled(&mut self, x: Value, factor: f32) -> Result<Value> {
        if factor == 1.0 { Ok(x) } else { self.graph.map(Expression::from(x) * factor) }
    }

    /// A group's key is the mean of its positions' keys, turned to the first of them. A convolution gives that mean at the
    /// group's last position, and keeps the keys of a group that is not yet complete.
    fn select_groups(&mut self, x: Value, attention: &'a Attention, indexer: Indexer) -> Result<Selection> {
        let Indexer { head_dim, group, budget, norm, .. } = indexer;
        let (query, key) = (self.linear(x, INDEX_QUERY, false)?, self.linear(x, INDEX_KEY, false)?);
        let query = self.norm(query, norm, INDEX_NORMS[0])?;
        let query = self.turn(query, attention, head_dim, 0)?;
        let mean = self.constant(vec![(group as f32).recip(); group * head_dim], head_dim)?;
        let key = self.graph.convolution(key, mean, 1, None)?;
        let key = self.norm(key, norm, INDEX_NORMS[1])?;
        let key = self.turn(key, attention, head_dim, group - 1)?;
        self.graph.indexer([query, key], group, budget / group)
    }
}
