//! Joins adapters to a model: beside its matrices in a graph, or summed into them.

use std::collections::HashMap;
use std::ops::Range;

use surefoot_core::{Error, ErrorKind, Graph, LowRank, Problem, Replacement, Result, WeightId};

use super::{Adapter, Attached, MOST_RANK};
use crate::parameter::{Parameter, Part};
use crate::view::{Edit, Factors, View};
use crate::weights::Content;
use crate::{Checkpoint, Recipe, Spec};

impl Adapter {
    /// What it has in place of one of the model's tensors.
    pub(crate) fn replacement(&self, holder: Parameter) -> Option<&View> {
        self.replaced.get(&holder)
    }

    /// The same adapter, which `base` has been given, with its updates summed into the matrices.
    pub(crate) fn merged(mut self, base: &Checkpoint) -> Result<Self> {
        for module in std::mem::take(&mut self.modules) {
            self.tied &= module.place.part != Part::Output;
            let rank = module.factors.rank;
            for (leaf, rows) in module.place.leaves(base.spec()) {
                let (holder, own) = base.holder(leaf);
                let b = rows.pick(&module.factors.b, rank);
                let view = base.view_with(Some(&self), holder)?;
                let update = Edit::Add(own, Factors { b, ..module.factors.clone() });
                self.replaced.insert(holder, view.edited(update));
            }
        }
        Ok(self)
    }
}

impl Attached {
    fn all(&self) -> impl Iterator<Item = &Adapter> {
        self.usual.iter().chain(&self.choices)
    }

    pub fn warnings(&self) -> impl Iterator<Item = &Problem> {
        self.all().filter_map(|adapter| adapter.warning.as_deref())
    }

    /// The tokens of the model `stored` for a sequence that names no adapter, and for one that names each.
    pub fn vocabularies(&self, stored: &Spec) -> Vec<usize> {
        let usual = self.usual.as_ref().map_or(stored.vocabulary, |adapter| adapter.vocabulary);
        [usual].into_iter().chain(self.choices.iter().map(|adapter| adapter.vocabulary)).collect()
    }

    /// The spec of the model `stored` with them.
    pub fn spec(&self, stored: &Spec) -> Spec {
        let vocabulary = self.vocabularies(stored).into_iter().fold(0, usize::max);
        Spec {
            vocabulary,
            tied: self.usual.as_ref().map_or(stored.tied, |adapter| adapter.tied),
            ..stored.clone()
        }
    }

    /// `graph` with them, whose weights are added to `contents`. `ids` has the decoder's weights.
    pub fn attach(
        &self,
        graph: Graph,
        (checkpoint, quant): (&Checkpoint, Option<Recipe>),
        mut ids: HashMap<Parameter, WeightId>,
        contents: &mut Vec<Content>,
    ) -> Result<Graph> {
        if self.all().next().is_none() {
            return Ok(graph);
        }
        let embedding = ids[&Parameter::of(Part::TokenEmbedding)];
        ids.entry(Parameter::of(Part::Output)).or_insert(embedding);
        let graph = self.add_updates(&graph, checkpoint, &ids, contents)?;
        if self.choices.is_empty() {
            return Ok(graph);
        }
        let mut ids = Vec::from_iter(ids);
        ids.sort_by_key(|&(parameter, id)| (id, parameter.part == Part::Output));
        let mut replacements = vec![];
        for (index, adapter) in self.choices.iter().enumerate() {
            for &(parameter, target) in &ids {
                let holder = checkpoint.holder(parameter).0;
                if self.usual.iter().chain([adapter]).any(|it| it.replacement(holder).is_some()) {
                    if parameter.part == Part::DeltaNorm {
                        let why = "one replaces the norm within a DeltaNet layer, which all sequences share";
                        let fix = "Name that adapter as the model.";
                        return Err(Error::new(
                            ErrorKind::Usage,
                            "cannot choose among these adapters",
                            why,
                            fix,
                        ));
                    }
                    let view = checkpoint.view_with(Some(adapter), holder)?;
                    let (content, format) = Content::of(parameter, view, checkpoint, quant);
                    let is_embedding =
                        matches!(parameter.part, Part::TokenEmbedding | Part::PositionEmbedding);
                    replacements.push(Replacement { adapter: index, target, is_embedding, format });
                    contents.push(content.with_logit_scale(parameter, checkpoint.spec().logit_scale));
                }
            }
        }
        let (graph, columns) =
            graph.with_replacements(&replacements, &self.vocabularies(checkpoint.stored_spec()));
        contents.extend(columns.into_iter().map(|values| Content::Values(values.into(), 1)));
        Ok(graph)
    }

    fn add_updates(
        &self,
        graph: &Graph,
        checkpoint: &Checkpoint,
        ids: &HashMap<Parameter, WeightId>,
        contents: &mut Vec<Content>,
    ) -> Result<Graph> {
        let (spec, choices) = (checkpoint.spec(), self.choices.len());
        let mut total = 0;
        let mut take_ranks = |adapter: &Adapter| {
            let first = total;
            total += adapter.factors().map(|factors| factors.rank).max().unwrap_or(0);
            first..total
        };
        let shares: Vec<_> = self.all().map(&mut take_ranks).collect();
        if total > MOST_RANK {
            let (what, most) = ("cannot load so many adapters", format!("ranks of {MOST_RANK} in all"));
            return Err(Error::mismatch(ErrorKind::Usage, what, most, total, "Load fewer."));
        }
        if choices > 0 && total > 0 {
            let row =
                |share: Range<usize>| (0..total).map(move |rank| f32::from(u8::from(share.contains(&rank))));
            let rows = self.usual.is_none().then_some(0..0).into_iter().chain(shares.iter().cloned());
            contents.push(Content::Values(rows.flat_map(row).collect(), total));
        }
        let mut updates = vec![];
        for place in
            checkpoint.family().layout.linear_modules(spec)?.into_iter().chain([Parameter::of(Part::Output)])
        {
            let found = self
                .all()
                .zip(&shares)
                .filter_map(|(it, share)| Some((&it.module(place)?.factors, share.start)));
            let found: Vec<_> = found.collect();
            let Some((first, _)) = found.first() else { continue };
            let rank = if choices > 0 { total } else { first.rank };
            let (inputs, outputs) = (first.a.len() / first.rank, place.sides(spec).0);
            let (mut a, mut b) = (vec![0.0; rank * inputs], vec![0.0; outputs * rank]);
            for (module, start) in found {
                a[start * inputs..][..module.a.len()].copy_from_slice(&module.a);
                for (to, from) in b.chunks_mut(rank).zip(module.b.chunks(module.rank)) {
                    to[start..].iter_mut().zip(from).for_each(|(to, from)| *to = from * module.scale);
                }
            }
            contents.push(Content::Values(a.into(), inputs));
            let mut targets = vec![];
            for (leaf, rows) in place.leaves(spec) {
                contents.push(Content::Values(rows.pick(&b, rank), rank));
                targets.push(ids[&leaf]);
            }
            updates.push(LowRank { rank, targets });
        }
        Ok(graph.adapted(&updates, choices))
    }
}
