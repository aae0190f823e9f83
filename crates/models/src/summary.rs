//! What a model is, in the few figures that lists of models give.

use std::collections::BTreeMap;
use std::time::SystemTime;

use surefoot_core::{Result, Role, WeightInfo};
use surefoot_files::Location;

use crate::catalog::{encoder_family, offline_base};
use crate::{Checkpoint, Embedding, Recipe, Task};

/// A model as its headers describe it.
#[derive(Clone, Debug)]
pub struct Summary {
    /// Such as `llama` or `bert`.
    pub family: String,
    /// Otherwise its weights are safetensors.
    pub is_gguf: bool,
    /// When its file or its folder was last changed.
    pub modified: SystemTime,
    /// The numbers in its matrices.
    pub parameters: u64,
    /// The format that most of those are held in.
    pub format: &'static str,
    /// Of all its weights.
    pub bytes: u64,
    /// The tokens that it takes unless it is told otherwise.
    pub context: usize,
    /// The values in a token's hidden state, or in a text's vector.
    pub width: usize,
}

impl Summary {
    /// Of the model at `location`, as it would be after `quant`. Nothing is downloaded.
    pub fn read(location: &Location, quant: Option<Recipe>) -> Result<Self> {
        let base = offline_base(location)?;
        let model = base.as_ref().unwrap_or(location);
        // The tables of positions grow with the context and are not weights to a user, so it is 1 here.
        let (family, graph, context, width) = if Task::of(location)? == Task::Generate {
            let checkpoint = Checkpoint::open_headers(model)?;
            let (graph, spec) = (checkpoint.build(1, quant)?.0, checkpoint.spec());
            (checkpoint.family().name.to_owned(), graph, spec.default_context(), spec.hidden)
        } else {
            let encoder = Embedding::open_headers(location, base.clone())?;
            let (graph, conventions) = (encoder.build(1, quant)?.0, encoder.conventions());
            let width = graph.shape(graph.output()).width.min(conventions.dimensions.unwrap_or(usize::MAX));
            (encoder_family(model)?, graph, conventions.max_tokens, width)
        };
        let mut counts = BTreeMap::<_, u64>::new();
        for matrix in graph.weights().iter().filter(|weight| weight.role == Role::Matrix) {
            let count = counts.entry(matrix.format.name()).or_default();
            *count = count.saturating_add((matrix.rows as u64).saturating_mul(matrix.cols as u64));
        }
        Ok(Self {
            family,
            is_gguf: matches!(model, Location::Gguf(_)),
            modified: location
                .path()
                .metadata()
                .and_then(|it| it.modified())
                .unwrap_or(SystemTime::UNIX_EPOCH),
            parameters: counts.values().copied().fold(0, u64::saturating_add),
            format: counts.iter().max_by_key(|&(_, count)| count).map_or("", |(name, _)| name),
            bytes: graph.weights().iter().map(WeightInfo::bytes).fold(0, u64::saturating_add),
            context,
            width,
        })
    }
}
