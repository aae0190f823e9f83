//! Finds the prediction head that a model was published with: in its own file, or in a GGUF file `mtp-*` beside it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use surefoot_core::{FileTable, Graph, Result};
use surefoot_files::gguf::Gguf;
use surefoot_files::location::{file_name, files_in, has_gguf_extension};
use surefoot_files::{Location, StoredTensor, scaled};

use super::{Checkpoint, by_name};
use crate::origin::Origin;
use crate::parameter::{Parameter, Part};
use crate::{Layer, Mixer, Recipe, Spec, Weights};

/// The GGUF architectures whose heads are known.
const ARCHITECTURES: [&str; 3] = ["qwen35", "qwen35moe", "qwen4exp"];

/// What the names of a head's tensors start with in safetensors, and those of its layer. A GGUF file's are kept under the second.
const HEAD: &str = "mtp.";
const LAYER: &str = "mtp.layers.0.";

const SIDE_FILE: &str = "mtp-";

/// The most positions that a head sees.
const LONGEST_CONTEXT: usize = 4096;

/// A head, as a model of one layer that has the embeddings and the output matrix of its own model.
#[derive(Clone, Debug)]
pub struct PredictionHead {
    checkpoint: Checkpoint,
    context: usize,
    has_halves: bool,
}

/// The tensors of a GGUF file's first prediction head.
pub(super) fn in_gguf(tensors: &BTreeMap<String, StoredTensor>) -> BTreeMap<String, StoredTensor> {
    let blocks = tensors.keys().filter_map(|name| name.strip_suffix("nextn.eh_proj.weight"));
    let Some(block) = blocks.min_by_key(|block| block.len()) else { return BTreeMap::new() };
    let own = tensors.iter().filter_map(|(name, tensor)| Some((name.strip_prefix(block)?, tensor)));
    own.map(|(name, tensor)| (format!("{LAYER}{name}"), tensor.clone())).collect()
}

/// Those of `paths` that are heads' files beside `model`. The ones whose names are most like its own come first, and of
/// equals Q8_0 comes before F16.
pub(crate) fn side_files(model: &Path, mut paths: Vec<PathBuf>) -> Vec<PathBuf> {
    paths.retain(|path| {
        let name = file_name(path);
        path.parent() == model.parent() && name.starts_with(SIDE_FILE) && has_gguf_extension(&name)
    });
    let alike = |path: &Path| {
        let names = [path, model].map(file_name);
        names[0].bytes().skip(SIDE_FILE.len()).zip(names[1].bytes()).take_while(|(a, b)| a == b).count()
    };
    paths.sort_by_cached_key(|path| Reverse((alike(path), path.clone())));
    paths
}

impl Checkpoint {
    /// The same model with graphs whose [hidden rows](Graph::hidden) can be read.
    pub fn keeping_hidden(self) -> Self {
        Self { keeps_hidden: true, ..self }
    }

    /// Whether a head in another file would be used.
    #[cfg(all(feature = "hub", not(target_family = "wasm")))]
    pub(crate) fn lacks_head(&self) -> bool {
        ARCHITECTURES.contains(&self.family.architecture)
            && !self.tensors.keys().any(|name| name.starts_with(HEAD))
    }

    /// Its head, if it has one. It was opened from `location`.
    pub fn prediction_head(&self, location: &Location) -> Result<Option<PredictionHead>> {
        let layer = self.spec.layers.iter().rfind(|layer| layer.attention().is_some());
        let is_known = ARCHITECTURES.contains(&self.family.architecture)
            && self.spec.vocabulary == self.stored_spec.vocabulary;
        let Some(layer) = layer.filter(|_| is_known) else { return Ok(None) };
        let own = self.tensors.iter().map(|(name, it)| (name.strip_prefix("model.").unwrap_or(name), it));
        let own =
            own.filter(|(name, _)| name.starts_with(HEAD)).map(|(name, it)| (name.to_owned(), it.clone()));
        let (tensors, name) = match (BTreeMap::from_iter(own), location) {
            (own, _) if !own.is_empty() => (own, self.name.clone()),
            (_, Location::Gguf(_)) => match self.head_beside(location)? {
                Some(found) => found,
                None => return Ok(None),
            },
            _ => return Ok(None),
        };
        let head = self.head_of(name, layer.clone(), &tensors);
        head.build(None).and(Ok(Some(head)))
    }

    /// The tensors and the name of the first side file that is for a model of its kind and size.
    fn head_beside(&self, model: &Location) -> Result<Option<(BTreeMap<String, StoredTensor>, String)>> {
        let (block, hidden) =
            (format!("blk.{}.nextn.eh_proj.weight", self.spec.layers.len()), self.spec.hidden);
        let beside = model.folder().join(&*file_name(model.path()));
        for path in side_files(&beside, files_in(model.folder()).unwrap_or_default()) {
            let Gguf { metadata, tensors, .. } = Gguf::read(&path, self.extent)?;
            let tensors = by_name(scaled::join(tensors), str::to_owned);
            if metadata.string("general.architecture")? == Some(self.family.architecture)
                && tensors.get(&block).is_some_and(|it| it.shape() == [hidden, 2 * hidden])
            {
                return Ok(Some((in_gguf(&tensors), metadata.file().to_owned())));
            }
        }
        Ok(None)
    }

    fn head_of(
        &self,
        name: String,
        mut layer: Layer,
        own: &BTreeMap<String, StoredTensor>,
    ) -> PredictionHead {
        // An indexer leaves out nothing of so few positions, so the head needs none.
        let indexer =
            if let Mixer::Attention(attention) = &mut layer.mixer { attention.indexer.take() } else { None };
        let context = indexer
            .map_or(LONGEST_CONTEXT, |it| it.budget.min(LONGEST_CONTEXT))
            .min(self.spec.longest_context());
        let spec = Spec { layers: vec![Layer { n_grams: None, ..layer }], ..self.stored_spec.clone() };
        let norm = self.stored_name(Parameter { layer: Some(0), ..Parameter::of(Part::AttentionNorm) });
        let start = &norm[..norm.find(".0.").map_or(0, |at| at + 3)];
        let own = own
            .iter()
            .map(|(name, it)| (format!("{start}{}", name.strip_prefix(LAYER).unwrap_or(name)), it.clone()));
        let shared = [Part::TokenEmbedding, Part::Output].map(|part| self.stored_name(Parameter::of(part)));
        let shared =
            shared.into_iter().filter_map(|name| self.tensors.get(&name).map(|it| (name, it.clone())));
        let has_halves = matches!(self.origin, Origin::Transformers(_)) && spec.streams().is_some();
        let checkpoint = Self::new(
            name,
            (self.family, spec),
            self.extent,
            self.origin.clone(),
            own.chain(shared).collect(),
        );
        PredictionHead { checkpoint: checkpoint.with_unscaled_values(), context, has_halves }
    }
}

impl PredictionHead {
    /// The most positions that it can be given.
    pub fn context(&self) -> usize {
        self.context
    }

    /// Its graph, whose last matrix is the model's output matrix, the reader of its weights, and the tokens' embeddings.
    /// The graph starts with an exchange, which receives each token's embedding and the hidden row before that token.
    pub fn build(&self, quant: Option<Recipe>) -> Result<(Graph, Weights, FileTable)> {
        self.checkpoint.build_head(self.context, quant, self.has_halves)
    }
}
