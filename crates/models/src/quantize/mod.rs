//! Writes a model as one GGUF file in the formats of a [`Recipe`], a piece at a time.

mod destination;
mod ordered;
mod text_keys;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::Path;

use surefoot_core::{Error, ErrorKind, Format, Problem, Result};
use surefoot_files::gguf::Value;
use surefoot_files::gguf::writer::{self, Entry};
use surefoot_files::tensor::Extent;
use surefoot_files::{Fetch, Location, Need};

pub use self::destination::check_destination;
use crate::adapter::Saved;
use crate::{
    Adapter, Adapters, Checkpoint, Embedding, Export, ExportedTensor, Files, Recipe, Task, base_model,
    two_adapters,
};

/// Values that a thread converts at a time: a few milliseconds of work, and at most 4 MB.
const PIECE_VALUES: usize = 1 << 20;

/// The revision of GGML's block layouts.
const QUANTIZATION_VERSION: u32 = 2;

/// A GGUF file that is laid out and checked, and yet to be written.
#[derive(Debug)]
pub struct Quantization {
    header: Vec<u8>,
    entries: Vec<Entry>,
    sources: Vec<ExportedTensor>,
    warnings: Vec<Problem>,
}

/// How much of a file is in one format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Share {
    /// How many tensors.
    pub tensors: usize,
    /// Their size.
    pub bytes: u64,
}

impl Quantization {
    /// Refuses, by its `headers`, a model that cannot be read.
    pub fn check(headers: &Location) -> Result<()> {
        match Task::of(headers)? {
            Task::Generate => Checkpoint::open_headers(headers).map(drop),
            _ => Embedding::open_headers(headers, None).map(drop),
        }
    }

    /// Reads the model's headers and its tokenizer, and chooses each tensor's format. The adapter in the
    /// folder `lora` is merged in, or else the model's own.
    pub fn new(location: &Location, recipe: Recipe, lora: Option<&Path>) -> Result<Self> {
        let base = base_model(location, &Fetch::new(Need::Everything))?;
        if base.is_some() && lora.is_some() {
            return Err(two_adapters(location));
        }
        let export = match (Task::of(location)?, base) {
            (Task::Generate, Some(base)) => generator(&base, Some(location.folder()))?,
            (Task::Generate, None) => generator(location, lora)?,
            (_, base) => {
                let (files, adapter) = (Files::Disk(location.clone()), lora.map(Saved::open).transpose()?);
                Embedding::read(files, base, adapter, None, Extent::Whole)?.export()?
            }
        };
        let (mut metadata, mut warnings) = (export.metadata, export.warnings);
        metadata.insert("general.file_type", recipe.file_type());
        metadata.insert("general.quantization_version", QUANTIZATION_VERSION);

        let entry = |tensor: &ExportedTensor| Entry {
            name: tensor.name.clone(),
            shape: tensor.shape.clone(),
            format: tensor
                .cols()
                .filter(|_| !tensor.is_table)
                .map_or(Format::F32, |cols| recipe.format(&tensor.name, cols, export.outline)),
        };
        let entries: Vec<_> = export.tensors.iter().map(entry).collect();
        let pairs = || entries.iter().zip(&export.tensors);
        let narrow = |entry: &&Entry| {
            entry.format != Format::F32 && entry.format != recipe.format(&entry.name, 256, export.outline)
        };
        warnings.extend(widened(recipe, entries.iter().filter(narrow).count()));
        let again = pairs()
            .filter(|(to, from)| !from.stored_format().is_float() && from.stored_format() != to.format);
        warnings.extend(requantized(again.count()));
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));

        // These describe how the source was quantized.
        let keys: Vec<(&str, &Value)> =
            metadata.iter().filter(|(key, _)| !key.starts_with("quantize.")).collect();
        Ok(Self { header: writer::header(&keys, &entries), entries, sources: export.tensors, warnings })
    }

    /// The size of the file.
    pub fn bytes(&self) -> u64 {
        self.header.len() as u64
            + self.entries.iter().map(|entry| entry.bytes() + entry.padding()).sum::<u64>()
    }

    /// The formats in the file.
    pub fn formats(&self) -> BTreeMap<Format, Share> {
        let mut shares = BTreeMap::<_, Share>::new();
        for entry in &self.entries {
            let share = shares.entry(entry.format).or_default();
            share.tensors += 1;
            share.bytes += entry.bytes();
        }
        shares
    }

    /// Where the file is not quite what its recipe or its source suggests. These were also logged.
    pub fn warnings(&self) -> &[Problem] {
        &self.warnings
    }

    /// Hands the file to `sink` in pieces, in order, on this thread. The bytes do not depend on `threads`.
    ///
    /// The sink sees the progress, and cancels by returning an error, which comes back from here.
    pub fn write(&self, threads: NonZeroUsize, mut sink: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        sink(&self.header)?;
        let pieces = self.entries.iter().zip(&self.sources).flat_map(|(entry, source)| {
            // A power of two, so that pieces hold whole heads where rows are reordered within heads.
            let (rows, step) =
                (source.rows(), 1 << (PIECE_VALUES / source.cols().unwrap_or(1)).max(1).ilog2());
            (0..rows).step_by(step).map(move |first| (entry, source, first..rows.min(first + step)))
        });
        ordered::map(
            pieces,
            threads,
            |(entry, source, rows)| piece(entry, source, rows),
            |bytes| sink(&bytes),
        )
    }
}

