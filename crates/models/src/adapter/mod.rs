//! LoRA adapters, as PEFT stores them.

mod attach;
mod base;
mod config;
mod files;
mod fit;
#[cfg(not(target_family = "wasm"))]
mod merge;
mod saved;

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Map, Value};
use surefoot_core::Problem;
use surefoot_files::StoredTensor;

pub use self::base::two_adapters;
pub(crate) use self::base::{find_base, has_adapter, require_model};
pub(crate) use self::config::AdapterConfig;
#[cfg(not(target_family = "wasm"))]
pub use self::merge::Merge;
pub(crate) use self::saved::{Saved, Whole};
use crate::Spec;
use crate::layout::{Layout, Prefixes};
use crate::parameter::Parameter;
use crate::view::{Factors, View};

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
    /// Its rows and columns are in the order of the model's own.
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

/// The adapters of a model. Each must have been opened for it.
#[derive(Clone, Debug, Default)]
pub enum Adapters {
    /// None but the one in its own folder, if there is one.
    #[default]
    None,
    /// This one applies to every sequence, in place of the model's own.
    Always(Adapter),
    /// Each sequence names one of these by its index, or none and so has the model's own.
    Choices(Vec<Adapter>),
}

/// The adapters that a checkpoint has been given.
#[derive(Clone, Debug, Default)]
pub(crate) struct Attached {
    /// For sequences that name none.
    pub usual: Option<Adapter>,
    pub choices: Vec<Adapter>,
}

/// The name of the module that has a weight or a bias.
fn module_name(place: Parameter, layout: &Layout, prefixes: Prefixes) -> String {
    layout.name(Parameter { bias: false, ..place }, prefixes).trim_end_matches(".weight").to_owned()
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
        self.modules.iter().map(|module| 1 + module.place.leaves(spec).len()).sum()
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
