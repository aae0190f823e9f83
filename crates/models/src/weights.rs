//! Where the numbers of each weight of a graph come from.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use surefoot_core::{Error, ErrorKind, Format, Graph, GraphBuilder, Result, Value, WeightId, setting};
use surefoot_files::message::{damaged, quoted, unsupported};

use crate::decoder::{Declare, Decoder};
use crate::parameter::{Parameter, Part};
use crate::runs::Runs;
use crate::view::{Edit, View};
use crate::{Checkpoint, Recipe, Rotary};

#[derive(Clone, Debug)]
pub(crate) enum Content {
    /// These rows of a stored matrix, in this format.
    Matrix(View, Runs, Format),
    /// These values of a stored vector, as one row of F32.
    Vector(View, Runs),
    /// A whole vector of DeltaNet's decay scales, which no back end expects above zero.
    DecayScales(View),
    /// A small stored matrix, transposed and in F32.
    Transposed(View),
    /// The table for a context of this length.
    Rope(Rotary, usize),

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
        let (holder, own) = checkpoint.holder(parameter);
        let cols = match parameter.shape(checkpoint.spec())[..] {
            _ if parameter.part == Part::Convolution => return (Self::Transposed(view), Format::F32),
            _ if parameter.part == Part::DecayScale => return (Self::DecayScales(view), Format::F32),
            [.., _, cols] => cols,
            _ => return (Self::Vector(view, own), Format::F32),
        };
        let name = if Part::MERGED.contains(&holder.part) { parameter } else { holder }.gguf_name();
        let format = match quant {
            // A coarser format would round the scores, and change which experts are chosen.
            _ if matches!(parameter.part, Part::Router | Part::SharedScore) => Format::F32,
            Some(recipe) => recipe.format(&name, cols, checkpoint.outline()),
            None => view.held_format(),
        };
        (Self::Matrix(view, if parameter.part.is_stack() { own.padded() } else { own }, format), format)
    }

    /// The same for a graph whose logits are multiplied by `scale`. The output matrix has no bias, so it is
    /// exact to scale the norm before it, and that costs no op. Only graphs see it, not exports or adapters.
    pub(crate) fn with_logit_scale(self, parameter: Parameter, scale: f32) -> Self {
        match self {
            Self::Vector(view, own) if parameter.part == Part::OutputNorm => {
                Self::Vector(view.edited(Edit::Scale(scale)), own)
            }
            other => other,
        }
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
            Some(Content::Matrix(view, own, format)) => own.read(view, rows, *format, bytes),
            Some(Content::Vector(view, own)) if rows == (0..1) => {
                own.read(view, 0..own.height(), Format::F32, bytes)
            }
            Some(Content::DecayScales(view)) if rows == (0..1) => {
                if let Some(scale) = view.values()?.into_iter().find(|&scale| scale > 0.0) {
                    let why = format!("{} holds {scale}, where a decay is 0 or less", quoted(view.name()));
                    return Err(damaged(view.tensors[0].file(), why));
                }
                view.read(0..view.rows, Format::F32, bytes)
            }
            Some(Content::Transposed(view)) if rows.end <= view.cols => {
                let values = view.values()?;
                let columns = rows.flat_map(|col| values[col..].iter().step_by(view.cols));
                *bytes = columns.flat_map(|value| value.to_le_bytes()).collect();
                Ok(())
            }
            Some(Content::Rope(rotary, context)) if rows.end <= *context => {
                rotary.table(*context, rows, bytes)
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

impl Checkpoint {
    /// The graph for sequences of up to `context` tokens, and the reader of its weights. With `quant`,
    /// matrices take the formats of that recipe as they are read. Reads no tensor.
    pub fn build(&self, context: usize, quant: Option<Recipe>) -> Result<(Graph, Weights)> {
        let most = self.spec().longest_context();
        if !(1..=most).contains(&context) {
            return Err(Error::new(
                ErrorKind::Usage,
                format!("cannot use a context of {context} tokens"),
                format!("{} was made for at most {most}", self.name()),
                format!("Choose a context of 1 to {most}."),
            ));
        }
        let mut binder = Binder { logit_scale: self.spec().logit_scale, ..Binder::new(self, context, quant) };
        let graph = Decoder::new(self.spec(), context, &mut binder).whole()?;
        let graph = self.adapters.attach(graph, (self, quant), binder.ids, &mut binder.contents)?;
        Ok((graph, Weights { contents: binder.contents }))
    }

    /// The decoder without its output matrix, as a graph that is still open, and its last hidden rows. Any
    /// adapter must have been merged.
    pub(crate) fn build_body(
        &self,
        context: usize,
        quant: Option<Recipe>,
    ) -> Result<(GraphBuilder, Vec<Content>, Value)> {
        let mut binder = Binder::new(self, context, quant);
        let (graph, hidden) = Decoder::new(self.spec(), context, &mut binder).body()?;
        Ok((graph, binder.contents, hidden))
    }

    /// The graph of one of its layers alone, whose weights have the names that they have in the whole.
    pub fn build_layer(&self, context: usize, layer: usize) -> Result<Graph> {
        Decoder::new(self.spec(), context, &mut Binder::new(self, context, None)).one_layer(layer)
    }
}

struct Binder<'a> {
    checkpoint: &'a Checkpoint,
    context: usize,
    quant: Option<Recipe>,
    logit_scale: f32,
    contents: Vec<Content>,
    ids: HashMap<Parameter, WeightId>,
}

impl<'a> Binder<'a> {
    fn new(checkpoint: &'a Checkpoint, context: usize, quant: Option<Recipe>) -> Self {
        Self { checkpoint, context, quant, logit_scale: 1.0, contents: vec![], ids: HashMap::new() }
    }
}

impl Declare for Binder<'_> {
    fn parameter(&mut self, graph: &mut GraphBuilder, parameter: Parameter) -> Result<WeightId> {
        let spec = self.checkpoint.spec();
        let view = self.checkpoint.view(self.checkpoint.holder(parameter).0)?;
        let (content, format) = Content::of(parameter, view, self.checkpoint, self.quant);
        // The decoder declares a layer's gates just before its ups.
        if let (Part::ExpertUp, Some(&Content::Matrix(_, _, gates))) = (parameter.part, self.contents.last())
            && gates != format
        {
            let why = format!(
                "{} is {format} and its gates are {gates}, and experts need one format for both",
                parameter.gguf_name()
            );
            let fix = format!("Use another file of this model, or name a format with {}.", setting("quant"));
            return Err(unsupported(self.checkpoint.name(), why, fix));
        }
        self.contents.push(content.with_logit_scale(parameter, self.logit_scale));
        parameter.declare(spec, graph, format).inspect(|&id| _ = self.ids.insert(parameter, id))
    }

    fn rope_table(&mut self, graph: &mut GraphBuilder, rotary: &Rotary) -> Result<WeightId> {
        self.contents.push(Content::Rope(rotary.clone(), self.context));
        graph.table("rope", self.context, rotary.dims)
    }
}
