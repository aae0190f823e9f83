//! Tensors by name, and a graph that remembers which of them each weight is read from.

use std::collections::BTreeMap;

use surefoot_core::{Format, GraphBuilder, Norm, NormKind, Projection, Result, Value, WeightId};

use crate::StoredTensor;
use crate::spec::unsupported;
use crate::view::View;
use crate::weights::Content;

const MISMATCH: &str = "Check that the weights and the configuration belong to the same model.";

/// The tensors of a model or of one of its modules that have not been taken yet.
pub(super) struct Tensors {
    file: String,
    by_name: BTreeMap<String, StoredTensor>,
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
            let name = name.strip_prefix("bert.").or(name.strip_prefix("roberta.")).unwrap_or(name);
            name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        };
        let by_name = tensors.into_iter().map(|tensor| (plain(tensor.name()), tensor)).collect();
        Self { file: file.to_owned(), by_name }
    }

    /// The sides of `stem.weight`, if it is there.
    pub fn shape(&self, stem: &str) -> Option<&[usize]> {
        self.by_name.get(&format!("{stem}.weight")).map(StoredTensor::shape)
    }

    /// The names of those that are left.
    pub fn left(&self) -> impl Iterator<Item = &str> {
        self.by_name.keys().map(String::as_str)
    }

    /// A matrix, for a shape of two sides, or a vector. GGUF leaves out a leading side of 1.
    pub fn take(&mut self, name: &str, shape: &[usize]) -> Result<View> {
        let missing = || unsupported(&self.file, format!("it has no tensor {name}"), MISMATCH);
        let tensor = self.by_name.remove(name).ok_or_else(missing)?;
        let (format, rows, cols) = (tensor.format()?, shape[0], shape.get(1).copied().unwrap_or(1));
        let fits = tensor.shape() == shape || rows == 1 && tensor.shape() == &shape[1..];
        if !fits || format.bytes(cols).is_none() {
            let why = format!("{name} is {:?} in {format}, where {shape:?} is expected", tensor.shape());
            return Err(unsupported(tensor.file(), why, MISMATCH));
        }
        Ok(View { tensor, format, rows, cols, transposed: false, less_one: false })
    }

    /// `stem.weight` and `stem.bias`, to be called `name`.
    pub fn affine(&mut self, name: &str, stem: &str, shape: &[usize], biased: bool) -> Result<Affine> {
        let weight = self.take(&format!("{stem}.weight"), shape)?;
        let bias = biased.then(|| self.take(&format!("{stem}.bias"), &shape[..1])).transpose()?;
        Ok(Affine { name: name.to_owned(), weight, bias })
    }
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
        self.contents.push(Content::Matrix(view.clone(), first_row..view.rows, format));
        self.graph.matrix(name, format, view.rows - first_row, view.cols)
    }

    fn vector(&mut self, name: &str, view: &View) -> Result<WeightId> {
        self.contents.push(Content::Vector(view.clone(), 0..view.rows));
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
        self.contents.push(Content::Constant((width as f32).sqrt().recip(), width));
        let gain = self.graph.table("normalize", 1, width)?;
        // PyTorch divides by no less than 1e-12.
        self.graph.norm(x, Norm { kind: NormKind::Rms, gain, bias: None, epsilon: 1e-24 / width as f32 })
    }
}
