//! The tokenizer and the chat template that are saved beside an adapter, and then go before its model's.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use surefoot_core::{Error, ErrorKind, Result};
use surefoot_files::contents::Contents;
use surefoot_files::text_file::{self, damaged};

use crate::template_source::{self, FILES, PROCESSOR_FILE};
use crate::tokenizer::from_json::{MERGES, candidates};
use crate::tokenizer::names;

/// Such files by name, with their contents.
#[derive(Debug, Default)]
pub struct TextFiles(pub BTreeMap<String, Vec<u8>>);

impl TextFiles {
    /// Those that a folder has.
    pub fn in_folder(folder: &Path) -> Result<Self> {
        let (config, mut files) = (names::config(Contents::Folder(folder))?, BTreeMap::new());
        let settings = [names::CONFIG, names::SPECIAL_TOKENS, names::ADDED_TOKENS, "generation_config.json"];
        let others = settings.into_iter().chain([MERGES, PROCESSOR_FILE]).chain(FILES.map(|(_, file)| file));
        for name in candidates(&config).chain(others).filter(|name| folder.join(name).is_file()) {
            let path = folder.join(name);
            let unreadable = |error: std::io::Error| {
                let what = format!("cannot read {}", path.display());
                Error::new(ErrorKind::Io, what, error.to_string(), "Check its permissions.")
            };
            files.insert(name.to_owned(), fs::read(&path).map_err(unreadable)?);
        }
        Ok(Self(files))
    }

    /// Puts the template at `path`, a Jinja file or a tokenizer_config.json, in the place of any other.
    pub fn set_template(&mut self, path: &Path) -> Result<()> {
        let text = text_file::read(path, text_file::SETTINGS_LIMIT, ErrorKind::Input)?;
        let sources = match serde_json::from_str(&text) {
            Ok(config) => template_source::in_config(&config).map_err(|why| damaged(path, why))?.0,
            Err(_) => vec![("default".to_owned(), text)],
        };
        self.0.retain(|name, _| FILES.iter().all(|(_, file)| file != name));
        for (name, source) in sources {
            let file = FILES.iter().rfind(|(known, _)| *known == name);
            self.0.extend(file.map(|&(_, file)| (file.to_owned(), source.into_bytes())));
        }
        Ok(())
    }
}
