//! Tensors by name, and a graph that remembers which of them each weight is read from.

use std::collections::BTreeMap;

use surefoot_core::{Format, GraphBuilder, Norm, NormKind, Problem, Projection, Result, Value, WeightId};
use surefoot_files::StoredTensor;
use surefoot_files::message::unsupported;

use crate::adapter::{Saved, Whole};
use crate::families::ENCODERS;
use crate::view::{Edit, Factors, MISMATCH, View};
use crate::weights::Content;

/// The tensors of a model or of one of its modules that have not been taken yet.
pub(super) struct Tensors {
    file: String,
    by_name: BTreeMap<String, StoredTensor>,
    adapter: Option<Saved>,
}

/// The weight and the bias of a projection or a norm.
#[derive(Clone, Debug)]
pub(super) struct Affine {
    /// GGUF's name for it.
    pub name: String,
    pub weight: View,
    pub bias: Option<View>,
}

impl Tensors {
    /// Drops the name of the base model from each name, and renames TensorFlow's norm parameters.
    pub fn new(file: &str, tensors: Vec<StoredTensor>) -> Self {
        let plain = |name: &str| {
            let name = ENCODERS.iter().find_map(|family| name.strip_prefix(family.prefix)).unwrap_or(name);
            name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        };
        let by_name = tensors.into_iter().map(|tensor| (plain(tensor.name()), tensor)).collect();
        Self { file: file.to_owned(), by_name, adapter: None }
    }

    /// With an adapter, which is merged into each tensor that is taken.
    pub fn with_adapter(self, adapter: Option<Saved>) -> Self {
        Self { adapter, ..self }
    }

    /// Refuses an adapter that has more than was taken.
    pub fn finish_adapter(&self) -> Result<Option<Problem>> {
        self.adapter.as_ref().map_or(Ok(None), Saved::finish)
    }

    /// The sides of what the adapter has in place of `stem.weight`.
    pub fn replaced_shape(&self, stem: &str) -> Option<&[usize]> {
        self.adapter.as_ref().and_then(|adapter| adapter.shape(&module(adapter, stem)))
    }

    /// The sides of `stem.weight`, if it is there.
    pub fn shape(&self, stem: &str) -> Option<&[usize]> {
        self.replaced_shape(stem)
            .or_else(|| self.by_name.get(&format!("{stem}.weight")).map(StoredTensor::shape))
    }

    /// The names of those that are left.
    pub fn left(&self) -> impl Iterator<Item = &str> {
        self.by_name.keys().map(String::as_str)
    }

    /// A matrix, for a shape of two sides, or a vector.
    pub fn take(&mut self, name: &str, shape: &[usize]) -> Result<View> {
        let missing = || unsupported(&self.file, format!("it has no tensor {name}"), MISMATCH);
        let stored = self.by_name.remove(name);
        let Some((adapter, (stem, kind))) = self.adapter.as_mut().zip(name.rsplit_once('.')) else {
            return View::new(&stored.ok_or_else(missing)?, shape);
        };
        let module = module(adapter, stem);
        let Whole { copy, base } = adapter.whole(&module, kind)?;
        let mut view = View::new(&copy.or(base).or(stored).ok_or_else(missing)?, shape)?;
        let &[rows, cols] = shape else { return Ok(view) };
        let updates =
            [adapter.factors(&module, [rows, cols])?, adapter.embedding_factors(&module, [rows, cols])?];
        view = updates.into_iter().flatten().map(Factors::into_edit).fold(view, View::edited);
        match adapter.token_rows(&module, cols)? {
            Some(trained) if trained.keys().any(|&token| token >= rows) => {
                Err(adapter.misfit(format!("it has trained a token for which {module} has no row")))
            }
            trained => Ok(trained.into_iter().map(Edit::Replace).fold(view, View::edited)),
        }
    }

    /// `stem.weight` and `stem.bias`, to be called `name`.
    pub fn affine(&mut self, name: &str, stem: &str, shape: &[usize], biased: bool) -> Result<Affine> {
        let weight = self.take(&format!("{stem}.weight"), shape)?;
        let bias = biased.then(|| self.take(&format!("{stem}.bias"), &shape[..1])).transpose()?;
        Ok(Affine { name: name.to_owned(), weight, bias })
    }
}

/// What an adapter calls the module `stem`.
fn module(adapter: &Saved, stem: &str) -> String {
    let prefixes = [""].into_iter().chain(ENCODERS.iter().map(|family| family.prefix));
    adapter.module(&Vec::from_iter(prefixes.map(|prefix| format!("{prefix}{stem}"))))
}

/// A graph under construction, and what its weights are read from.
#[derive(Default)]
pub(super) struct Draft {
    pub graph: GraphBuilder,
    pub contents: Vec<Content>,
}

impl Draft {
    /// The rows of `view` from `first_row` on.
    pub fn matrix(&mut self, name: &str, view: &View, first_row: usize, format: Format) -> Result<WeightId> {
        self.contents.push(Content::Matrix(view.clone(), (first_row..view.rows).into(), format));
        self.graph.matrix(name, format, view.rows - first_row, view.cols)
    }

    fn vector(&mut self, name: &str, view: &View) -> Result<WeightId> {
        self.contents.push(Content::Table(view.clone(), (0..view.rows).into(), view.rows));
        self.graph.table(name, 1, view.rows)
    }

    fn bias(&mut self, affine: &Affine) -> Result<Option<WeightId>> {
        affine.bias.as_ref().map(|bias| self.vector(&format!("{}.bias", affine.name), bias)).transpose()
    }

    pub fn linear(&mut self, x: Value, affine: &Affine, format: Format) -> Result<Value> {
        let weight = self.matrix(&affine.name, &affine.weight, 0, format)?;
        let bias = self.bias(affine)?;
        self.graph.linear(x, Projection { weight, bias })
    }

    pub fn layer_norm(&mut self, x: Value, affine: &Affine, epsilon: f32) -> Result<Value> {
        let (gain, bias) = (self.vector(&affine.name, &affine.weight)?, self.bias(affine)?);
        self.graph.norm(x, Norm { kind: NormKind::Layer, gain, bias, epsilon })
    }

    /// Scales each row to length 1. That is an RMS norm whose gain undoes the mean.
    pub fn normalize(&mut self, x: Value) -> Result<Value> {
        let width = self.graph.shape(x).width;
        self.contents.push(Content::Values(vec![(width as f32).sqrt().recip(); width].into(), width));
        let gain = self.graph.table("normalize", 1, width)?;
        // PyTorch divides by no less than 1e-12.
        self.graph.norm(x, Norm { kind: NormKind::Rms, gain, bias: None, epsilon: 1e-24 / width as f32 })
    }
}
