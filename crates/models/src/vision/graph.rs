//! The one vision encoder: a [`VisionSpec`] becomes an unfused graph.
//!
//! A step is one tile, and wants a row for each of its tokens. The graph starts with an exchange that receives
//! [`Patches`](super::Patches). At a second one the host hands the patches' last rows straight back, as the tokens' wider rows.

use std::collections::{BTreeMap, BTreeSet};

use surefoot_core::{
    Activation, Columns, Expression, Format, Graph, GraphBuilder, Index, NormKind, Pairing, Projection,
    Result, Rows, Shape, Value, WeightId,
};
use surefoot_files::StoredTensor;
use surefoot_files::message::{damaged, quoted, unsupported};

use super::spec::{Block, PatchOrder, Positions, Projector, VisionSpec};
use crate::runs::Runs;
use crate::spec::inverse_root;
use crate::view::{MISMATCH, View};
use crate::weights::{Content, Weights};

pub(super) const PATCH: &str = "v.patch_embd";
pub(super) const POSITIONS: &str = "v.position_embd.weight";

/// A tower's tensors, by the names that they have in an `mmproj` file.
#[derive(Clone, Debug)]
pub(super) struct Tensors {
    /// For messages.
    pub file: String,
    pub by_name: BTreeMap<String, StoredTensor>,
}

impl Tensors {
    pub fn has(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    pub fn get(&self, name: &str) -> Result<&StoredTensor> {
        let missing =
            || unsupported(&self.file, format!("its vision tower has nothing for {name}"), MISMATCH);
        self.by_name.get(name).ok_or_else(missing)
    }

    /// One of a tensor's sides; 0 if it has too few.
    pub fn side(&self, name: &str, axis: usize) -> Result<usize> {
        Ok(self.get(name)?.shape().get(axis).copied().unwrap_or(0))
    }

    pub fn head_dim(&self, spec: &VisionSpec) -> Result<usize> {
        let width = self.side("v.blk.0.attn_out.weight", 1)?;
        match width > 0 && width.is_multiple_of(spec.heads * if spec.rope.is_some() { 4 } else { 1 }) {
            true => Ok(width / spec.heads),
            false => Err(damaged(&self.file, format!("{width} values do not make {} heads", spec.heads))),
        }
    }
}

struct Encoder<'a> {
    spec: &'a VisionSpec,
    tensors: &'a Tensors,
    head_dim: usize,
    /// What the matrices become, unless they stay as they are stored.
    format: Option<Format>,
    graph: GraphBuilder,
    contents: Vec<Content>,
    used: BTreeSet<String>,
}

/// Refuses a tensor that it has no use for, since that means other arithmetic.
pub(super) fn build(
    spec: &VisionSpec,
    tensors: &Tensors,
    format: Option<Format>,
) -> Result<(Graph, Weights)> {
    let (graph, contents, used) = Default::default();
    let mut encoder =
        Encoder { spec, tensors, head_dim: tensors.head_dim(spec)?, format, graph, contents, used };
    let output = encoder.forward()?;
    if let Some((_, tensor)) = tensors.by_name.iter().find(|(name, _)| !encoder.used.contains(*name)) {
        let why =
            format!("its vision tower has the tensor {}, whose use is not known", quoted(tensor.name()));
        return Err(unsupported(&tensors.file, why, MISMATCH));
    }
    Ok((encoder.graph.finish(output)?, Weights::new(encoder.contents)))
}

