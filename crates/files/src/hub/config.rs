//! Hugging Face's environment variables, read as `huggingface_hub` reads them.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use surefoot_core::{Error, ErrorKind, Result};

use crate::text_file;

/// How long and how often the network is tried.
#[derive(Clone, Copy, Debug)]
pub struct Patience {
    /// For a connection, and for the start of an answer.
    pub answer: Duration,
    /// For each further piece of a file.
    pub piece: Duration,
    /// After a fault, counted afresh whenever a download gets further.
    pub retries: u32,
    /// Before the first retry. It doubles for each of the others.
    pub pause: Duration,
}

const TOKEN_VARIABLE: &str = "HF_TOKEN";

/// The access token.
pub(super) struct Token {
    /// No message ever shows it.
    pub(super) secret: String,
    /// Its variable or its file.
    source: String,
}

impl Token {
    /// What a refusal of the token means, and what to do.
    pub(super) fn refused(&self) -> (String, &'static str) {
        match self.source.as_str() {
            TOKEN_VARIABLE => (
                format!("the token in {TOKEN_VARIABLE} has expired or is not valid"),
                "Set HF_TOKEN to a valid token, or unset it and run `hf auth login`.",
            ),
            file => (format!("the login in {file} has expired or is not valid"), "Run `hf auth login`."),
        }
    }
}

type Variables = dyn Fn(&str) -> Option<OsString> + Send + Sync;

/// The environment, as a value.
pub struct HubConfig {
    variables: Box<Variables>,
    home: Option<PathBuf>,
    /// For a model that is not cached.
    pub patience: Patience,
}

impl HubConfig {
    /// That of this process.
    pub fn from_environment() -> Self {
        Self::new(Box::new(|name| std::env::var_os(name)), std::env::home_dir())
    }

    /// With these variables, for a user with this home folder.
    pub fn new(variables: Box<Variables>, home: Option<PathBuf>) -> Self {
        let seconds = |name, usual| {
            let given = variables(name).and_then(|text| text.to_str()?.trim().parse::<u64>().ok());
            Duration::from_secs(given.filter(|&seconds| seconds > 0).unwrap_or(usual).min(24 * 3600))
        };
        let patience = Patience {
            answer: seconds("HF_HUB_ETAG_TIMEOUT", 10),
            piece: seconds("HF_HUB_DOWNLOAD_TIMEOUT", 30),
            retries: 4,
            pause: Duration::from_millis(250),
        };
        Self { variables, home, patience }
    }

    /// The first of these variables that is set and not empty.
    fn first(&self, names: &[&str]) -> Option<OsString> {
        names.iter().find_map(|name| (self.variables)(name).filter(|value| !value.is_empty()))
    }

    pub(super) fn text(&self, names: &[&str]) -> Option<String> {
        self.first(names).map(|value| value.to_string_lossy().trim().to_owned())
    }

    fn flag(&self, names: &[&str]) -> bool {
        self.text(names)
            .is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_ascii_lowercase()))
    }

    fn path(&self, names: &[&str]) -> Option<PathBuf> {
        let path = PathBuf::from(self.first(names)?);
        Some(
            path.strip_prefix("~").ok().and_then(|rest| Some(self.home.as_ref()?.join(rest))).unwrap_or(path),
        )
    }

    fn hf_home(&self) -> Option<PathBuf> {
        let caches = || self.path(&["XDG_CACHE_HOME"]).or_else(|| Some(self.home.as_ref()?.join(".cache")));
        self.path(&["HF_HOME"]).or_else(|| Some(caches()?.join("huggingface")))
    }

    /// The folder that holds a folder for each repository.
    pub(super) fn cache(&self) -> Option<PathBuf> {
        self.path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).or_else(|| Some(self.hf_home()?.join("hub")))
    }

    pub(super) fn offline(&self) -> bool {
        self.flag(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
    }

    pub(super) fn endpoint(&self) -> String {
        self.text(&["HF_ENDPOINT"])
            .as_deref()
            .unwrap_or("https://huggingface.co")
            .trim_end_matches('/')
            .to_owned()
    }

    pub(super) fn token(&self) -> Result<Option<Token>> {
        const LONGEST_FILE: u64 = 10_000;
        if self.flag(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) {
            return Ok(None);
        }
        let file = self.path(&["HF_TOKEN_PATH"]).or_else(|| Some(self.hf_home()?.join("token")));
        let (token, source) = match (
            self.text(&[TOKEN_VARIABLE, "HUGGING_FACE_HUB_TOKEN"]),
            file.filter(|file| Path::exists(file)),
        ) {
            (Some(token), _) => (token, TOKEN_VARIABLE.to_owned()),
            (None, Some(file)) => (
                text_file::read(&file, LONGEST_FILE, ErrorKind::Io)?.trim().to_owned(),
                file.display().to_string(),
            ),
            (None, None) => return Ok(None),
        };
        if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            let why = "it has spaces, line breaks or characters that no token has";
            let fix = "Copy it again from https://huggingface.co/settings/tokens.";
            return Err(Error::new(ErrorKind::Usage, format!("cannot use the token in {source}"), why, fix));
        }
        Ok((!token.is_empty()).then_some(Token { secret: token, source }))
    }
}
