//! A model's small files by name, so that one reader serves a folder and files that are held in memory.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use surefoot_core::{ErrorKind, Result};

use crate::location::file_name;
use crate::text_file::{self, SETTINGS_LIMIT, damaged, parse_json, present};

/// Where the files are.
#[derive(Clone, Copy)]
pub enum Contents<'a> {
    /// In this folder.
    Folder(&'a Path),
    /// In memory, by their paths within a folder.
    Memory(&'a BTreeMap<String, Vec<u8>>),
}

impl Contents<'_> {
    /// For messages.
    pub fn path(self, name: &str) -> PathBuf {
        match self {
            Self::Folder(folder) => folder.join(name),
            Self::Memory(_) => name.into(),
        }
    }

    /// Whether there is such a file.
    pub fn has(self, name: &str) -> bool {
        match self {
            Self::Folder(folder) => present(&folder.join(name)),
            Self::Memory(files) => files.contains_key(name),
        }
    }

    /// `limit` bounds what is read from a disk.
    pub fn bytes(self, name: &str, limit: u64) -> Result<Vec<u8>> {
        let path = self.path(name);
        match self {
            Self::Folder(_) => text_file::read_bytes(&path, limit, ErrorKind::Model),
            Self::Memory(files) => files.get(name).cloned().ok_or_else(|| damaged(&path, "it is missing")),
        }
    }

    /// The same, as text.
    pub fn text(self, name: &str, limit: u64) -> Result<String> {
        text_file::decode_file(&self.path(name), self.bytes(name, limit)?, ErrorKind::Model)
    }

    /// What a JSON file holds, if there is such a file.
    pub fn json<T: DeserializeOwned>(self, name: &str) -> Result<Option<T>> {
        self.has(name).then(|| parse_json(&self.path(name), &self.text(name, SETTINGS_LIMIT)?)).transpose()
    }

    /// The object in a JSON file; an empty one if there is no such file.
    pub fn settings(self, name: &str) -> Result<Map<String, Value>> {
        Ok(self.json(name)?.unwrap_or_default())
    }
}

/// The object in one of a model's JSON files; an empty one if the model has no such file.
pub fn settings(path: &Path) -> Result<Map<String, Value>> {
    Contents::Folder(path.parent().unwrap_or(path)).settings(&file_name(path))
}
