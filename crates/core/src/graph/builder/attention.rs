//! Adds attention, with and without a cache, and the indexer.

use super::{GraphBuilder, LONGEST_SIDE, require};
use crate::{
    Attention, CacheId, CacheInfo, FullAttention, HeadTransform, Indexer, Op, PAGE_TOKENS, RelativeBias,
    Result, Role, Rows, Selection, Shape, Sinks, Value, WeightId,
};

/// The parts of an [`Attention`] that most layers lack.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs, reason = "each is the field of its name")]
pub struct AttentionExtras {
    pub gate: Option<Value>,
    pub sinks: Option<Sinks>,
    pub bias: Option<RelativeBias>,
    pub selection: Option<Selection>,
    pub sees_ahead: bool,
    pub is_sharp: bool,
}

/// The parts of a [`FullAttention`] that most layers lack.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs, reason = "each is the field of its name")]
pub struct FullAttentionExtras {
    pub reach: Option<usize>,
    pub bias: Option<WeightId>,
}

impl GraphBuilder {
    /// See [`Attention`]. Declares the cache that it uses.
    pub fn attention(
        &mut self,
        inputs: [Value; 3],
        head_dim: usize,
        window: Option<usize>,
        scale: f32,
    ) -> Result<Value> {
        self.gated_attention(inputs, None, head_dim, window, scale)
    }

    /// The same with an [`Attention::gate`].
    pub fn gated_attention(
        &mut self,
        inputs: [Value; 3],
        gate: Option<Value>,
        head_dim: usize,
        window: Option<usize>,
        scale: f32,
    ) -> Result<Value> {
        self.attention_with(inputs, AttentionExtras { gate, ..Default::default() }, head_dim, window, scale)
    }

    /// The same with any extras. One that has the very keys and values of an earlier one, and its window, shares its cache.
    pub fn attention_with(
        &mut self,
        [query, key, value]: [Value; 3],
        extras @ AttentionExtras { gate, sinks, bias, selection, sees_ahead, is_sharp }: AttentionExtras,
        head_dim: usize,
        window: Option<usize>,
        scale: f32,
    ) -> Result<Value> {
        let [heads, kv_heads] = self.count_heads([query, key, value], head_dim)?;
        require(window != Some(0), "attention", || "its window is empty".to_owned())?;
        self.check_extras(extras, [heads, head_dim], window)?;
        let info = CacheInfo::new(kv_heads, head_dim, window, self.page_table(window));
        let shared = self.nodes.iter().rev().find_map(|node| match node.op {
            Op::Attention(it) if (it.key, it.value, self.caches[it.cache.0]) == (key, value, info) => {
                Some(it.cache)
            }
            _ => None,
        });
        let cache = shared.unwrap_or_else(|| self.declare_cache(info));
        let [query_transform, key_transform] = [HeadTransform::default(); 2];
        let attention = Attention {
            query,
            key,
            value,
            cache,
            heads,
            scale,
            query_transform,
            key_transform,
            value_norm: None,
            gate,
            sinks,
            bias,
            selection,
            sees_ahead,
            is_sharp,
        };
        Ok(self.push(Op::Attention(attention), self.shape(query)))
    }

    /// The query heads and the key heads.
    fn count_heads(&self, [query, key, value]: [Value; 3], head_dim: usize) -> Result<[usize; 2]> {
        let (width, kv_width) = (self.per_token(query, "attention")?, self.per_token(key, "attention")?);
        let value_width = self.per_token(value, "attention")?;
        let agree =
            value_width == kv_width && kv_width.is_multiple_of(head_dim) && width.is_multiple_of(kv_width);
        require(agree, "attention", || {
            format!("widths {width}, {kv_width} and {value_width} do not make groups of heads of {head_dim}")
        })?;
        Ok([width / head_dim, kv_width / head_dim])
    }

    fn check_extras(
        &self,
        extras: AttentionExtras,
        [heads, head_dim]: [usize; 2],
        window: Option<usize>,
    ) -> Result<()> {
        let check = |value, each: usize, what| {
            let fits = self.shape(value) == Shape { rows: Rows::Tokens, width: heads * each };
            require(fits, "attention", || {
                format!("its {what} has not {each} values for each of {heads} heads")
            })
        };
        let is_causal = extras.sinks.is_some() || extras.bias.is_some() || extras.selection.is_some();
        require(!(extras.sees_ahead && is_causal), "attention", || {
            "it cannot see ahead with sinks, a bias or a selection".to_owned()
        })?;
        extras.gate.map_or(Ok(()), |gate| check(gate, head_dim, "gate"))?;
        match extras.sinks {
            Some(Sinks::Fixed(table)) => self.check_vector(table, heads)?,
            Some(Sinks::Given(value)) => check(value, 1, "sink")?,
            None => (),
        }
        if let Some(RelativeBias { query, table }) = extras.bias {
            check(query, self.weight(table, Role::Table)?.cols, "bias")?;
        }
        let Some(Selection { groups, group }) = extras.selection else { return Ok(()) };
        // Kernels index the cache by the groups, so nothing but an indexer may have written them.
        let is_indexed = matches!(self.writer(groups), Some(Op::Indexer(it)) if it.group == group);
        require(is_indexed && window.is_none() && extras.bias.is_none(), "attention", || {
            "its selection is not an indexer's, or comes with a window or a bias".to_owned()
        })
    }

