//! Where the numbers of each weight of a graph come from.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use surefoot_core::{Error, Format, Graph, GraphBuilder, Result, Value, WeightId};

use crate::decoder::{self, Declare};
use crate::parameter::Parameter;
use crate::view::View;
use crate::{Checkpoint, Recipe, Rotary};

#[derive(Clone, Debug)]
pub(crate) enum Content {
    /// These rows of a stored matrix, in this format.
    Matrix(View, Range<usize>, Format),
    /// These values of a stored vector, as one row of F32.
    Vector(View, Range<usize>),
    /// The table for a context of this length.
    Rope(Rotary, usize),
    /// One row of this value, so many times.
    Constant(f32, usize),
    /// An F32 matrix with rows of this length.
    Values(Arc<[f32]>, usize),
}

impl Content {
    /// The share of `parameter` in the `view` of its holder, and the format that a graph gives it.
    pub(crate) fn of(
        parameter: Parameter,
        view: View,
        checkpoint: &Checkpoint,
        quant: Option<Recipe>,
    ) -> (Self, Format) {
        let (part, first) = parameter.part.holder(checkpoint.spec());
        let shape = parameter.shape(checkpoint.spec());
        let own = first..first + shape[0];
        let &[_, cols] = shape.as_slice() else { return (Self::Vector(view, own), Format::F32) };
        let name = Parameter { part, ..parameter }.gguf_name();
        let format =
            quant.map_or(view.held_format(), |recipe| recipe.format(&name, cols, checkpoint.outline()));
        (Self::Matrix(view, own, format), format)
    }
}

/// Reads the weights of the graph that it was built with, in pieces and from any thread.
#[derive(Clone, Debug)]
pub struct Weights {
    contents: Vec<Content>,
}

impl Weights {
    pub(crate) fn new(contents: Vec<Content>) -> Self {
        Self { contents }
    }

    /// Replaces `bytes` with `rows` of weight number `index` of [`Graph::weights`], in the format that
    /// the graph gives it.
    pub fn read(&self, index: usize, rows: Range<usize>, bytes: &mut Vec<u8>) -> Result<()> {
        match self.contents.get(index) {
            Some(Content::Matrix(view, own, format)) if rows.end <= own.len() => {
                view.read(own.start + rows.start..own.start + rows.end, *format, bytes)
            }
            Some(Content::Vector(view, own)) if rows == (0..1) => view.read(own.clone(), Format::F32, bytes),
            Some(Content::Rope(rotary, context)) if rows.end <= *context => {
                rotary.table(*context, rows, bytes)
            }
            Some(Content::Constant(value, len)) if rows == (0..1) => {
                *bytes = value.to_le_bytes().repeat(*len);
                Ok(())
            }
            Some(Content::Values(values, cols)) if rows.end * cols <= values.len() => {
                *bytes = bytemuck::cast_slice(&values[rows.start * cols..rows.end * cols]).to_vec();
                Ok(())
            }
            _ => Err(Error::internal(
                format!("cannot read weight {index}"),
                format!("it has no rows {rows:?}"),
            )),
        }
    }
}

/// A graph, with what it reads.
pub(crate) struct Bound {
    pub(crate) graph: Graph,
    pub(crate) weights: Weights,
    /// Each tensor of the checkpoint that is read, once, in the graph's order.
    pub(crate) tensors: Vec<(Parameter, View)>,
}

/// Builds the decoder over a checkpoint's tensors.
pub(crate) fn bind(checkpoint: &Checkpoint, context: usize, quant: Option<Recipe>) -> Result<Bound> {
    let mut binder = Binder::new(checkpoint, context, quant);
    let graph = decoder::build(checkpoint.spec(), context, &mut binder)?;
    let graph = checkpoint.adapters.attach(graph, (checkpoint, quant), binder.ids, &mut binder.contents)?;
    Ok(Bound { graph, weights: Weights { contents: binder.contents }, tensors: binder.tensors })
}

/// The decoder without its output matrix, as a graph that is still open, and its last hidden rows. Any
/// adapter must have been merged.
pub(crate) fn bind_body(
    checkpoint: &Checkpoint,
    context: usize,
    quant: Option<Recipe>,
) -> Result<(GraphBuilder, Vec<Content>, Value)> {
    let mut binder = Binder::new(checkpoint, context, quant);
    let (graph, hidden) = decoder::build_body(checkpoint.spec(), context, &mut binder)?;
    Ok((graph, binder.contents, hidden))
}

impl Checkpoint {
    /// The graph of one of its layers alone, whose weights have the names that they have in the whole.
    pub fn build_layer(&self, context: usize, layer: usize) -> Result<Graph> {
        let mut binder = Binder::new(self, context, None);
        decoder::build_layer(self.spec(), context, layer, &mut binder)
    }
}

struct Binder<'a> {
    checkpoint: &'a Checkpoint,
    context: usize,
    quant: Option<Recipe>,
    contents: Vec<Content>,
    tensors: Vec<(Parameter, View)>,
    ids: HashMap<Parameter, WeightId>,
}

impl<'a> Binder<'a> {
    fn new(checkpoint: &'a Checkpoint, context: usize, quant: Option<Recipe>) -> Self {
        Self { checkpoint, context, quant, contents: vec![], tensors: vec![], ids: HashMap::new() }
    }
}

impl Declare for Binder<'_> {
    fn parameter(&mut self, graph: &mut GraphBuilder, parameter: Parameter) -> Result<WeightId> {
        let spec = self.checkpoint.spec();
        let (part, first) = parameter.part.holder(spec);
        let holder = Parameter { part, ..parameter };
        let view = self.checkpoint.view(holder)?;
        if first == 0 {
            self.tensors.push((holder, view.clone()));
        }
        let (content, format) = Content::of(parameter, view, self.checkpoint, self.quant);
        self.contents.push(content);
        let name = parameter.gguf_name();
        let id = match parameter.shape(spec)[..] {
            [rows, cols] => graph.matrix(name.trim_end_matches(".weight"), format, rows, cols),
            ref shape => graph.table(name.trim_end_matches(".weight"), 1, shape[0]),
        };
        id.inspect(|&id| _ = self.ids.insert(parameter, id))
    }

    fn rope_table(&mut self, graph: &mut GraphBuilder, rotary: &Rotary) -> Result<WeightId> {
        self.contents.push(Content::Rope(rotary.clone(), self.context));
        graph.table("rope", self.context, rotary.dims)
    }
}
