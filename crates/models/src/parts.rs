//! A decoder taken apart: its weights in the order in which it uses them, and the tensors that hold them.

use std::sync::Arc;

use surefoot_core::{FileTable, Format, GraphBuilder, Result, WeightId};

use crate::decoder::{Declare, Decoder};
use crate::families::Family;
use crate::file_table::FileRows;
use crate::parameter::{Parameter, Part};
use crate::rope::Rotary;
use crate::runs::Runs;
use crate::spec::{NGrams, Spec};

/// One weight of a decoder, and its place in a transformers checkpoint.
#[derive(Clone, Debug)]
pub struct Needed {
    /// As in GGUF, but with queries, keys and values apart: `blk.0.attn_q.weight`.
    pub name: String,
    /// `[outputs, inputs]` for a matrix, `[len]` for a gain or a bias.
    pub shape: Vec<usize>,
    /// The tensor that holds it. Neighbours that share one are joined along their first side.
    pub stored_as: String,
    /// Whether that tensor is then transposed.
    pub transposed: bool,
}

struct Visitor<'a, F>(&'a Spec, F);

impl<F: FnMut(Parameter) -> Result<()>> Declare for Visitor<'_, F> {
    fn parameter(&mut self, graph: &mut GraphBuilder, parameter: Parameter) -> Result<WeightId> {
        self.1(parameter)?;
        parameter.declare(self.0, graph, Format::F32)
    }

    fn rope_table(&mut self, graph: &mut GraphBuilder, rotary: &Rotary, _: usize) -> Result<WeightId> {
        graph.table("rope", 1, rotary.dims)
    }

    fn constant(&mut self, graph: &mut GraphBuilder, values: Vec<f32>, cols: usize) -> Result<WeightId> {
        graph.table("constant", values.len() / cols, cols)
    }

    fn file_table(&mut self, parameter: Parameter, n_grams: Option<&Arc<NGrams>>) -> Result<FileTable> {
        self.1(parameter)?;
        let cols = parameter.sides(self.0).1.unwrap_or(1);
        Ok(FileTable(Arc::new(FileRows { view: None, cols, n_grams: n_grams.cloned() })))
    }

    fn value_scale(&self, _: usize) -> f32 {
        1.0
    }
}

/// Shows `visit` each of the decoder's weights before that is declared, and stops at its first error.
fn for_each_parameter(spec: &Spec, visit: impl FnMut(Parameter) -> Result<()>) -> Result<()> {
    Decoder::new(spec, 1, &mut Visitor(spec, visit)).whole().map(drop)
}

/// What `map` makes of each tensor of a file with these `fused` parts, in the order in which the decoder reads them.
pub(crate) fn map_holders<T>(
    spec: &Spec,
    fused: &[Part],
    map: impl Fn(Parameter) -> Result<T>,
) -> Result<Vec<T>> {
    let mut mapped = vec![];
    for_each_parameter(spec, |parameter| {
        if let (holder, Runs { first: 0, .. }) = parameter.holder(spec, fused) {
            mapped.push(map(holder)?);
        }
        Ok(())
    })?;
    Ok(mapped)
}

impl Family {
    /// Every weight of a model of this family, for those who build one by hand.
    pub fn needed(&self, spec: &Spec) -> Result<Vec<Needed>> {
        let (layout, mut needed) = (&self.layout, vec![]);
        for_each_parameter(spec, |parameter| {
            needed.push(Needed {
                name: parameter.gguf_name(),
                shape: parameter.shape(spec),
                stored_as: layout.name(parameter.holder(spec, layout.fused).0, layout.prefixes()),
                transposed: layout.transposed && parameter.is_linear(spec),
            });
            Ok(())
        })?;
        Ok(needed)
    }
}
