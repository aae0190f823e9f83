//! The tensors of an adapter's file, by the modules of transformers that they belong to.

use std::collections::BTreeMap;
use std::path::Path;

use surefoot_core::{Error, Problem, Result};
use surefoot_files::contents::settings;
use surefoot_files::message::{damaged, on_command_line, quoted, shown, unsupported};
use surefoot_files::source::Source;
use surefoot_files::tensor::Extent;
use surefoot_files::text_file::present;
use surefoot_files::{ADAPTER_FILES, StoredTensor};

use super::config::{AdapterConfig, MERGE_FIX, layer_of};
use super::{MOST_RANK, WRAPPER};
use crate::layout::is_spare;
use crate::view::{Factors, Rows};

/// What PEFT puts between a module's name and `weight` or `bias`, for the adapter's own copy of the module.
const COPY: [&str; 2] = ["modules_to_save.", "modules_to_save.default."];
/// The same for the base model's module, where the adapter has wrapped it.
const WRAPPED: [&str; 3] = ["base_layer.", "original_module.", "token_adapter.base_layer."];

/// Pieces of the names of experts, of routers and of DeltaNet's tables.
const FIXED: [&str; 6] = [".experts.", ".block_sparse_moe.", ".mlp.gate.", ".conv1d.", ".A_log", ".dt_bias"];

/// What an adapter has in place of one of the base model's tensors.
#[derive(Default)]
pub(crate) struct Whole {
    /// From `modules_to_save`. It serves this module alone.
    pub copy: Option<StoredTensor>,
    /// Loaded over the base model's, so it also serves a module that is tied to this one.
    pub base: Option<StoredTensor>,
}

/// An adapter as PEFT saved it. A model takes what it has a place for, and nothing may be left.
pub(crate) struct Saved {
    /// For messages.
    name: String,
    pub(super) config: AdapterConfig,
    tensors: BTreeMap<String, StoredTensor>,
    /// How the names start of modules that the model does not use.
    spare: &'static [&'static str],
    /// The first module whose matrices the configuration does not ask for.
    passed_over: Option<String>,
}

impl Saved {
    pub fn open(folder: &Path) -> Result<Self> {
        let [weights, config] = ADAPTER_FILES.map(|name| folder.join(name));
        if let Some(missing) = ADAPTER_FILES.iter().rev().find(|name| !present(&folder.join(name))) {
            let (why, fix) = match present(&config) && present(&folder.join("adapter_model.bin")) {
                true => (
                    "its weights are in adapter_model.bin, a PyTorch pickle".into(),
                    "Surefoot unpickles nothing: load it with PEFT and call save_pretrained.",
                ),
                false => (
                    format!("there is no {missing} there"),
                    &*format!(
                        "Use the folder as PEFT's save_pretrained{} wrote it.",
                        on_command_line(" or `surefoot finetune`")
                    ),
                ),
            };
            return Err(unsupported(&format!("the adapter {}", shown(folder)), why, fix));
        }
        Self::new(&shown(folder), AdapterConfig::new(&config, settings(&config)?)?, &Source::open(&weights)?)
    }

    pub fn new(name: &str, config: AdapterConfig, weights: &Source) -> Result<Self> {
        let tensors = surefoot_files::safetensors::parse(weights, Extent::Whole)?;
        let tensors = tensors.into_iter().filter(|it| !is_spare(it.name().trim_start_matches(WRAPPER)));
        let tensors = tensors.map(|it| (it.name().trim_start_matches(WRAPPER).to_owned(), it)).collect();
        Ok(Self { name: format!("the adapter {name}"), config, tensors, spare: &[], passed_over: None })
    }

