//! A model's files, opened: its spec, and its tensors by name.

#[cfg(not(target_family = "wasm"))]
pub(crate) mod head;

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, OnceLock};

use surefoot_core::{Problem, Result};
use surefoot_files::gguf::{Gguf, Metadata};
use surefoot_files::message::{quoted, unsupported};
use surefoot_files::source::Source;
use surefoot_files::tensor::Extent;
use surefoot_files::{Location, StoredTensor, folder, safetensors};

use crate::adapter::{Attached, Saved, has_adapter, require_model};
use crate::layout::{Prefixes, is_spare, piece_name};
use crate::origin::Origin;
use crate::parameter::{Kind, Parameter, Part};
use crate::parts::map_holders;
use crate::runs::Runs;
use crate::view::{MISMATCH, View};
use crate::{Adapter, Adapters, Family, Layer, Outline, Spec, families, folder_warnings, value_scales};

/// A supported model with every tensor that it needs, in the right shape and a supported format.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    /// For messages.
    name: String,
    family: &'static Family,
    /// With its adapters, which may change the vocabulary and undo a tie.
    spec: Spec,
    stored_spec: Spec,
    extent: Extent,
    origin: Origin,
    tensors: BTreeMap<String, StoredTensor>,
    /// The parts that hold several of the decoder's matrices in one of `tensors`.
    fused: Vec<Part>,
    warnings: Vec<Problem>,
    /// The adapter that lies beside its weights.
    own_adapter: Option<Adapter>,
    pub(crate) adapters: Attached,
    /// Estimated when the first graph is built.
    value_scales: Arc<OnceLock<Vec<f32>>>,
    /// Whether its graphs keep the rows that a prediction head goes on from.
    pub(crate) keeps_hidden: bool,
}

