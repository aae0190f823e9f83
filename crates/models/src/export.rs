//! A checkpoint as a GGUF file should hold it: llama.cpp's keys, names and order of rows.

use std::ops::Range;

use surefoot_core::{Error, Format, HeadOrder, Problem, Result};
use surefoot_files::gguf::Metadata;

use crate::gguf_keys::ARCHITECTURE;
use crate::gguf_keys::write::Stated;
use crate::order::{ValueHeads, halves_row};
use crate::runs::Runs;
use crate::view::View;
use crate::{Checkpoint, Outline};

/// All of a GGUF file but its tokenizer and its formats.
#[derive(Clone, Debug)]
pub struct Export {
    /// The architecture's keys, and any others of a GGUF source that do not describe its layout.
    pub metadata: Metadata,
    /// Every tensor that the model uses.
    pub tensors: Vec<ExportedTensor>,
    /// For choosing formats.
    pub outline: Outline,
    /// Where llama.cpp will compute something else from the file.
    pub warnings: Vec<Problem>,
}

/// One tensor of an [`Export`].
#[derive(Clone, Debug)]
pub struct ExportedTensor {
    /// Such as `blk.3.attn_q.weight`.
    pub name: String,
    /// `[rows, cols]`, `[experts, rows, cols]`, or `[len]` for a vector.
    pub shape: Vec<usize>,
    /// Whether it belongs in F32 whatever the recipe.
    pub is_table: bool,
    numbers: Numbers,
}

#[derive(Clone, Debug)]
enum Numbers {
    Stored(View, Runs),
    /// One whose view may have other rows than it has.
    Table(View, Runs),
    /// With grouped value heads among its rows, which are to be tiled.
    TiledRows(View, Runs, ValueHeads),
    /// The same among its columns.
    TiledColumns(View, ValueHeads),
    /// Heads of this many rows, whose two halves are to be interleaved.
    Interleaved(View, usize),
    Computed(Vec<f32>),
}

impl ExportedTensor {
    /// The rows of a matrix or a vector from `first` on.
    #[cfg(not(target_family = "wasm"))]
    pub(crate) fn stored(name: String, view: &View, first: usize, is_table: bool) -> Self {
        let shape = [view.rows - first].into_iter().chain((view.cols > 1).then_some(view.cols)).collect();
        Self { name, shape, is_table, numbers: Numbers::Stored(view.clone(), Runs::from(first..view.rows)) }
    }

    /// Values that no tensor of the source holds.
    pub(crate) fn computed(name: String, shape: Vec<usize>, values: Vec<f32>) -> Self {
        Self { name, shape, is_table: true, numbers: Numbers::Computed(values) }
    }

    /// The format that the source holds it in.
    pub fn stored_format(&self) -> Format {
        match &self.numbers {
            Numbers::Stored(view, _)
            | Numbers::Table(view, _)
            | Numbers::TiledRows(view, ..)
            | Numbers::TiledColumns(view, _)
            | Numbers::Interleaved(view, _) => view.format,
            Numbers::Computed(_) => Format::F32,
        }
    }

    /// The values in one of its rows, unless it is a vector.
    pub fn cols(&self) -> Option<usize> {
        self.shape[1..].last().copied()
    }

    /// How many rows it has. Those of a vector are its values, and those of experts follow each other.
    pub fn rows(&self) -> usize {
        self.shape[..(self.shape.len() - 1).max(1)].iter().product()
    }

