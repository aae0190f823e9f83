//! A model's files, opened: its spec, and its tensors by name.

use std::collections::{BTreeMap, HashSet};

use surefoot_core::{Error, ErrorKind, Graph, Problem, Result};

use crate::gguf::{self, Gguf, Metadata};
use crate::parameter::{Parameter, Part, Prefixes, is_spare};
use crate::source::{Source, quoted};
use crate::spec::unsupported;
use crate::tensor::Extent;
use crate::view::View;
use crate::weights::bind;
use crate::{Adapters, Family, Location, Outline, Recipe, Spec, StoredTensor, Weights, config, safetensors};

/// Whose conventions the tensors follow.
#[derive(Clone, Debug)]
enum Origin {
    Transformers(Prefixes),
    Gguf(Metadata),
}

/// A supported model with every tensor that it needs, in the right shape and a supported format.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    /// For messages.
    name: String,
    spec: Spec,
    origin: Origin,
    tensors: BTreeMap<String, StoredTensor>,
    warnings: Vec<Problem>,
    pub(crate) adapters: Adapters,
}

impl Checkpoint {
    /// Reads the headers and checks that the files are whole. No tensor is read, except to compare
    /// an output matrix with the embedding that it is said to be tied to.
    pub fn open(location: &Location) -> Result<Self> {
        let checkpoint = Self::read(location, Extent::Whole)?;
        checkpoint.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(checkpoint)
    }

    /// Reads the headers alone, so the files may end after them. For listing and sizing models.
    pub fn open_headers(location: &Location) -> Result<Self> {
        Self::read(location, Extent::Header)
    }

    fn read(location: &Location, extent: Extent) -> Result<Self> {
        match location {
            Location::Gguf(path) => Self::from_gguf(Gguf::read(path, extent)?),
            Location::Folder(path) | Location::Safetensors(path) => {
                let spec = config::read(location.folder())?;
                Self::from_transformers(
                    &path.to_string_lossy(),
                    spec,
                    safetensors::open(location, extent)?,
                    extent,
                )
            }
        }
    }

    /// A model from the contents of its config.json and of its one safetensors file.
    pub fn from_bytes(config: &[u8], weights: Vec<u8>) -> Result<Self> {
        let source = Source::from_bytes(safetensors::SINGLE_FILE, weights)?;
        let tensors = safetensors::parse(&source, Extent::Whole)?;
        Self::from_transformers(source.name(), Spec::from_config(config)?, tensors, Extent::Whole)
    }

    /// The model in a GGUF file.
    pub fn from_gguf(file: Gguf) -> Result<Self> {
        let (metadata, tensors) = file.into_contents();
        let mut tensors = by_name(tensors);
        let spec = gguf::read_spec(&metadata, &mut tensors)?;
        let name = metadata.file().to_owned();
        let checkpoint = Self {
            name,
            spec,
            origin: Origin::Gguf(metadata),
            tensors,
            warnings: vec![],
            adapters: Adapters::None,
        };
        // In GGUF the tensors define the model, so one that is left over means other arithmetic.
        match checkpoint.unused()? {
            Some(why) => Err(unsupported(&checkpoint.name, why, Family::supported())),
            None => Ok(checkpoint),
        }
    }

    pub(crate) fn from_transformers(
        name: &str,
        spec: Spec,
        tensors: Vec<StoredTensor>,
        extent: Extent,
    ) -> Result<Self> {
        let tensors = by_name(tensors);
        let norm = Parameter::of(Part::OutputNorm);
        let fits =
            |&prefixes: &Prefixes| tensors.contains_key(&norm.transformers_name(spec.family, prefixes));
        let origin = Origin::Transformers(Prefixes::ALL.into_iter().find(fits).unwrap_or(Prefixes::ALL[0]));
        let name = crate::text_file::printable(name);
        let mut checkpoint = Self { name, spec, origin, tensors, warnings: vec![], adapters: Adapters::None };
        checkpoint.settle_tie(extent)?;
        if let Some(why) = checkpoint.unused()? {
            checkpoint.warn(why, "Check that config.json belongs to these weights.");
        }
        Ok(checkpoint)
    }

    /// As in transformers, tied matrices may be saved under either name or both, and are untied if
    /// they turn out to differ.
    fn settle_tie(&mut self, extent: Extent) -> Result<()> {
        let [embedding, output] = [Part::TokenEmbedding, Part::Output].map(Parameter::of);
        if !self.spec.tied || !self.tensors.contains_key(&self.stored_name(output)) {
            return Ok(());
        }
        let copy = self.view(output)?;
        self.tensors.entry(self.stored_name(embedding)).or_insert_with(|| copy.tensor.clone());
        let view = self.view(embedding)?;
        if extent == Extent::Header || view.tensor.name() == copy.tensor.name() || view.equals(&copy)? {
            self.tensors.remove(copy.tensor.name());
        } else {
            self.spec.tied = false;
            let why =
                "config.json ties the output matrix to the embedding, but they differ, so both are used";
            self.warn(why, "Set tie_word_embeddings to false.");
        }
        Ok(())
    }

