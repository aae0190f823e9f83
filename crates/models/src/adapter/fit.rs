//! Gives each tensor of a saved adapter its place in a decoder, as PEFT does.

use std::collections::HashMap;
use std::path::Path;

use surefoot_core::Result;
use surefoot_files::StoredTensor;

use super::saved::{Saved, Whole};
use super::{Adapter, Module, module_name};
use crate::checks::{LONGEST_SIDE, check_size};
use crate::layout::Prefixes;
use crate::order::{order_columns, row_order};
use crate::parameter::{Kind, Parameter, Part};
use crate::view::{Edit, Factors, Rows, View};
use crate::{Checkpoint, Spec};

impl Adapter {
    /// Reads the adapter in `folder`, and refuses one that does not fit the stored model of `checkpoint`.
    pub fn open(folder: &Path, checkpoint: &Checkpoint) -> Result<Self> {
        Self::fit(Saved::open(folder)?, checkpoint)
    }

    pub(crate) fn fit(saved: Saved, checkpoint: &Checkpoint) -> Result<Self> {
        let (base, frozen) = (&checkpoint.stored(), saved.other_tensors()?.into());
        let mut fitter =
            Fitter { saved, base, spec: base.spec().clone(), modules: vec![], replaced: HashMap::new() };
        fitter.layers()?;
        fitter.embedding_and_output()?;
        let Fitter { saved, spec, modules, replaced, .. } = fitter;
        let warning = saved.finish()?.map(Into::into);
        if modules.is_empty() && replaced.is_empty() {
            return Err(saved.misfit("it changes nothing in this model".into()));
        }
        let Spec { vocabulary, tied, .. } = spec;
        Ok(Self { config: saved.config.keys, modules, replaced, vocabulary, tied, frozen, warning })
    }
}

struct Fitter<'a> {
    saved: Saved,
    base: &'a Checkpoint,
    /// The model's once it is adapted.
    spec: Spec,
    modules: Vec<Module>,
    replaced: HashMap<Parameter, View>,
}

