//! A graph that remembers which tensor each of its weights is read from.

use std::ops::Range;

use surefoot_core::{Format, GraphBuilder, Norm, NormKind, Projection, Result, Value, WeightId};

use super::tensors::Affine;
use crate::spec;
use crate::view::View;
use crate::weights::Content;

/// A graph under construction, and what its weights are read from.
#[derive(Default)]
pub(super) struct Draft {
    pub graph: GraphBuilder,
    pub contents: Vec<Content>,
}

impl Draft {
    /// These rows of the module's weight.
    pub fn matrix(&mut self, module: &Affine, rows: Range<usize>, format: Format) -> Result<WeightId> {
        self.contents.push(Content::Matrix(module.weight.clone(), rows.clone().into(), format));
        self.graph.matrix(&module.name, format, rows.len(), module.weight.cols)
    }

    fn vector(&mut self, name: &str, view: &View, values: Range<usize>) -> Result<WeightId> {
        self.contents.push(Content::Table(view.clone(), values.clone().into(), values.len()));
        self.graph.table(name, 1, values.len())
    }

    fn bias(&mut self, module: &Affine, values: Range<usize>) -> Result<Option<WeightId>> {
        module
            .bias
            .as_ref()
            .map(|bias| self.vector(&format!("{}.bias", module.name), bias, values))
            .transpose()
    }

    /// These of the module's `outputs`.
    pub fn linear(
        &mut self,
        x: Value,
        module: &Affine,
        outputs: Range<usize>,
        format: Format,
    ) -> Result<Value> {
        let weight = self.matrix(module, outputs.clone(), format)?;
        let bias = self.bias(module, outputs)?;
        self.graph.linear(x, Projection { weight, bias })
    }

    pub fn norm(&mut self, x: Value, module: &Affine, norm: spec::Norm) -> Result<Value> {
        let all = 0..module.weight.rows;
        let (gain, bias) = (self.vector(&module.name, &module.weight, all.clone())?, self.bias(module, all)?);
        self.graph.norm(x, Norm { kind: norm.kind, gain, bias, epsilon: norm.epsilon })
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