impl<'a> Encoder<'a> {
    fn forward(&mut self) -> Result<Value> {
        let spec = self.spec;
        let blends = if let Positions::Stretched(side) = spec.positions { Some(2 * side) } else { None };
        let widths = [Some(3 * spec.patch.pow(2)), spec.rope.map(|_| self.head_dim), blends];
        let shapes = widths.into_iter().flatten().map(|width| Shape { rows: Rows::Tokens, width });
        let inputs = self.graph.exchange(&[], &Vec::from_iter(shapes));
        let mut x = self.embed_patches(inputs[0])?;
        x = self.add_positions(x, inputs[inputs.len() - 1])?;
        for layer in 0..spec.layers {
            let name = |part: &str| format!("v.blk.{layer}.{part}");
            let input = self.norm(x, &name("ln1"))?;
            let update = self.attention(input, spec.rope.map(|_| inputs[1]), &name)?;
            x = self.residual(x, update, &name("attn_post_norm"))?;
            let input = self.norm(x, &name("ln2"))?;
            let update = self.feed_forward(input, &name)?;
            x = self.residual(x, update, &name("ffn_post_norm"))?;
        }
        if spec.block == Block::Plain {
            x = self.norm(x, "v.post_ln")?;
        }
        let width = self.width(x) * spec.merge.pow(2);
        let merged = self.graph.exchange(&[x], &[Shape { rows: Rows::Outputs, width }])[0];
        self.project(merged)
    }

    fn embed_patches(&mut self, pixels: Value) -> Result<Value> {
        let (side, name) = (self.spec.patch, format!("{PATCH}.weight"));
        let (rows, cols, second) = (self.tensors.side(&name, 0)?, self.width(pixels), format!("{name}.1"));
        let mut frames = vec![];
        match self.spec.patch_order {
            PatchOrder::Pixels => frames.push(self.matrix(&name, [rows, cols])?),
            PatchOrder::TwoFrames if !self.tensors.has(&second) => {
                let planes =
                    View::column(self.tensor(&name)?, &[rows, 3, 2, side, side])?.in_rows_of(side * side);
                for frame in 0..2 {
                    self.contents.push(Content::Table(
                        planes.clone(),
                        Runs::new(frame, 3 * rows, 1, 2),
                        cols,
                    ));
                    frames.push(self.graph.matrix(&name, Format::F32, rows, cols)?);
                }
            }
            order => {
                for name in [&name].into_iter().chain((order == PatchOrder::TwoFrames).then_some(&second)) {
                    let view = View::column(self.tensor(name)?, &[rows, 3, side, side])?.in_rows_of(cols);
                    frames.push(self.declare(name, view, None)?);
                }
            }
        }
        let bias = self.bias(PATCH, rows, Runs::from(0..rows))?;
        let first = self.graph.linear(pixels, Projection { weight: frames[0], bias })?;
        frames[1..].iter().try_fold(first, |sum, &weight| {
            let more = self.graph.linear(pixels, Projection { weight, bias: None })?;
            self.graph.add(sum, more)
        })
    }

    fn add_positions(&mut self, x: Value, blends: Value) -> Result<Value> {
        let (tensor, width) = (self.tensor(POSITIONS)?, self.width(x));
        let positions = match self.spec.positions {
            Positions::Fixed => {
                let rows =
                    self.spec.processor.resizing.tile_tokens(self.spec.token_side()) * self.spec.merge.pow(2);
                let table = self.matrix(POSITIONS, [rows, width])?;
                self.graph.embed(table, Index::Token, 1.0)?
            }
            Positions::Axes(rows) => {
                let table = self.declare(POSITIONS, View::new(tensor, &[2, rows, width])?, None)?;
                let [across, down] =
                    [Index::Token, Index::Segment].map(|it| self.graph.embed(table, it, 1.0));
                self.graph.add(across?, down?)?
            }
            Positions::Stretched(side) => {
                let weight = self.declare(POSITIONS, View::transposed(tensor, width, side * side)?, None)?;
                let across = Expression::Columns(blends, Columns::tiled(0, side));
                let down = Expression::Columns(blends, Columns { first: side, repeat: side, period: side });
                let shares = self.graph.map_to(side * side, across * down)?;
                self.graph.linear(shares, Projection { weight, bias: None })?
            }
        };
        self.graph.add(x, positions)
    }

