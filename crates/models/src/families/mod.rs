//! The model families. Each has one file here, with all that is particular to it; see docs/families.md.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use surefoot_core::{ErrorKind, Pairing, Result};
use surefoot_files::folder::CONFIG;
use surefoot_files::gguf::Metadata;
use surefoot_files::message::{check_limit, damaged, quoted, shown, unsupported};
use surefoot_files::{StoredTensor, text_file};

use crate::checks::unsupported_value;
use crate::config::Config;
use crate::embedding::spec::{EncoderSpec, NATIVE};
use crate::gguf_keys::read::Keys;
use crate::gguf_keys::write::{Assumed, Stated};
use crate::gguf_keys::{ARCHITECTURE, EXPERTS};
use crate::layout::Layout;
use crate::spec::Spec;

mod bert;
mod distilbert;
mod embedding_gemma;
mod gemma3;
mod gemma4;
pub mod gpt2;
mod gpt_oss;
mod granite;
mod granite_moe;
mod inkling2;
mod lfm2;
pub mod llama;
mod mistral;
mod mixtral;
mod modernbert;
mod mpnet;
mod muse_glimmer;
mod nomic_bert;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen3_moe;
mod qwen4;
mod roberta;
mod smolvlm;

/// The families that generate text. Of those with one GGUF architecture, the first reads the file, unless only a
/// later one has experts as the file does.
const DECODERS: &[&Family] = &[
    &llama::FAMILY,
    &mistral::FAMILY,
    &qwen2::FAMILY,
    &qwen3::FAMILY,
    &gemma3::FAMILY,
    &phi3::FAMILY,
    &gpt2::FAMILY,
    &granite::FAMILY,
    &mixtral::FAMILY,
    &qwen3_moe::FAMILY,
    &granite_moe::FAMILY,
    &qwen3_5::FAMILY,
    &qwen3_5_moe::FAMILY,
];

/// More of them, for which a browser's module has no room.
const NATIVE_DECODERS: &[&Family] = if cfg!(target_family = "wasm") {
    &[]
} else {
    &[
        &qwen4::DENSE,
        &qwen4::SPARSE,
        &gemma4::FAMILY,
        &gpt_oss::FAMILY,
        &lfm2::DENSE,
        &lfm2::SPARSE,
        &muse_glimmer::FAMILY,
        &inkling2::FAMILY,
        &smolvlm::FAMILY,
    ]
};

/// The families of encoders, of which a browser has the first three. Of those with one GGUF architecture, the first
/// reads the file.
pub(crate) const ENCODERS: &[&EncoderFamily] = match NATIVE {
    false => &[&bert::FAMILY, &roberta::FAMILY, &roberta::XLM],
    true => &[
        &bert::FAMILY,
        &roberta::FAMILY,
        &roberta::XLM,
        &distilbert::FAMILY,
        &mpnet::FAMILY,
        &modernbert::FAMILY,
        &nomic_bert::FAMILY,
        &embedding_gemma::FAMILY,
    ],
};

const MOST_CONFIG_BYTES: u64 = 1 << 20;

/// A family of decoders: how its files become a [`Spec`], and what its tensors are called.
pub struct Family {
    /// Its `model_type` in config.json.
    pub name: &'static str,
    /// Other values of `model_type`.
    aliases: &'static [&'static str],
    /// Whether the Python code in its repositories has become transformers' own, and so changes nothing.
    pub(crate) code_is_standard: bool,
    pub(crate) layout: Layout,
    from_config: fn(&mut Config) -> Result<Spec>,
    /// Its `general.architecture` in GGUF.
    pub(crate) architecture: &'static str,
    /// The same in Ollama's files, if it differs.
    ollama_architecture: Option<&'static str>,
    /// Whether its models have experts.
    has_experts: bool,
    /// How its GGUF files order the rows of queries and keys.
    pub(crate) gguf_pairing: Pairing,
    from_gguf: fn(&mut Keys) -> Result<Spec>,
    to_gguf: fn(&Spec, &mut Stated) -> Result<()>,
}

impl Family {
    /// One whose GGUF architecture has the same `name`, and whose tensors are named as Llama's are.
    const fn new(
        name: &'static str,
        from_config: fn(&mut Config) -> Result<Spec>,
        from_gguf: fn(&mut Keys) -> Result<Spec>,
    ) -> Self {
        Self {
            name,
            aliases: &[],
            code_is_standard: false,
            layout: Layout::LLAMA,
            from_config,
            architecture: name,
            ollama_architecture: None,
            has_experts: false,
            gguf_pairing: Pairing::Halves,
            from_gguf,
            to_gguf: |spec, stated| stated.decoder(spec, Assumed::LLAMA),
        }
    }

    pub(crate) fn all() -> impl Iterator<Item = &'static Self> {
        DECODERS.iter().chain(NATIVE_DECODERS).copied()
    }

    /// The one with this `model_type`.
    pub(crate) fn named(name: &str) -> Option<&'static Self> {
        Self::all().find(|family| family.name == name || family.aliases.contains(&name))
    }

    /// The fix in a message that refuses some other kind of model.
    pub(crate) fn supported() -> String {
        let names = Vec::from_iter(Self::all().map(|family| family.name));
        format!("Use a model of a supported family: {}.", names.join(", "))
    }

    /// The keys of a GGUF file of one of its models. Errors name `file`.
    pub(crate) fn state(&self, spec: &Spec, file: &str) -> Result<Stated> {
        let mut stated = Stated::new(file, self.architecture);
        (self.to_gguf)(spec, &mut stated).and(Ok(stated))
    }
}

