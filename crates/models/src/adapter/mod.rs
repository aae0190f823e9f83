//! LoRA adapters, as PEFT stores them.

mod attach;
mod base;
mod config;
mod files;
mod fit;
mod saved;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use serde_json::{Map, Value};
use surefoot_core::{Pairing, Problem};
use surefoot_files::StoredTensor;

pub use self::attach::Adapters;
pub(crate) use self::attach::Attached;
#[cfg(all(feature = "hub", not(target_family = "wasm")))]
pub(crate) use self::base::find_base;
pub use self::base::{base_model, two_adapters};
pub(crate) use self::base::{has_adapter, require_model};
pub(crate) use self::config::Config;
pub(crate) use self::saved::{Saved, Whole};
use crate::parameter::{Parameter, Part, Prefixes};
use crate::view::{Factors, View};
use crate::{Family, Spec};

/// What PEFT puts before a module's name.
const WRAPPER: &str = "base_model.model.";

/// The highest rank of an adapter, and of those that one model chooses among, together.
pub const MOST_RANK: usize = 4096;

/// The update of one of transformers' linear modules.
#[derive(Clone, Debug)]
struct Module {
    /// As in transformers, such as `model.layers.0.self_attn.q_proj`.
    name: String,
    place: Parameter,
    /// Its rows are in the order of the model's own.
    factors: Factors,
}

/// An adapter that fits one model.
#[derive(Clone, Debug)]
pub struct Adapter {
    config: Map<String, Value>,
    modules: Vec<Module>,
    /// What takes the place of the model's own tensors.
    replaced: HashMap<Parameter, View>,
    /// The model's with this adapter.
    vocabulary: usize,
    /// Whether the embedding is still the output matrix.
    tied: bool,
    /// Its file's tensors beside those of `modules`, which training leaves as they are.
    frozen: Arc<[StoredTensor]>,
    warning: Option<Arc<Problem>>,
}

/// The name of the module that has a weight or a bias.
fn module_name(place: Parameter, spec: &Spec, prefixes: Prefixes) -> String {
    let weight = Parameter { bias: false, ..place };
    weight.transformers_name(spec.family, prefixes).trim_end_matches(".weight").to_owned()
}

/// The linear modules that transformers gives a layer.
fn layer_parts(spec: &Spec) -> &'static [Part] {
    use Part::*;
    match spec.family {
        Family::Gpt2 => &[Qkv, AttentionOutput, Up, Down],
        Family::Phi3 => &[Qkv, AttentionOutput, GateUp, Down],
        _ => &[Query, Key, Value, AttentionOutput, Gate, Up, Down],
    }
}

fn layer_places(spec: &Spec) -> impl Iterator<Item = Parameter> {
    let layer = |layer| {
        layer_parts(spec).iter().map(move |&part| Parameter { part, layer: Some(layer), bias: false })
    };
    (0..spec.layers()).flat_map(layer)
}

/// The decoder's matrices that make up a module, each with its rows of the module's.
fn leaves(place: Parameter, spec: &Spec) -> Vec<(Parameter, Range<usize>)> {
    let parts = match place.part {
        Part::Qkv => &[Part::Query, Part::Key, Part::Value][..],
        Part::GateUp => &[Part::Gate, Part::Up],
        _ => &[place.part],
    };
    let mut end = 0;
    let leaf = |&part: &Part| {
        let start = end;
        end += part.sides(spec).0;
        (Parameter { part, ..place }, start..end)
    };
    parts.iter().map(leaf).collect()
}

/// For each of a module's rows in this model's files, which row that is in transformers.
fn row_order(place: Parameter, spec: &Spec) -> impl Iterator<Item = usize> {
    let is_interleaved = spec.pairing == Pairing::Adjacent && matches!(place.part, Part::Query | Part::Key);
    let head_dim = spec.head_dim;
    (0..place.part.sides(spec).0).map(move |row| if is_interleaved { halves_row(row, head_dim) } else { row })
}

/// The row that comes to be `row` when the two halves of each head are interleaved.
pub(crate) fn halves_row(row: usize, head_dim: usize) -> usize {
    let within = row % head_dim;
    row - within + within / 2 + within % 2 * (head_dim / 2)
}

impl Adapter {
    /// All its numbers, in the order of the matrices that it adds to a graph.
    pub fn values(&self) -> Vec<f32> {
        self.factors().flat_map(|it| it.a.iter().chain(&*it.b)).copied().collect()
    }

    /// For each of [`Adapter::values`], what it is multiplied by in a graph.
    pub fn scales(&self) -> Vec<f32> {
        let runs = self.factors().flat_map(|it| [(1.0, it.a.len()), (it.scale, it.b.len())]);
        runs.flat_map(|(scale, len)| std::iter::repeat_n(scale, len)).collect()
    }

    /// The same adapter with as many other [values](Adapter::values).
    pub fn with_values(mut self, mut values: &[f32]) -> Self {
        for matrix in
            self.modules.iter_mut().flat_map(|module| [&mut module.factors.a, &mut module.factors.b])
        {
            *matrix = values.split_off(..matrix.len()).unwrap_or_default().into();
        }
        self
    }

    /// How many matrices its updates add to the graph of a model with this `spec`.
    pub fn matrices(&self, spec: &Spec) -> usize {
        self.modules.iter().map(|module| 1 + leaves(module.place, spec).len()).sum()
    }

    /// Whether it changes the model in more than its [values](Adapter::values).
    pub fn replaces_weights(&self) -> bool {
        !self.replaced.is_empty()
    }

    fn factors(&self) -> impl Iterator<Item = &Factors> {
        self.modules.iter().map(|module| &module.factors)
    }

    fn module(&self, place: Parameter) -> Option<&Module> {
        self.modules.iter().find(|module| module.place == place)
    }
}