/// A model that generates, with the adapter in the folder `lora` merged.
fn generator(location: &Location, lora: Option<&Path>) -> Result<Export> {
    let checkpoint = Checkpoint::open(location)?;
    let adapter = lora.map(|folder| Adapter::open(folder, &checkpoint)).transpose()?;
    let checkpoint = checkpoint.with_adapters(adapter.map_or(Adapters::None, Adapters::Always));
    let mut export = checkpoint.export()?;
    export.warnings.extend(text_keys::add(&checkpoint, location, lora, &mut export.metadata)?);
    #[cfg(all(feature = "images", not(target_family = "wasm")))]
    if !matches!(location, Location::Gguf(_)) && checkpoint.tower(location).is_ok_and(|it| it.is_some()) {
        let fix =
            "Put an mmproj file of this model beside it, such as llama.cpp's converter writes with --mmproj.";
        export.warnings.push(Problem::new(
            "the file will see no images",
            "it does not hold the vision tower",
            fix,
        ));
    }
    Ok(export)
}

fn piece(entry: &Entry, source: &ExportedTensor, rows: Range<usize>) -> Result<Vec<u8>> {
    let mut bytes = vec![];
    let read = source.read(rows.clone(), entry.format, &mut bytes).and_then(|()| {
        // The encoders check what they convert, but nothing has looked at what was only copied.
        if source.stored_format() == entry.format { check_finite(entry.format, &bytes) } else { Ok(()) }
    });
    read.map_err(|error| {
        let problem = error.problem();
        let why = format!("{} ({})", problem.what(), problem.why());
        Error::new(error.kind(), format!("cannot convert {}", entry.name), why, problem.fix())
    })?;
    if rows.end == source.rows() {
        bytes.resize(bytes.len() + entry.padding() as usize, 0);
    }
    Ok(bytes)
}

fn check_finite(format: Format, bytes: &[u8]) -> Result<()> {
    let mut values = [0.0; 4096];
    for blocks in bytes.chunks(values.len() / format.block_len() * format.block_bytes()) {
        let values = &mut values[..blocks.len() / format.block_bytes() * format.block_len()];
        format.decode(blocks, values)?;
        if let Some(value) = values.iter().find(|value| !value.is_finite()) {
            let fix = "The weights are damaged: download or export them again.";
            return Err(Error::new(ErrorKind::Model, format!("it holds {value}"), "that is not finite", fix));
        }
    }
    Ok(())
}

fn widened(recipe: Recipe, matrices: usize) -> Option<Problem> {
    (matrices > 0).then(|| {
        Problem::new(
            format!("{matrices} of the matrices take more bits than is usual for {recipe}"),
            "their rows are not whole blocks of its formats",
            "The file is larger for it, and no less accurate; llama-quantize does the same.",
        )
    })
}

fn requantized(matrices: usize) -> Option<Problem> {
    (matrices > 0).then(|| {
        Problem::new(
            "the file will be less accurate than its format allows",
            format!("{matrices} of the matrices are already quantized, and their errors stay"),
            "Quantize the original safetensors, or an F16 or BF16 file, instead.",
        )
    })
}