impl fmt::Debug for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name)
    }
}

/// A family of encoders: how its files become an [`EncoderSpec`], and what its tensors are called.
pub(crate) struct EncoderFamily {
    /// Its `model_type` in config.json.
    pub name: &'static str,
    /// The key of config.json that must be true, where decoders have that type too.
    flag: Option<&'static str>,
    /// What its tensors' names start with, within a model that has a head.
    pub prefix: &'static str,
    /// GGUF's name for each module and transformers', in which `#` stands for the layer. Of several for one module,
    /// the first that a file has counts.
    pub modules: &'static [&'static [(&'static str, &'static str)]],
    /// Whether a norm multiplies by one plus its weight.
    pub gains_less_one: bool,
    /// Whether its GGUF files have tensors for two Dense modules.
    pub has_dense: bool,
    pub from_config: fn(&mut Config) -> Result<EncoderSpec>,
    /// Its `general.architecture` in GGUF.
    pub architecture: &'static str,
    /// It is also told how many token types the file has.
    pub from_gguf: fn(&mut Keys, usize) -> Result<EncoderSpec>,
    #[cfg_attr(target_family = "wasm", allow(dead_code, reason = "only writing a model needs it"))]
    pub to_gguf: fn(&EncoderSpec, &mut Stated) -> Result<()>,
}

impl EncoderFamily {
    pub fn of_config(config: &Config) -> Result<Option<&'static Self>> {
        let name = config.text("model_type")?;
        let family = ENCODERS.iter().copied().find(|family| Some(family.name) == name);
        let is_on = family.and_then(|family| family.flag).map_or(Ok(true), |flag| config.is_true(flag))?;
        Ok(family.filter(|_| is_on))
    }

    pub fn of_gguf(metadata: &Metadata) -> Result<Option<&'static Self>> {
        let name = match metadata.string(ARCHITECTURE)? {
            // Only its mean pooling sets Ollama's file of EmbeddingGemma apart from a decoder's.
            Some("gemma3") if NATIVE && metadata.integer("gemma3.pooling_type")? == Some(1_u32) => {
                Some(embedding_gemma::FAMILY.architecture)
            }
            name => name,
        };
        Ok(ENCODERS.iter().copied().find(|family| Some(family.architecture) == name))
    }
}

/// The family and the spec in a folder's config.json.
pub(crate) fn read_config(folder: &Path) -> Result<(&'static Family, Spec)> {
    let path = folder.join(CONFIG);
    if !text_file::present(&path) {
        let (why, fix) = ("it has no config.json", "Put the model's config.json beside its weights.");
        return Err(unsupported(&shown(folder), why, fix));
    }
    from_config_text(&path, &text_file::read(&path, MOST_CONFIG_BYTES, ErrorKind::Model)?)
}

/// The family and the spec in the contents of a config.json.
pub fn parse_config(bytes: &[u8]) -> Result<(&'static Family, Spec)> {
    check_limit(CONFIG, "its size in bytes", bytes.len() as u64, MOST_CONFIG_BYTES)?;
    let text = text_file::decode(bytes.to_vec()).map_err(|why| damaged(CONFIG, why))?;
    from_config_text(Path::new(CONFIG), &text)
}

fn from_config_text(path: &Path, text: &str) -> Result<(&'static Family, Spec)> {
    let file = &shown(path);
    let mut config = Config { file, values: text_file::parse_json(path, text)? };
    let name = config.required("model_type", Config::text)?;
    let family = Family::named(name).ok_or_else(|| unknown(file, "model_type", name))?;
    let generates =
        |class: &&str| ["CausalLM", "Model", "ConditionalGeneration"].iter().any(|end| class.ends_with(end));
    let classes = config.texts("architectures")?.unwrap_or_default();
    if let Some(first) = classes.first().filter(|_| !classes.iter().any(generates)) {
        return Err(unknown(file, "architecture", first));
    }
    config.refuse_other_files()?;
    let spec = (family.from_config)(&mut config)?;
    config.refuse_settings(&spec)?;
    spec.check(file).and(Ok((family, spec.with_yarn_context())))
}

/// The family and the spec of a GGUF file. Takes the tensors that belong to rope out of `tensors`.
pub(crate) fn read_gguf(
    metadata: &Metadata,
    tensors: &mut BTreeMap<String, StoredTensor>,
) -> Result<(&'static Family, Spec)> {
    let file = metadata.file();
    if let Some(kind) = metadata.string("general.type")?.filter(|&kind| kind != "model") {
        let why = format!("its general.type is {}, so it is not a language model", quoted(kind));
        return Err(unsupported(file, why, "Name the model's own GGUF file."));
    }
    let name = metadata.string(ARCHITECTURE)?;
    let name = name.ok_or_else(|| damaged(file, format!("it has no key {ARCHITECTURE}")))?;
    let has_experts =
        metadata.integer::<u64>(&format!("{name}.{EXPERTS}")).is_ok_and(|count| count > Some(0));
    let families = Family::all()
        .filter(|family| family.architecture == name || family.ollama_architecture == Some(name));
    let family = families.min_by_key(|family| family.has_experts != has_experts);
    let family = family.ok_or_else(|| unknown(file, "architecture", name))?;
    let mut keys = Keys::new(metadata, tensors, name, family.gguf_pairing);
    let spec = (family.from_gguf)(&mut keys)?;
    keys.refuse_settings()?;
    spec.check(file).and(Ok((family, spec.with_yarn_context())))
}

fn unknown(file: &str, key: &str, name: &str) -> surefoot_core::Error {
    unsupported_value(file, key, name, &Family::supported())
}