    fn warn(&mut self, why: impl Into<String>, fix: &str) {
        self.warnings.push(Problem::new(format!("{} does not match its configuration", self.name), why, fix));
    }

    /// Checks every tensor that the decoder needs, and describes those that it does not.
    fn unused(&self) -> Result<Option<String>> {
        let used = bind(self, 1, None)?.tensors;
        let used: HashSet<_> = used.iter().map(|(_, view)| view.tensor.name()).collect();
        let names = self.tensors.values().map(StoredTensor::name);
        let mut unused = names.filter(|name| !used.contains(name) && !is_spare(name));
        Ok(unused.next().map(|first| {
            let more = Some(unused.count()).filter(|&more| more > 0).map(|more| format!(" and {more} more"));
            let family = self.spec.family;
            format!(
                "this {family} model has no use for the tensor {}{}",
                quoted(first),
                more.unwrap_or_default()
            )
        }))
    }

    /// What it computes.
    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// The same tensors under another spec.
    pub fn with_spec(self, spec: Spec) -> Result<Self> {
        spec.check(&self.name)?;
        Ok(Self { spec, ..self })
    }

    /// The same model with these adapters, in its graphs and in what it exports.
    pub fn with_adapters(self, adapters: Adapters) -> Self {
        Self { adapters, ..self }
    }

    /// What the names of its modules start with, once transformers has loaded it.
    pub(crate) fn module_prefixes(&self) -> Prefixes {
        let [plain, gpt2, .., multimodal] = Prefixes::ALL;
        match self.spec.family {
            Family::Gpt2 => gpt2,
            _ if self.stored_name(Parameter::of(Part::OutputNorm)).contains("language_model") => multimodal,
            _ => plain,
        }
    }

    /// What is odd about the files without making them wrong. [`Checkpoint::open`] also logs these.
    pub fn warnings(&self) -> &[Problem] {
        &self.warnings
    }

    /// The graph for sequences of up to `context` tokens, and the reader of its weights. With `quant`,
    /// matrices take the formats of that recipe as they are read. Reads no tensor.
    pub fn build(&self, context: usize, quant: Option<Recipe>) -> Result<(Graph, Weights)> {
        if !(1..=self.spec.context).contains(&context) {
            return Err(Error::new(
                ErrorKind::Usage,
                format!("cannot use a context of {context} tokens"),
                format!("{} was made for at most {}", self.name, self.spec.context),
                format!("Choose a context of 1 to {}.", self.spec.context),
            ));
        }
        bind(self, context, quant).map(|bound| (bound.graph, bound.weights))
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn outline(&self) -> Outline {
        Outline {
            layers: self.spec.layers(),
            tied: self.spec.tied,
            grouped: self.spec.kv_heads < self.spec.heads,
        }
    }

    /// The keys of the GGUF file that it came from, if it did.
    pub(crate) fn metadata(&self) -> Option<&Metadata> {
        if let Origin::Gguf(metadata) = &self.origin { Some(metadata) } else { None }
    }

    fn stored_name(&self, parameter: Parameter) -> String {
        match self.origin {
            Origin::Transformers(prefixes) => parameter.transformers_name(self.spec.family, prefixes),
            Origin::Gguf(_) => parameter.gguf_name(),
        }
    }

    /// The tensor that holds `parameter` and nothing else.
    pub(crate) fn view(&self, parameter: Parameter) -> Result<View> {
        let (name, mut shape) = (self.stored_name(parameter), parameter.shape(&self.spec));
        let mismatch = "Check that the weights and the configuration belong to the same model.";
        let tensor = self.tensors.get(&name).ok_or_else(|| {
            let fix = match parameter.part {
                Part::Output => "If the embedding is the output matrix, set tie_word_embeddings to true.",
                _ => mismatch,
            };
            unsupported(&self.name, format!("it has no tensor {name}"), fix)
        })?;
        let (format, rows, cols) = (tensor.format()?, shape[0], shape.get(1).copied().unwrap_or(1));
        let saved_by = |family| self.spec.family == family && self.metadata().is_none();
        // GPT-2's layers are Conv1D modules, and Gemma's norms multiply by one plus their weight.
        let transposed = saved_by(Family::Gpt2) && parameter.layer.is_some() && shape.len() == 2;
        let less_one = saved_by(Family::Gemma3) && parameter.part.sides(&self.spec).1.is_none();
        if transposed {
            shape.reverse();
        }
        if tensor.shape() != shape || format.bytes(cols).is_none() {
            let why = format!("{name} is {:?} in {format}, where {shape:?} is expected", tensor.shape());
            return Err(unsupported(tensor.file(), why, mismatch));
        }
        Ok(View { tensor: tensor.clone(), format, rows, cols, transposed, less_one })
    }
}

fn by_name(tensors: Vec<StoredTensor>) -> BTreeMap<String, StoredTensor> {
    tensors.into_iter().map(|tensor| (tensor.name().to_owned(), tensor)).collect()
}
