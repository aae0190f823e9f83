//! LoRA adapters, as PEFT stores them.

mod attach;
mod config;
mod files;

use std::ops::Range;
use std::sync::Arc;

use serde_json::{Map, Value};
use surefoot_core::Pairing;

pub use self::attach::Adapters;
pub(crate) use self::attach::Merged;
pub use self::files::ADAPTER_FILES;
use crate::parameter::{Parameter, Part};
use crate::{Family, Spec};

/// The highest rank of an adapter, and of those that one model chooses among, together.
pub const MOST_RANK: usize = 4096;

/// The update of one of transformers' linear modules: `scale · b · a`.
#[derive(Clone, Debug)]
struct Module {
    /// As in transformers, such as `model.layers.0.self_attn.q_proj`.
    name: String,
    place: Parameter,
    rank: usize,
    scale: f32,
    /// `[rank, inputs]`.
    a: Arc<[f32]>,
    /// `[outputs, rank]`, in the order of the model's own rows.
    b: Arc<[f32]>,
}

/// An adapter that fits one model.
#[derive(Clone, Debug)]
pub struct Adapter {
    config: Map<String, Value>,
    modules: Vec<Module>,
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
        self.modules.iter().flat_map(|module| module.a.iter().chain(&*module.b)).copied().collect()
    }

    /// For each of [`Adapter::values`], what it is multiplied by in a graph.
    pub fn scales(&self) -> Vec<f32> {
        let runs =
            self.modules.iter().flat_map(|module| [(1.0, module.a.len()), (module.scale, module.b.len())]);
        runs.flat_map(|(scale, len)| std::iter::repeat_n(scale, len)).collect()
    }

    /// The same adapter with as many other [values](Adapter::values).
    pub fn with_values(mut self, mut values: &[f32]) -> Self {
        for matrix in self.modules.iter_mut().flat_map(|module| [&mut module.a, &mut module.b]) {
            *matrix = values.split_off(..matrix.len()).unwrap_or_default().into();
        }
        self
    }

    fn adapts_output(&self) -> bool {
        self.modules.iter().any(|module| module.place.part == Part::Output)
    }

    fn module(&self, place: Parameter) -> Option<&Module> {
        self.modules.iter().find(|module| module.place == place)
    }
}