    fn page_table(&mut self, window: Option<usize>) -> usize {
        self.windows.iter().position(|&known| known == window).unwrap_or_else(|| {
            self.windows.push(window);
            self.windows.len() - 1
        })
    }

    fn declare_cache(&mut self, info: CacheInfo) -> CacheId {
        self.caches.push(info);
        CacheId(self.caches.len() - 1)
    }

    /// See [`Indexer`]. Declares the cache that it uses.
    pub fn indexer(&mut self, [query, key]: [Value; 2], group: usize, chosen: usize) -> Result<Selection> {
        let (width, head_dim) = (self.per_token(query, "the indexer")?, self.per_token(key, "the indexer")?);
        let fits = PAGE_TOKENS.is_multiple_of(group)
            && head_dim.is_multiple_of(4 * group)
            && width.is_multiple_of(head_dim)
            && (1..=LONGEST_SIDE).contains(&chosen);
        require(fits, "the indexer", || {
            format!("it cannot choose {chosen} groups of {group} positions with heads of {head_dim}")
        })?;
        let table = self.page_table(None);
        let cache = self.declare_cache(CacheInfo::new(1, head_dim / (2 * group), None, table));
        let op = Indexer { query, key, cache, heads: width / head_dim, head_dim, group, chosen };
        Ok(Selection {
            groups: self.push(Op::Indexer(op), Shape { rows: Rows::Tokens, width: chosen }),
            group,
        })
    }

    /// See [`FullAttention`].
    pub fn full_attention(&mut self, inputs: [Value; 3], head_dim: usize, scale: f32) -> Result<Value> {
        self.full_attention_with(inputs, head_dim, scale, FullAttentionExtras::default())
    }

    /// The same with any extras.
    pub fn full_attention_with(
        &mut self,
        [query, key, value]: [Value; 3],
        head_dim: usize,
        scale: f32,
        FullAttentionExtras { reach, bias }: FullAttentionExtras,
    ) -> Result<Value> {
        let [heads, kv_heads] = self.count_heads([query, key, value], head_dim)?;
        if let Some(bias) = bias {
            let table = self.weight(bias, Role::Table)?;
            require(table.rows == heads && table.cols % 2 == 1, "attention", || {
                format!("its bias has not an odd number of columns for each of {heads} heads")
            })?;
        }
        require(reach.is_none_or(|reach| reach <= LONGEST_SIDE), "attention", || {
            format!("it reaches further than {LONGEST_SIDE} rows")
        })?;
        let attention = FullAttention { query, key, value, heads, kv_heads, head_dim, scale, reach, bias };
        Ok(self.push(Op::FullAttention(attention), self.shape(query)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Format, Index, Pairing};

    #[test]
    fn what_kernels_could_not_take_is_refused() -> Result<()> {
        let mut g = GraphBuilder::new();
        let x = g.matrix("rows", Format::F32, 4, 16).and_then(|rows| g.embed(rows, Index::Token, 1.0))?;
        let sinks = Some(Sinks::Fixed(g.table("sinks", 1, 2)?));
        for sees_ahead in [false, true] {
            let extras = AttentionExtras { sinks, sees_ahead, ..Default::default() };
            assert_eq!(g.attention_with([x; 3], extras, 8, None, 1.0).is_err(), sees_ahead);
        }
        for (rows, cols, fits) in [(2, 5, true), (2, 4, false), (1, 5, false)] {
            let extras = FullAttentionExtras { reach: None, bias: Some(g.table("bias", rows, cols)?) };
            assert_eq!(g.full_attention_with([x; 3], 8, 1.0, extras).is_ok(), fits);
        }
        for (head_dim, rotary_dim, fits) in
            [(8, 4, true), (8, 6, false), (8, 0, false), (4, 8, false), (0, 0, false)]
        {
            assert_eq!(g.rotate(x, x, head_dim, rotary_dim, Pairing::Halves).is_ok(), fits);
        }
        Ok(())
    }
}