    /// Replaces `bytes` with `rows` in `format`.
    pub fn read(&self, rows: Range<usize>, format: Format, bytes: &mut Vec<u8>) -> Result<()> {
        if rows.start > rows.end || rows.end > self.rows() {
            return Err(Error::internal(
                format!("cannot read {}", self.name),
                format!("it has no rows {rows:?}"),
            ));
        }
        match &self.numbers {
            Numbers::Stored(view, runs) => runs.read(view, rows, format, bytes),
            Numbers::Table(view, runs) => {
                let cols = self.cols().unwrap_or(1);
                runs.read_values(view, rows.start * cols..rows.end * cols, bytes)
            }
            Numbers::TiledRows(view, runs, heads) => {
                let (sources, mut piece) = (Vec::from_iter(rows.map(|row| heads.grouped(row))), vec![]);
                bytes.clear();
                for run in sources.chunk_by(|row, next| row + 1 == *next) {
                    runs.read(view, run[0]..run[0] + run.len(), format, &mut piece)?;
                    bytes.extend_from_slice(&piece);
                }
                Ok(())
            }
            Numbers::TiledColumns(view, heads) => {
                let mut values = vec![0.0; rows.len() * view.cols];
                view.read_into(rows, Format::F32, bytemuck::cast_slice_mut(&mut values))?;
                bytes.resize(format.bytes(values.len()).unwrap_or(0), 0);
                format.encode(&heads.tile_columns::<Vec<_>>(&values), bytes)
            }
            &Numbers::Interleaved(ref view, head_dim) => {
                let heads = rows.start / head_dim * head_dim..rows.end.next_multiple_of(head_dim);
                let mut whole = vec![];
                view.read(heads.clone(), format, &mut whole)?;
                let row_bytes = whole.len() / heads.len().max(1);
                bytes.clear();
                for row in rows.map(|row| row - heads.start) {
                    bytes.extend_from_slice(&whole[halves_row(row, head_dim) * row_bytes..][..row_bytes]);
                }
                Ok(())
            }
            Numbers::Computed(values) => {
                let cols = self.cols().unwrap_or(1);
                bytes.resize(format.bytes(rows.len() * cols).unwrap_or(0), 0);
                format.encode(&values[rows.start * cols..rows.end * cols], bytes)
            }
        }
    }
}

impl Checkpoint {
    /// What a GGUF file of this model holds, with its adapter merged. Reads no matrix.
    pub fn export(&self) -> Result<Export> {
        let merged = self.clone().merged()?;
        let (family, spec) = (self.family(), merged.spec());
        let mut export = family.state(spec, self.name())?.into_export(merged.outline());
        self.metadata().map_or(Ok(()), |source| carry_keys(source, &mut export.metadata))?;
        let stored = merged.parted_tensors()?.into_iter().map(|(parameter, view, runs)| {
            let is_table = parameter.table_shape(spec).is_some();
            let turned = parameter.turned_in(spec).filter(|it| it.pairing != family.gguf_pairing);
            let numbers = match (turned, ValueHeads::of(parameter, spec, HeadOrder::Grouped)) {
                (Some(attention), _) => Numbers::Interleaved(view, attention.head_dim),
                (_, [Some(heads), _]) => Numbers::TiledRows(view, runs, heads),
                (_, [_, Some(heads)]) => Numbers::TiledColumns(view, heads),
                _ if is_table && parameter.part.kind().is_some() => {
                    Numbers::Table(view.clone(), Runs::from(0..view.rows))
                }
                _ if is_table && parameter.part.is_stack() => Numbers::Table(view, runs),
                _ => Numbers::Stored(view, runs),
            };
            ExportedTensor {
                name: family.layout.gguf_name(parameter),
                shape: parameter.shape(spec),
                is_table,
                numbers,
            }
        });
        export.tensors.extend(stored);
        Ok(export)
    }
}

impl Stated {
    /// An export that has none of the source's tensors yet.
    pub(crate) fn into_export(self, outline: Outline) -> Export {
        let Self { architecture, metadata, tensors, ours_alone } = self;
        let computed =
            |(name, values): (_, Vec<_>)| ExportedTensor::computed(name, vec![values.len()], values);
        let warnings =
            ours_alone.into_iter().map(|key| inexact(format!("it does not read {architecture}.{key}")));
        Export {
            metadata,
            tensors: tensors.into_iter().map(computed).collect(),
            outline,
            warnings: warnings.collect(),
        }
    }
}

/// The warning for a file from which llama.cpp will compute something else.
pub(crate) fn inexact(why: impl Into<String>) -> Problem {
    let fix = "Surefoot does, and runs the file as it runs the original.";
    Problem::new("llama.cpp will not compute this model exactly", why, fix)
}

/// Adds those keys of a GGUF `source` that do not describe its layout.
pub(crate) fn carry_keys(source: &Metadata, metadata: &mut Metadata) -> Result<()> {
    let architecture = source.string(ARCHITECTURE)?.unwrap_or(ARCHITECTURE);
    let replaced = [architecture, ARCHITECTURE, "split.", "general.alignment"];
    for (key, value) in source.iter().filter(|(key, _)| !replaced.iter().any(|start| key.starts_with(start)))
    {
        metadata.insert(key, value.clone());
    }
    Ok(())
}