    fn attention(&mut self, x: Value, angles: Option<Value>, name: &dyn Fn(&str) -> String) -> Result<Value> {
        let (joined, head_dim, mut heads) = (name("attn_qkv"), self.head_dim, [x; 3]);
        for (third, part) in ["attn_q", "attn_k", "attn_v"].into_iter().enumerate() {
            heads[third] = match self.tensors.has(&format!("{joined}.weight")) {
                true => self.part_of_linear(x, &joined, [third, 3])?,
                false => self.clipped_linear(x, &name(part))?,
            };
        }
        let is_gemma = self.spec.block != Block::Plain;
        if is_gemma {
            heads[0] = self.norm_of_runs(heads[0], &name("attn_q_norm"), head_dim)?;
            heads[1] = self.norm_of_runs(heads[1], &name("attn_k_norm"), head_dim)?;
            heads[2] = self.bare_norm(heads[2], head_dim)?;
        }
        if let Some((angles, rope)) = angles.zip(self.spec.rope) {
            let dims = if rope.has_separate_halves { head_dim / 2 } else { head_dim };
            for value in &mut heads[..2] {
                *value = self.graph.rotate(*value, angles, dims, dims, Pairing::Halves)?;
            }
        }
        let scale = if is_gemma { 1.0 } else { inverse_root(head_dim as f64) };
        let mixed = self.graph.full_attention(heads, head_dim, scale)?;
        self.clipped_linear(mixed, &name("attn_out"))
    }

    fn feed_forward(&mut self, x: Value, name: &dyn Fn(&str) -> String) -> Result<Value> {
        let first = self
            .clipped_linear(x, &name(if self.spec.block == Block::Plain { "ffn_up" } else { "ffn_gate" }))?;
        let mut hidden = self.graph.activation(first, self.spec.activation);
        if self.spec.block != Block::Plain {
            let up = self.clipped_linear(x, &name("ffn_up"))?;
            hidden = self.graph.multiply(hidden, up)?;
        }
        self.clipped_linear(hidden, &name("ffn_down"))
    }

    fn residual(&mut self, x: Value, update: Value, norm: &str) -> Result<Value> {
        let update = if self.spec.block == Block::Plain { update } else { self.norm(update, norm)? };
        self.graph.add(x, update)
    }

    fn project(&mut self, merged: Value) -> Result<Value> {
        let patches = self.spec.merge.pow(2);
        let width = self.width(merged) / patches;
        let patch = |at: usize| Expression::Columns(merged, Columns::tiled(at * width, width));
        let mean = (1..patches).fold(patch(0), |sum, at| sum + patch(at)) * (patches as f32).recip();
        let (x, weight) = match self.spec.projector {
            Projector::Linear => (merged, self.matrix_for(merged, "mm.model.fc.weight")?),
            Projector::TwoLayers => {
                let hidden = self.part_of_linear(merged, "mm.0", [0, 1])?;
                let hidden = self.graph.activation(hidden, Activation::GeluErf);
                return self.part_of_linear(hidden, "mm.2", [0, 1]);
            }
            Projector::NormedMean { gains_less_one } => {
                let (gains, name) = ("mm.soft_emb_norm.weight", "mm.input_projection.weight");
                let view = View::new(self.tensor(gains)?, &[width])?;
                let view = if gains_less_one { view.restored(|gain| gain + 1.0) } else { view };
                let (mean, gain) =
                    (self.graph.map_to(width, mean)?, self.table(gains, view, Runs::from(0..width))?);
                let matrix = View::transposed(self.tensor(name)?, self.tensors.side(name, 1)?, width)?;
                (self.rms_norm(mean, gain)?, self.declare(name, matrix, None)?)
            }
            Projector::ScaledMean { is_standardized } => {
                let mut x = self.graph.map_to(width, mean * (width as f32).sqrt())?;
                if is_standardized {
                    let [bias, scale] = ["v.std_bias", "v.std_scale"].map(|name| self.operand(name, width));
                    x = self.graph.map((Expression::from(x) - bias?) * scale?)?;
                }
                (self.bare_norm(x, width)?, self.matrix_for(x, "mm.input_projection.weight")?)
            }
        };
        self.graph.linear(x, Projection { weight, bias: None })
    }

    fn clipped_linear(&mut self, x: Value, name: &str) -> Result<Value> {
        let input = self.clip(x, &format!("{name}.input"))?;
        let output = self.part_of_linear(input, name, [0, 1])?;
        self.clip(output, &format!("{name}.output"))
    }

