//! The files of an embedding model, on disk or in memory.

use std::collections::BTreeMap;
use std::path::Path;

use surefoot_core::Result;
use surefoot_files::contents::Contents;
use surefoot_files::folder::{self, WEIGHTS_KEY, named_weights};
use surefoot_files::gguf::{Gguf, MAGIC};
use surefoot_files::message::{printable, shown, unsupported};
use surefoot_files::safetensors::{self, SINGLE_FILE};
use surefoot_files::source::Source;
use surefoot_files::tensor::Extent;
use surefoot_files::text_file::SETTINGS_LIMIT;
use surefoot_files::{ADAPTER_FILES, Location, StoredTensor};
use surefoot_text::Tokenizer;

use crate::adapter::{AdapterConfig, Saved, has_adapter};
use crate::config::Config;

/// Where a model comes from.
#[derive(Clone)]
pub enum Files {
    /// The local disk.
    Disk(Location),
    /// The contents of one GGUF file, or of a model's folder by paths such as `1_Pooling/config.json`.
    Memory(BTreeMap<String, Vec<u8>>),
}

impl Files {
    /// For messages.
    pub(super) fn name(&self) -> String {
        match self {
            Self::Disk(location) => shown(location.path()),
            Self::Memory(_) => "the model in memory".to_owned(),
        }
    }

    pub(super) fn contents(&self) -> Contents<'_> {
        match self {
            Self::Disk(location) => Contents::Folder(location.folder()),
            Self::Memory(files) => Contents::Memory(files),
        }
    }

    /// The model as GGUF, if it is in that format.
    pub(super) fn gguf(&mut self, extent: Extent) -> Result<Option<Gguf>> {
        match self {
            Self::Disk(Location::Gguf(path)) => Gguf::read(path, extent).map(Some),
            Self::Memory(files)
                if files.len() == 1 && files.values().all(|file| file.starts_with(&MAGIC)) =>
            {
                files.pop_first().map(|(name, bytes)| Gguf::from_bytes(&printable(&name), bytes)).transpose()
            }
            _ => Ok(None),
        }
    }

    /// The text of a settings file, if the model has it.
    pub(super) fn text(&self, file: &str) -> Result<Option<String>> {
        self.contents().has(file).then(|| self.contents().text(file, SETTINGS_LIMIT)).transpose()
    }

    /// The object in a file; an empty one if the model has no such file.
    pub(super) fn settings<'a>(&self, file: &'a str) -> Result<Config<'a>> {
        Ok(Config { file, values: self.contents().json(file)?.unwrap_or_default() })
    }

    /// The object in a file that must be there.
    pub(super) fn required<'a>(&self, file: &'a str) -> Result<Config<'a>> {
        Ok(Config { file, values: self.contents().json(file)?.ok_or_else(|| self.lacks(file))? })
    }

    fn lacks(&self, file: &str) -> surefoot_core::Error {
        let why = format!("it has no {}", printable(file));
        unsupported(&self.name(), why, "Get all of the model's files, those in its subfolders too.")
    }

    /// The tensors in a subfolder; those of the model itself for "".
    pub(super) fn tensors(&mut self, folder: &str, extent: Extent) -> Result<Vec<StoredTensor>> {
        match self {
            Self::Disk(location) if folder.is_empty() => folder::tensors(location, extent),
            Self::Disk(_) => folder::tensors(&Location::Folder(self.contents().path(folder)), extent),
            Self::Memory(_) => {
                let config = self.settings("config.json")?;
                let file = match folder {
                    "" => named_weights(Path::new(config.file), config.get(WEIGHTS_KEY))?
                        .unwrap_or(SINGLE_FILE)
                        .into(),
                    _ => format!("{folder}/{SINGLE_FILE}"),
                };
                safetensors::parse(&self.take_source(&file)?, extent)
            }
        }
    }

    /// Moves a file of weights out of memory.
    fn take_source(&mut self, file: &str) -> Result<Source> {
        let bytes = if let Self::Memory(files) = self { files.remove(file) } else { None };
        Source::from_bytes(&printable(file), bytes.ok_or_else(|| self.lacks(file))?)
    }

    /// The adapter among the files, if there is one.
    pub(super) fn adapter(&mut self) -> Result<Option<Saved>> {
        if let Self::Disk(location) = self {
            return has_adapter(location).then(|| Saved::open(location.folder())).transpose();
        }
        let [weights, config] = ADAPTER_FILES;
        let Some(keys) = self.contents().json(config)? else { return Ok(None) };
        Saved::new("in memory", AdapterConfig::new(Path::new(config), keys)?, &self.take_source(weights)?)
            .map(Some)
    }

    /// Whether the files include a tokenizer, which an adapter's need not.
    pub(super) fn has_tokenizer(&self) -> bool {
        let Self::Disk(location) = self else { return true };
        Tokenizer::is_in(location.folder())
    }

    /// The tokenizer of a model that is not GGUF.
    pub(super) fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::from_contents(self.contents())
    }
}