    /// Says that the model has no use for modules whose names have these parts.
    pub fn with_spare(self, spare: &'static [&'static str]) -> Self {
        Self { spare, ..self }
    }

    pub(super) fn is_spare(&self, name: &str) -> bool {
        self.spare.iter().any(|part| format!(".{name}.").contains(&format!(".{part}")))
    }

    /// Its tensors but the low-rank matrices of linear modules.
    pub(super) fn other_tensors(&self) -> Result<Vec<StoredTensor>> {
        let others =
            self.tensors.iter().filter(|(name, _)| !name.contains(".lora_A.") && !name.contains(".lora_B."));
        others.map(|(_, tensor)| tensor.format().map(|_| tensor.clone())).collect()
    }

    /// The error for an adapter of some other model.
    pub fn misfit(&self, why: String) -> Error {
        let named =
            self.config.text("base_model_name_or_path").map(|base| format!(" It names {}.", quoted(base)));
        let fix = format!("Use it with the model that it was trained on.{}", named.unwrap_or_default());
        unsupported(&self.name, why, fix)
    }

    /// The one of a module's `names` under which it has tensors, or else the first.
    pub fn module(&self, names: &[String]) -> String {
        let is_used = |name: &&String| {
            let start = format!("{name}.");
            self.tensors.range(start.clone()..).next().is_some_and(|(key, _)| key.starts_with(&start))
        };
        names.iter().find(is_used).unwrap_or(&names[0]).clone()
    }

    /// The shape of the weight that it has in place of a module's.
    pub fn shape(&self, module: &str) -> Option<&[usize]> {
        let mut names = [""].iter().chain(&COPY).chain(&WRAPPED).map(|part| format!("{module}.{part}weight"));
        names.find_map(|name| self.tensors.get(&name)).map(StoredTensor::shape)
    }

    /// Takes what it has in place of a module's `weight` or `bias`.
    pub fn whole(&mut self, module: &str, kind: &str) -> Result<Whole> {
        let mut take = |parts: &[&str]| {
            let found =
                parts.iter().filter_map(|part| self.tensors.remove(&format!("{module}.{part}{kind}")));
            found.reduce(|first, _| first)
        };
        let (plain, copy, base) = (take(&[""]), take(&COPY), take(&WRAPPED));
        match (self.config.saves(module), plain.is_some() || copy.is_some()) {
            (false, _) => Ok(Whole { copy, base: plain.or(base) }),
            (true, true) => Ok(Whole { copy: plain.or(copy), base }),
            (true, false) => {
                Err(self.misfit(format!("its modules_to_save has {module}, but it lacks that {kind}")))
            }
        }
    }

    fn matrix(&mut self, name: &str, shape: [usize; 2]) -> Result<Vec<f32>> {
        let tensor =
            self.tensors.remove(name).ok_or_else(|| damaged(&self.name, format!("it lacks {name}")))?;
        self.values(&tensor, &shape)
    }

    /// Reads one of its tensors, which must have this shape and be finite.
    pub(super) fn values(&self, tensor: &StoredTensor, shape: &[usize]) -> Result<Vec<f32>> {
        let name = quoted(tensor.name());
        tensor.format()?;
        if tensor.shape() != shape {
            return Err(self.misfit(format!("{name} is {:?}, where {shape:?} is expected", tensor.shape())));
        }
        let values = tensor.values()?;
        match values.iter().find(|value| !value.is_finite()) {
            Some(value) => Err(damaged(tensor.file(), format!("{name} holds {value}"))),
            None => Ok(values),
        }
    }

    fn rank_and_scale(&self, module: &str) -> Result<(usize, f32)> {
        self.config.rank_and_scale(module).ok_or_else(|| {
            damaged(&self.name, format!("{module} must have a rank of 1 to {MOST_RANK} and a finite alpha"))
        })
    }

    /// Takes the update of a linear module.
    pub fn factors(&mut self, module: &str, [outputs, inputs]: [usize; 2]) -> Result<Option<Factors>> {
        let [a, b] = ['A', 'B'].map(|factor| format!("{module}.lora_{factor}.weight"));
        if !self.tensors.contains_key(&a) {
            return match layer_of(module).is_some() && self.config.adapts(module) == Some(true) {
                true => Err(self.misfit(format!("it has nothing for this model's {module}"))),
                false => Ok(None),
            };
        }
        if layer_of(module).is_some() && self.config.adapts(module) == Some(false) {
            for name in [a, b] {
                self.tensors.remove(&name);
            }
            self.passed_over.get_or_insert_with(|| module.to_owned());
            return Ok(None);
        }
        let (rank, scale) = self.rank_and_scale(module)?;
        let (a, b) = (self.matrix(&a, [rank, inputs])?, self.matrix(&b, [outputs, rank])?);
        Ok(Some(Factors { rank, scale, a: a.into(), b: b.into() }))
    }

    /// Takes the update of an embedding, which PEFT holds transposed.
    pub fn embedding_factors(&mut self, module: &str, [rows, cols]: [usize; 2]) -> Result<Option<Factors>> {
        let [a, b] = ['A', 'B'].map(|factor| format!("{module}.lora_embedding_{factor}"));
        if !self.tensors.contains_key(&a) {
            return Ok(None);
        }
        let (rank, scale) = self.rank_and_scale(module)?;
        let mut transposed = |name: &str, [rows, cols]: [usize; 2]| {
            let values = self.matrix(name, [rows, cols])?;
            Ok::<_, Error>((0..values.len()).map(|at| values[at % rows * cols + at / rows]).collect())
        };
        Ok(Some(Factors { rank, scale, b: transposed(&a, [rank, rows])?, a: transposed(&b, [cols, rank])? }))
    }

    /// Takes the rows that `trainable_token_indices` has trained. They take the place of the old ones.
    pub fn token_rows(&mut self, module: &str, cols: usize) -> Result<Option<Rows>> {
        let name = format!("{module}.token_adapter.trainable_tokens_delta");
        if !self.tensors.contains_key(&name) {
            return Ok(None);
        }
        let why = || format!("its trainable_token_indices has no list of tokens for {module}");
        let tokens = self.config.trained_tokens(module).ok_or_else(|| damaged(&self.name, why()))?;
        let values = self.matrix(&name, [tokens.len(), cols])?;
        Ok(Some(Rows::new(tokens.into_iter().zip(values.chunks(cols).map(Box::from)).collect())))
    }

    /// Refuses any tensor that is left, and tells of those that were passed over.
    pub fn finish(&self) -> Result<Option<Problem>> {
        match self.tensors.keys().find(|name| !self.is_spare(name)) {
            Some(name) if FIXED.iter().any(|piece| name.contains(piece)) => {
                let why = format!(
                    "it has {}, and adapters of experts, of routers and of DeltaNet's tables are not supported",
                    quoted(name)
                );
                Err(unsupported(&self.name, why, MERGE_FIX))
            }
            Some(name) if name.contains(".lora_") && !name.ends_with("lora_A.weight") => {
                let why = format!("it has {}, which is no part of a plain LoRA adapter", quoted(name));
                Err(unsupported(&self.name, why, MERGE_FIX))
            }
            Some(name) => Err(self.misfit(format!("this model has no place for its {}", quoted(name)))),
            None => Ok(self.passed_over.as_ref().map(|module| {
                Problem::new(
                    format!("{} is applied only in part, as in PEFT", self.name),
                    format!("it has matrices for {module}, which its configuration does not target"),
                    format!("Check that its {} belongs to them.", ADAPTER_FILES[1]),
                )
            })),
        }
    }
}