    fn clip(&mut self, x: Value, name: &str) -> Result<Value> {
        if self.spec.block != (Block::Gemma { is_clipped: true }) {
            return Ok(x);
        }
        let [least, most] = ["min", "max"].map(|end| self.operand(&format!("{name}_{end}"), 1));
        self.graph.map(Expression::from(x).max(least?).min(most?))
    }

    /// Through one of so many equal `parts` of a module's rows.
    fn part_of_linear(&mut self, x: Value, module: &str, [part, parts]: [usize; 2]) -> Result<Value> {
        let name = format!("{module}.weight");
        let each = self.tensors.side(&name, 0)? / parts;
        let own = Runs::from(part * each..(part + 1) * each);
        let view = View::new(self.tensor(&name)?, &[each * parts, self.width(x)])?;
        let (weight, bias) = (self.declare(&name, view, Some(own))?, self.bias(module, each * parts, own)?);
        self.graph.linear(x, Projection { weight, bias })
    }

    fn norm(&mut self, x: Value, module: &str) -> Result<Value> {
        self.norm_of_runs(x, module, self.width(x))
    }

    fn norm_of_runs(&mut self, x: Value, module: &str, len: usize) -> Result<Value> {
        let gain = self.vector(&format!("{module}.weight"), len, Runs::from(0..len))?;
        let (kind, epsilon) = (self.spec.norm.kind, self.spec.norm.epsilon);
        let bias = self.bias(module, len, Runs::from(0..len))?;
        self.graph.norm(x, surefoot_core::Norm { kind, gain, bias, epsilon })
    }

    fn bare_norm(&mut self, x: Value, len: usize) -> Result<Value> {
        self.contents.push(Content::Values(vec![1.0; len].into(), len));
        let gain = self.graph.table("ones", 1, len)?;
        self.rms_norm(x, gain)
    }

    fn rms_norm(&mut self, x: Value, gain: WeightId) -> Result<Value> {
        let epsilon = self.spec.norm.epsilon;
        self.graph.norm(x, surefoot_core::Norm { kind: NormKind::Rms, gain, bias: None, epsilon })
    }

    fn width(&self, x: Value) -> usize {
        self.graph.shape(x).width
    }

    fn tensor(&mut self, name: &str) -> Result<&'a StoredTensor> {
        self.used.insert(name.to_owned());
        self.tensors.get(name)
    }

    fn matrix(&mut self, name: &str, shape: [usize; 2]) -> Result<WeightId> {
        let view = View::new(self.tensor(name)?, &shape)?;
        self.declare(name, view, None)
    }

    fn matrix_for(&mut self, x: Value, name: &str) -> Result<WeightId> {
        self.matrix(name, [self.tensors.side(name, 0)?, self.width(x)])
    }

    /// A matrix of `own` rows of the `view`, or of all.
    fn declare(&mut self, name: &str, view: View, own: Option<Runs>) -> Result<WeightId> {
        let (own, cols) = (own.unwrap_or(Runs::from(0..view.rows)), view.cols);
        let format = self.format.unwrap_or(view.format);
        self.contents.push(Content::Matrix(view, own, format));
        self.graph.matrix(name, format, own.height(), cols)
    }

    fn bias(&mut self, module: &str, len: usize, own: Runs) -> Result<Option<WeightId>> {
        (self.spec.block == Block::Plain)
            .then(|| self.vector(&format!("{module}.bias"), len, own))
            .transpose()
    }

    fn operand(&mut self, name: &str, len: usize) -> Result<Expression> {
        Ok(Expression::Table(self.vector(name, len, Runs::from(0..len))?, Columns::tiled(0, len)))
    }

    fn vector(&mut self, name: &str, len: usize, own: Runs) -> Result<WeightId> {
        let view = View::new(self.tensor(name)?, &[len])?;
        self.table(name, view, own)
    }

    fn table(&mut self, name: &str, view: View, own: Runs) -> Result<WeightId> {
        self.contents.push(Content::Table(view, own, own.height()));
        self.graph.table(name, 1, own.height())
    }
}