impl Fitter<'_> {
    fn name(&self, place: Parameter) -> String {
        self.saved
            .module(&Prefixes::ALL.map(|prefixes| module_name(place, &self.base.family().layout, prefixes)))
    }

    fn sides(&self, place: Parameter) -> [usize; 2] {
        let (rows, cols) = place.sides(&self.spec);
        [rows, cols.unwrap_or(1)]
    }

    fn view(&self, place: Parameter, tensor: &StoredTensor) -> Result<View> {
        let view = self.base.family().layout.view(tensor, place, &self.spec);
        view.map_err(|error| self.saved.misfit(error.problem().why().to_owned()))
    }

    /// Takes the update of a linear module, and says whether there is one.
    fn linear(&mut self, place: Parameter, name: String) -> Result<bool> {
        let Some(factors) = self.saved.factors(&name, self.sides(place))? else { return Ok(false) };
        let rank = factors.rank;
        let b =
            row_order(place, &self.spec).flat_map(|row| &factors.b[row * rank..][..rank]).copied().collect();
        let a = order_columns(place, &self.spec, &factors.a).into();
        self.modules.push(Module { name, place, factors: Factors { a, b, ..factors } });
        Ok(true)
    }

    /// All but the token embedding and the output matrix.
    fn layers(&mut self) -> Result<()> {
        // Training numbers the modules in this order, which is that of the graph.
        for place in self.base.transformers_parameters()? {
            // What an adapter has for one of these is left over, and so refused.
            let is_fixed = place.part.is_stack()
                || place.part.kind().is_some_and(|kind| !matches!(kind, Kind::Linear | Kind::Gain))
                || matches!(
                    place.part,
                    Part::Router | Part::Convolution | Part::DecayBias | Part::DecayScale
                );
            if is_fixed || matches!(place.part, Part::TokenEmbedding | Part::Output) {
                continue;
            }
            let name = self.name(place);
            let Whole { copy, base } = self.saved.whole(&name, if place.bias { "bias" } else { "weight" })?;
            if let Some(tensor) = copy.or(base) {
                self.replace(place, &tensor)?;
            }
            if place.is_linear(&self.spec) {
                self.linear(place, name)?;
            } else if place.part == Part::PositionEmbedding
                && let Some(factors) = self.saved.embedding_factors(&name, self.sides(place))?
            {
                self.edit(place, factors.into_edit())?;
            }
        }
        Ok(())
    }

    fn edit(&mut self, holder: Parameter, edit: Edit) -> Result<()> {
        let view = self.replaced.remove(&holder).map_or_else(|| self.base.view(holder), Ok)?;
        let has_tokens = matches!(holder.part, Part::TokenEmbedding | Part::Output);
        let view = if has_tokens { view.resized(self.spec.vocabulary) } else { view };
        self.replaced.insert(holder, view.edited(edit));
        Ok(())
    }

    /// A GGUF file may join or part transformers' tensors, and have their rows or columns in another order.
    fn replace(&mut self, place: Parameter, tensor: &StoredTensor) -> Result<()> {
        let (view, leaves) = (self.view(place, tensor)?, place.leaves(&self.spec));
        let order: Vec<_> = row_order(place, &self.spec).collect();
        let is_alike = order.is_sorted() && place.part != Part::DeltaOutput;
        if is_alike && leaves.iter().all(|(leaf, _)| self.base.holder(*leaf).0 == place) {
            self.replaced.insert(place, view);
            return Ok(());
        }
        // This refuses values that are not finite.
        self.saved.values(tensor, tensor.shape())?;
        let values = order_columns(place, &self.spec, &view.values()?);
        for (leaf, own) in leaves {
            let (holder, held) = self.base.holder(leaf);
            let rows = own.rows().map(|row| Box::from(&values[order[row] * view.cols..][..view.cols]));
            let rows = Rows::new(held.rows().zip(rows).collect());
            self.edit(holder, Edit::Replace(rows))?;
        }
        Ok(())
    }

    /// These two may have another height than the base model's, and may cease to be tied.
    fn embedding_and_output(&mut self) -> Result<()> {
        let places = [Part::TokenEmbedding, Part::Output].map(Parameter::of);
        let (names, hidden) = (places.map(|place| self.name(place)), self.spec.hidden);
        let (was_tied, has_output) = (self.spec.tied, !self.saved.is_spare(&names[1]));
        let stays_tied = was_tied && (self.saved.config.is_set("ensure_weight_tying") || !has_output);
        let named = &names[..1 + usize::from(has_output)];

        let own_rows = [self.saved.token_rows(&names[0], hidden)?, self.saved.token_rows(&names[1], hidden)?];
        let height = named.iter().find_map(|name| self.saved.shape(name)?.first().copied());
        let last_token = own_rows.iter().flatten().filter_map(|rows| rows.keys().next_back()).max();
        let needed = last_token.map_or(0, |token| token.saturating_add(1));
        self.spec.vocabulary = height.unwrap_or(self.spec.vocabulary.max(needed));
        check_size("the adapter", "the size of the vocabulary", self.spec.vocabulary, LONGEST_SIDE)?;
        if needed > self.spec.vocabulary {
            return Err(self.saved.misfit(format!("it has trained token {}, which has no row", needed - 1)));
        }

        let first = self.saved.whole(&names[0], "weight")?;
        let second = if has_output { self.saved.whole(&names[1], "weight")? } else { Whole::default() };
        let shared = |own: &Option<StoredTensor>, other: &Option<StoredTensor>, is_shared: bool| {
            own.clone().or_else(|| other.clone().filter(|_| is_shared))
        };
        let tensors = [(&first, &second), (&second, &first)].map(|(own, other)| {
            shared(&own.copy, &other.copy, stays_tied).or(shared(&own.base, &other.base, was_tied))
        });
        let mut views = [None, None];
        for ((view, tensor), place) in views.iter_mut().zip(tensors).zip(places) {
            let Some(new) = tensor.map(|tensor| self.view(place, &tensor)).transpose()? else { continue };
            // PEFT saves these beside an adapter of either, whether or not they have changed.
            *view = (!self.base.has_values(place, &new)?).then_some(new);
        }
        self.spec.tied = was_tied
            && match &views {
                [Some(a), Some(b)] => a.name() == b.name() || a.equals(b)?,
                [a, b] => a.is_none() && b.is_none(),
            };

        let update = self.saved.embedding_factors(&names[0], self.sides(places[0]))?;
        let has_own_update = has_output && self.linear(places[1], names[1].clone())?;
        let updates = [update.clone(), update.filter(|_| stays_tied && !has_own_update)];
        let [embedding_rows, output_rows] = own_rows;
        self.spec.tied &= updates[0].is_some() == updates[1].is_some() && output_rows.is_none();
        let output_rows = output_rows.or(embedding_rows.clone().filter(|_| was_tied));

        let changes = views.into_iter().zip(updates).zip([embedding_rows, output_rows]);
        for (((view, update), rows), (place, name)) in changes.zip(places.into_iter().zip(&names)) {
            let mut added = self.base.spec().vocabulary..self.spec.vocabulary;
            let is_untrained = |token: &usize| rows.as_ref().is_none_or(|rows| !rows.contains_key(token));
            if let Some(token) = added.find(is_untrained).filter(|_| view.is_none()) {
                return Err(self
                    .saved
                    .misfit(format!("it adds token {token}, but has no row of {name} for it")));
            }
            self.replaced.extend(view.map(|view| (place, view)));
            for edit in update.map(Factors::into_edit).into_iter().chain(rows.map(Edit::Replace)) {
                self.edit(place, edit)?;
            }
        }
        Ok(())
    }
}