impl Checkpoint {
    /// Reads the headers and checks that the files are whole. No tensor is read, except to compare
    /// an output matrix with the embedding that it is said to be tied to.
    ///
    /// An adapter beside the weights is merged into them as they are read, unless
    /// [`Checkpoint::with_adapters`] is called.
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
        if let Location::Gguf(path) = location {
            return Ok(Self { extent, ..Self::from_gguf(Gguf::read(path, extent)?)? });
        }
        require_model(location)?;
        let (name, model) = (location.path().to_string_lossy(), families::read_config(location.folder())?);
        let mut checkpoint =
            Self::from_transformers(&name, model, folder::tensors(location, extent)?, extent)?;
        checkpoint.warnings.extend(folder_warnings::warnings(location)?);
        if !has_adapter(location) {
            return Ok(checkpoint);
        }
        checkpoint.warnings.push(folder_warnings::adapter_notice(&checkpoint.name));
        checkpoint.with_own_adapter(Saved::open(location.folder())?)
    }

    fn new(
        name: String,
        (family, spec): (&'static Family, Spec),
        extent: Extent,
        origin: Origin,
        tensors: BTreeMap<String, StoredTensor>,
    ) -> Self {
        let (stored_spec, adapters) = (spec.clone(), Attached::default());
        let fused = origin.fused_parts(&spec, &family.layout, &tensors);
        Self {
            name,
            family,
            fused,
            spec,
            stored_spec,
            extent,
            origin,
            tensors,
            warnings: vec![],
            own_adapter: None,
            adapters,
            value_scales: Arc::default(),
            keeps_hidden: false,
        }
    }

    /// A model from the contents of its config.json and of its one safetensors file.
    pub fn from_bytes(config: &[u8], weights: Vec<u8>) -> Result<Self> {
        let (family, spec) = families::parse_config(config)?;
        Self::from_spec(family, spec, weights)
    }

    /// A model from the contents of a safetensors file whose tensors are named as `family` names them.
    pub fn from_spec(family: &'static Family, spec: Spec, weights: Vec<u8>) -> Result<Self> {
        let source = Source::from_bytes(safetensors::SINGLE_FILE, weights)?;
        spec.check(source.name())?;
        let tensors = safetensors::parse(&source, Extent::Whole)?;
        Self::from_transformers(source.name(), (family, spec), tensors, Extent::Whole)
    }

    /// The model in a GGUF file.
    pub fn from_gguf(file: Gguf) -> Result<Self> {
        let Gguf { metadata, tensors, .. } = file;
        #[cfg(not(target_family = "wasm"))]
        let tensors = surefoot_files::scaled::join(tensors);
        let mut tensors = by_name(tensors, str::to_owned);
        #[cfg(not(target_family = "wasm"))]
        let head = head::in_gguf(&tensors);
        let model = families::read_gguf(&metadata, &mut tensors)?;
        let name = metadata.file().to_owned();
        let checkpoint = Self::new(name, model, Extent::Whole, Origin::Gguf(metadata), tensors);
        // In GGUF the tensors define the model, so one that is left over means other arithmetic.
        match checkpoint.unused()? {
            Some(why) => Err(unsupported(&checkpoint.name, why, Family::supported())),
            #[cfg(not(target_family = "wasm"))]
            None => Ok(Self { tensors: checkpoint.tensors.into_iter().chain(head).collect(), ..checkpoint }),
            #[cfg(target_family = "wasm")]
            None => Ok(checkpoint),
        }
    }

    pub(crate) fn from_transformers(
        name: &str,
        (family, mut spec): (&'static Family, Spec),
        tensors: Vec<StoredTensor>,
        extent: Extent,
    ) -> Result<Self> {
        #[cfg(not(target_family = "wasm"))]
        let tensors = surefoot_files::scaled::join(tensors);
        let mut tensors = by_name(tensors, |name| family.layout.loaded_name(name));
        (family.layout.settle)(&mut spec, &mut tensors, extent).and_then(|()| spec.check(name))?;
        // A model with several streams has no last norm, and a tied one may lack the embedding.
        let landmark =
            Parameter::of(if spec.streams().is_some() { Part::TokenEmbedding } else { Part::OutputNorm });
        let fits = |&prefixes: &Prefixes| tensors.contains_key(&family.layout.name(landmark, prefixes));
        let origin = Origin::Transformers(Prefixes::ALL.into_iter().find(fits).unwrap_or(Prefixes::ALL[0]));
        let name = surefoot_files::message::printable(name);
        let mut checkpoint = Self::new(name, (family, spec), extent, origin, tensors);
        checkpoint.settle_tie()?;
        if let Some(why) = checkpoint.unused()? {
            checkpoint.warn(why, "Check that config.json belongs to these weights.");
        }
        Ok(checkpoint)
    }

    /// As in transformers, tied matrices may be saved under either name or both, and are untied if
    /// they turn out to differ.
    fn settle_tie(&mut self) -> Result<()> {
        let [embedding, output] = [Part::TokenEmbedding, Part::Output].map(Parameter::of);
        if !self.spec.tied || !self.tensors.contains_key(&self.stored_name(output)) {
            return Ok(());
        }
        let copy = self.stored_view(output)?;
        self.tensors.entry(self.stored_name(embedding)).or_insert_with(|| copy.tensors[0].clone());
        let view = self.view(embedding)?;
        if self.extent == Extent::Header || view.name() == copy.name() || view.equals(&copy)? {
            self.tensors.remove(copy.name());
        } else {
            (self.spec.tied, self.stored_spec.tied) = (false, false);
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
        let used = self.tensors()?;
        let used: HashSet<_> =
            used.iter().flat_map(|(_, view)| &*view.tensors).map(StoredTensor::name).collect();
        let names = self.tensors.values().map(StoredTensor::name);
        let mut unused = names.filter(|name| !used.contains(name) && !is_spare(name));
        Ok(unused.next().map(|first| {
            let more = match unused.count() {
                0 => String::new(),
                more => format!(" and {more} more"),
            };
            format!("this {} model has no use for the tensor {}{more}", self.family.name, quoted(first))
        }))
    }

    /// Each tensor that the decoder reads, in the order in which it does.
    fn tensors(&self) -> Result<Vec<(Parameter, View)>> {
        map_holders(&self.spec, &self.fused, |holder| Ok((holder, self.view(holder)?)))
    }

    /// The same with those parted that only some files merge, each with its rows in the view.
    pub(crate) fn parted_tensors(&self) -> Result<Vec<(Parameter, View, Runs)>> {
        let stays =
            |part: &Part| !Part::MERGED.contains(part) || self.family.layout.stays_merged.contains(part);
        let kept = Vec::from_iter(self.fused.iter().copied().filter(stays));
        map_holders(&self.spec, &kept, |parameter| {
            let (holder, runs) = self.holder(parameter);
            Ok((parameter, self.view(holder)?, runs))
        })
    }

    /// The tensor that holds `parameter`, and its rows there.
    pub(crate) fn holder(&self, parameter: Parameter) -> (Parameter, Runs) {
        parameter.holder(&self.spec, &self.fused)
    }

    /// Which family it is of.
    pub fn family(&self) -> &'static Family {
        self.family
    }

    /// What it computes.
    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// The same tensors under another spec.
    pub fn with_spec(self, spec: Spec) -> Result<Self> {
        spec.check(&self.name)?;
        Ok(Self { stored_spec: spec.clone(), spec, value_scales: Arc::default(), ..self })
    }

    /// The same model for graphs that have no cache in F16, whose values need not be kept small.
    pub fn with_unscaled_values(self) -> Self {
        Self { value_scales: Arc::new(vec![].into()), ..self }
    }

    /// One for each layer, or none where only headers have been read.
    pub(crate) fn value_scales(&self) -> &[f32] {
        self.value_scales
            .get_or_init(|| if self.extent == Extent::Whole { value_scales::estimate(self) } else { vec![] })
    }

    /// The same model with these adapters, in its graphs and in what it exports.
    pub fn with_adapters(self, adapters: Adapters) -> Self {
        let (usual, choices) = match adapters {
            Adapters::None => (self.own_adapter.clone(), vec![]),
            Adapters::Always(adapter) => (Some(adapter), vec![]),
            Adapters::Choices(choices) => (self.own_adapter.clone(), choices),
        };
        let mut checkpoint = self.with_attached(Attached { usual, choices });
        for warning in checkpoint.adapters.warnings() {
            if !checkpoint.warnings.contains(warning) {
                tracing::warn!("{warning}");
                checkpoint.warnings.push(warning.clone());
            }
        }
        checkpoint
    }

    fn with_attached(self, adapters: Attached) -> Self {
        Self { spec: adapters.spec(&self.stored_spec), adapters, ..self }
    }

    /// The same model with an adapter that belongs to it, merged.
    pub(crate) fn with_own_adapter(mut self, saved: Saved) -> Result<Self> {
        self.own_adapter = Some(Adapter::fit(saved, &self)?);
        let adapters = Attached { usual: self.own_adapter.clone(), choices: vec![] };
        self.warnings.extend(adapters.warnings().cloned());
        self.with_attached(adapters).merged()
    }

    /// The adapter that lies beside its weights.
    pub fn own_adapter(&self) -> Option<&Adapter> {
        self.own_adapter.as_ref()
    }

    /// The model of the sequences that name no adapter, with no update beside any matrix.
    pub(crate) fn merged(self) -> Result<Self> {
        let usual = self.adapters.usual.clone().map(|adapter| adapter.merged(&self)).transpose()?;
        Ok(self.with_attached(Attached { usual, choices: vec![] }))
    }

    /// The model as its weights' files hold it, with no adapter.
    pub(crate) fn stored(&self) -> Self {
        self.clone().with_attached(Attached::default())
    }

    pub(crate) fn stored_spec(&self) -> &Spec {
        &self.stored_spec
    }

    /// Its tensors as transformers joins or parts them, whichever kind of file it came from.
    pub(crate) fn transformers_parameters(&self) -> Result<Vec<Parameter>> {
        map_holders(&self.spec, self.family.layout.fused, Ok)
    }

    /// What the names of its modules start with, once transformers has loaded it.
    pub(crate) fn module_prefixes(&self) -> Prefixes {
        match self.stored_name(Parameter::of(Part::OutputNorm)).contains("language_model") {
            true => Prefixes::MULTIMODAL,
            false => self.family.layout.prefixes(),
        }
    }

    /// What is odd about the files without making them wrong. [`Checkpoint::open`] also logs these.
    pub fn warnings(&self) -> &[Problem] {
        &self.warnings
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// How much of its files there is.
    #[cfg(all(feature = "images", not(target_family = "wasm")))]
    pub(crate) fn extent(&self) -> Extent {
        self.extent
    }

    /// With those that its decoder has no use for.
    #[cfg(all(feature = "images", not(target_family = "wasm")))]
    pub(crate) fn all_tensors(&self) -> impl Iterator<Item = &StoredTensor> {
        self.tensors.values()
    }

    pub(crate) fn outline(&self) -> Outline {
        Outline {
            layers: self.spec.layers.len(),
            tied: self.spec.tied,
            grouped: self.spec.attention().any(|attention| attention.kv_heads < attention.heads),
            experts: self.spec.layers.iter().find_map(Layer::experts).map_or(0, |experts| experts.count),
        }
    }

    /// The keys of the GGUF file that it came from, if it did.
    pub(crate) fn metadata(&self) -> Option<&Metadata> {
        if let Origin::Gguf(metadata) = &self.origin { Some(metadata) } else { None }
    }

    fn stored_name(&self, parameter: Parameter) -> String {
        self.origin.name(&self.family.layout, parameter)
    }

    /// The tensor that holds `parameter` and nothing else.
    pub(crate) fn view(&self, parameter: Parameter) -> Result<View> {
        self.view_with(self.adapters.usual.as_ref(), parameter)
    }

    /// The same for the sequences that have `adapter`.
    pub(crate) fn view_with(&self, adapter: Option<&Adapter>, parameter: Parameter) -> Result<View> {
        let view = match adapter.and_then(|adapter| adapter.replacement(parameter)) {
            Some(view) => view.clone(),
            None if parameter.part == Part::Output && self.stored_spec.tied => {
                self.stored_view(Parameter::of(Part::TokenEmbedding))?
            }
            None => self.stored_view(parameter)?,
        };
        let has_tokens = matches!(parameter.part, Part::TokenEmbedding | Part::Output);
        Ok(if has_tokens { view.resized(self.spec.vocabulary) } else { view })
    }

    /// Whether `parameter` is known to have the values of `view`.
    pub(crate) fn has_values(&self, parameter: Parameter, view: &View) -> Result<bool> {
        Ok(self.extent == Extent::Whole && self.view(parameter)?.equals(view)?)
    }

    fn stored_view(&self, parameter: Parameter) -> Result<View> {
        let (name, shape) = (self.stored_name(parameter), parameter.shape(&self.stored_spec));
        let find = |name: &str| {
            self.tensors.get(name).ok_or_else(|| {
                let fix = match parameter.part {
                    Part::Output => "If the embedding is the output matrix, set tie_word_embeddings to true.",
                    _ => MISMATCH,
                };
                unsupported(&self.name, format!("it has no tensor {name}"), fix)
            })
        };
        let expert = |number| find(&self.origin.expert_name(&name, number));
        if parameter.part.is_stack() && expert(0).is_ok() {
            return View::stacked(&(0..shape[0]).map(expert).collect::<Result<Vec<_>>>()?, &shape[1..]);
        }
        let pieces = Vec::from_iter((0..).map_while(|number| self.tensors.get(&piece_name(&name, number))));
        if let (&[rows, cols], false) = (&shape[..], pieces.is_empty()) {
            return View::joined(&pieces, [rows, cols]);
        }
        let (tensor, padded) = (find(&name)?, self.stored_spec.padded_vocabulary);
        let has_tokens = matches!(parameter.part, Part::TokenEmbedding | Part::Output);
        match (&self.origin, padded.filter(|rows| has_tokens && tensor.shape().first() == Some(rows))) {
            (_, Some(rows)) => View::new(tensor, &[rows, shape[1]]),
            (Origin::Transformers(_), _) => self.family.layout.view(tensor, parameter, &self.stored_spec),
            _ if parameter.bias && parameter.part.is_stack() => View::column(tensor, &shape),
            // The gains of several streams may have a row for each.
            _ if parameter.part.kind() == Some(Kind::Gain)
                && tensor.shape().iter().try_fold(1_usize, |all, &side| all.checked_mul(side))
                    == Some(shape[0]) =>
            {
                View::column(tensor, tensor.shape())
            }
            _ => View::new(tensor, &shape),
        }
    }
}

fn by_name(tensors: Vec<StoredTensor>, key: impl Fn(&str) -> String) -> BTreeMap<String, StoredTensor> {
    tensors.into_iter().map(|tensor| (key(tensor.name()), tensor)).collect()
}
