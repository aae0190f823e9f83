//! Joins adapters to a model: beside its matrices in a graph, or summed into them in a new file.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use surefoot_core::{Error, ErrorKind, Format, Graph, LowRank, Result, WeightId};

use super::{Adapter, MOST_RANK, Module, layer_places, leaves};
use crate::Spec;
use crate::parameter::{Parameter, Part};
use crate::view::View;
use crate::weights::Content;

/// The adapters of a model. Each must have been opened for its spec.
#[derive(Clone, Debug, Default)]
pub enum Adapters {
    /// It has none.
    #[default]
    None,
    /// This one applies to every sequence.
    Always(Adapter),
    /// Each sequence names one of these by its index, or none.
    Choices(Vec<Adapter>),
}

impl Adapters {
    /// `graph` with their updates, whose matrices are added to `contents`. `ids` has the decoder's weights.
    pub(crate) fn attach(
        &self,
        graph: Graph,
        spec: &Spec,
        ids: &HashMap<Parameter, WeightId>,
        contents: &mut Vec<Content>,
    ) -> Result<Graph> {
        let (adapters, choices) = match self {
            Self::None => return Ok(graph),
            Self::Always(adapter) => (std::slice::from_ref(adapter), 0),
            Self::Choices(adapters) => (&adapters[..], adapters.len()),
        };
        let mut total = 0;
        let mut take_ranks = |adapter: &Adapter| {
            let first = total;
            total += adapter.modules.iter().map(|module| module.rank).max().unwrap_or(0);
            first..total
        };
        let shares: Vec<_> = adapters.iter().map(&mut take_ranks).collect();
        if total > MOST_RANK {
            let (what, fix) = ("cannot load so many adapters", "Load fewer.");
            return Err(Error::mismatch(
                ErrorKind::Usage,
                what,
                format!("ranks of {MOST_RANK} in all"),
                total,
                fix,
            ));
        }
        if choices > 0 {
            let row =
                |share: Range<usize>| (0..total).map(move |rank| f32::from(u8::from(share.contains(&rank))));
            let rows = std::iter::once(0..0).chain(shares.iter().cloned());
            contents.push(Content::Values(rows.flat_map(row).collect(), total));
        }
        let mut updates = vec![];
        for place in layer_places(spec).chain([Parameter::of(Part::Output)]) {
            let found =
                adapters.iter().zip(&shares).filter_map(|(it, share)| Some((it.module(place)?, share.start)));
            let found: Vec<_> = found.collect();
            let Some((first, _)) = found.first() else { continue };
            let rank = if choices > 0 { total } else { first.rank };
            let (inputs, outputs) = (first.a.len() / first.rank, first.b.len() / first.rank);
            let (mut a, mut b) = (vec![0.0; rank * inputs], vec![0.0; outputs * rank]);
            for (module, start) in found {
                a[start * inputs..][..module.a.len()].copy_from_slice(&module.a);
                for (to, from) in b.chunks_mut(rank).zip(module.b.chunks(module.rank)) {
                    to[start..].iter_mut().zip(from).for_each(|(to, from)| *to = from * module.scale);
                }
            }
            contents.push(Content::Values(a.into(), inputs));
            let mut targets = vec![];
            for (leaf, rows) in leaves(place, spec) {
                contents.push(Content::Values(Arc::from(&b[rows.start * rank..rows.end * rank]), rank));
                targets.push(
                    ids.get(&leaf).copied().unwrap_or_else(|| ids[&Parameter::of(Part::TokenEmbedding)]),
                );
            }
            updates.push(LowRank { rank, targets });
        }
        Ok(graph.adapted(&updates, choices))
    }

    /// The tensor that holds `holder`, with the adapter that always applies.
    pub(crate) fn merge(&self, holder: Parameter, view: View, spec: &Spec) -> Result<Merged> {
        let Self::Always(adapter) = self else { return Ok(Merged { view, updates: vec![] }) };
        if spec.tied && adapter.adapts_output() {
            let why = "it changes the output matrix, which in this model is the embedding too";
            return Err(Error::new(ErrorKind::Model, "cannot merge the adapter", why, "Run it with --lora."));
        }
        let mut updates = vec![];
        for module in
            adapter.modules.iter().filter(|module| module.place.layer == holder.layer && !holder.bias)
        {
            for (leaf, rows) in leaves(module.place, spec) {
                let (part, first) = leaf.part.holder(spec);
                updates.extend((part == holder.part).then(|| (first, module.clone(), rows)));
            }
        }
        Ok(Merged { view, updates })
    }
}

/// A stored tensor, plus updates: each from a first row on, by some rows of a module.
#[derive(Clone, Debug)]
pub(crate) struct Merged {
    pub view: View,
    updates: Vec<(usize, Module, Range<usize>)>,
}

impl Merged {
    /// As [`View::read`]. The sum is rounded once.
    pub fn read(&self, rows: Range<usize>, format: Format, bytes: &mut Vec<u8>) -> Result<()> {
        if self.updates.is_empty() {
            return self.view.read(rows, format, bytes);
        }
        self.view.read(rows.clone(), Format::F32, bytes)?;
        let mut values: Vec<f32> = bytemuck::pod_collect_to_vec(bytes);
        for (row, sums) in rows.zip(values.chunks_mut(self.view.cols)) {
            for (first, module, own) in
                self.updates.iter().filter(|(first, _, own)| (*first..first + own.len()).contains(&row))
            {
                let factors = &module.b[(own.start + row - first) * module.rank..][..module.rank];
                for (factor, a) in factors.iter().zip(module.a.chunks(sums.len())) {
                    sums.iter_mut().zip(a).for_each(|(sum, a)| *sum += module.scale * factor * a);
                }
            }
        }
        bytes.resize(format.bytes(values.len()).unwrap_or(0), 0);
        format.encode(&values, bytes)
    }
}
