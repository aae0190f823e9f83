//! Where the numbers of each weight of a graph come from.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use surefoot_core::{
    Error, ErrorKind, FileTable, Format, Graph, GraphBuilder, Result, Value, WeightId, setting,
};
use surefoot_files::message::{damaged, quoted, unsupported};

use crate::decoder::{Declare, Decoder, ROUTER_GAIN};
use crate::embedding::distances::buckets;
use crate::embedding::spec::NATIVE;
use crate::file_table::FileRows;
use crate::parameter::{Kind, Parameter, Part};
use crate::runs::Runs;
use crate::view::{Edit, View};
use crate::{Checkpoint, NGrams, Recipe, Rotary};

#[derive(Clone, Debug)]
pub(crate) enum Content {
    /// These rows of a stored matrix, in this format.
    Matrix(View, Runs, Format),
    /// These rows of a small stored tensor, end to end in F32, as rows of this length.
    Table(View, Runs, usize),
    /// A whole vector of DeltaNet's decay scales, which no back end expects above zero.
    DecayScales(View),
    /// A small stored matrix, transposed and in F32.
    Transposed(View),
    /// A stored matrix with a row for each bucket of distances and a column for each head, as a table with a row for
    /// each head and a column for each distance.
    Distances(View),
    /// The table for a context of this length, with this delay.
    Rope(Rotary, usize, usize),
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
        let spec = checkpoint.spec();
        if let Some([_, cols]) = parameter.table_shape(spec) {
            let own = if parameter.part.kind().is_some() { Runs::from(0..view.rows) } else { own };
            let content = match parameter.part {
                Part::Convolution => Self::Transposed(view),
                Part::DecayScale => Self::DecayScales(view),
                part if part.kind() == Some(Kind::Taps) => Self::Transposed(view.edited(Edit::Reverse)),
                part if part == ROUTER_GAIN => {
                    Self::Table(view.edited(Edit::Scale((cols as f32).sqrt().recip())), own, cols)
                }
                _ => Self::Table(view, own, cols),
            };
            return (content, Format::F32);
        }
        let cols = parameter.sides(spec).1.unwrap_or(1);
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
            Self::Table(view, own, cols) if parameter.part == Part::OutputNorm => {
                Self::Table(view.edited(Edit::Scale(scale)), own, cols)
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
            Some(Content::Table(view, own, cols)) if rows.end * cols <= own.height() * view.cols => {
                own.read_values(view, rows.start * cols..rows.end * cols, bytes)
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
            Some(Content::Distances(view)) if NATIVE && rows.end <= view.cols => {
                let values = view.values()?;
                let places = rows.flat_map(|head| buckets().map(move |bucket| bucket * view.cols + head));
                *bytes = places.flat_map(|at| values[at].to_le_bytes()).collect();
                Ok(())
            }
            Some(Content::Rope(rotary, context, delay)) if rows.end <= *context => {
                rotary.table(*context, rows, *delay, bytes)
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
    /// matrices take the formats of that recipe as they are read. Reads no more than a few rows of each layer.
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
        let (graph, hidden) = Decoder::new(self.spec(), context, &mut binder).whole()?;
        let graph = if self.keeps_hidden { graph.with_hidden(hidden) } else { graph };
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

    /// The graph of the prediction head that this is the checkpoint of, and the embeddings that it is given.
    #[cfg(not(target_family = "wasm"))]
    pub(crate) fn build_head(
        &self,
        context: usize,
        quant: Option<Recipe>,
        has_halves: bool,
    ) -> Result<(Graph, Weights, FileTable)> {
        let mut binder = Binder::new(self, context, quant);
        let graph = Decoder::new(self.spec(), context, &mut binder).prediction_head(has_halves)?;
        let embeddings = binder.file_table(Parameter::of(Part::TokenEmbedding), None)?;
        Ok((graph, Weights { contents: binder.contents }, embeddings))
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

    fn rope_table(&mut self, graph: &mut GraphBuilder, rotary: &Rotary, delay: usize) -> Result<WeightId> {
        self.contents.push(Content::Rope(rotary.clone(), self.context, delay));
        graph.table(if delay == 0 { "rope" } else { "delayed rope" }, self.context, rotary.dims)
    }

    fn constant(&mut self, graph: &mut GraphBuilder, values: Vec<f32>, cols: usize) -> Result<WeightId> {
        // Graphs of one model find each other's weights by their names.
        let (name, rows) = (format!("{} times {}", values.len(), values[0]), values.len() / cols);
        self.contents.push(Content::Values(values.into(), cols));
        graph.table(&name, rows, cols)
    }

    fn file_table(&mut self, parameter: Parameter, n_grams: Option<&Arc<NGrams>>) -> Result<FileTable> {
        let (view, tokens) = (self.checkpoint.view(parameter)?, self.checkpoint.spec().vocabulary);
        if n_grams.is_none() && view.rows < tokens {
            let why =
                format!("its layers have embeddings for {} tokens, and its adapter has {tokens}", view.rows);
            return Err(unsupported(self.checkpoint.name(), why, "Use an adapter that adds no tokens."));
        }
        Ok(FileTable(Arc::new(FileRows { cols: view.cols, view: Some(view), n_grams: n_grams.cloned() })))
    }

    fn value_scale(&self, layer: usize) -> f32 {
        self.checkpoint.value_scales().get(layer).copied().unwrap_or(1.0)
    }
}
