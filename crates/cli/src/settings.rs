//! The user's file of settings, which gives a model a short name and defaults of its own.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use surefoot::serving::are_alike;
use surefoot::tools::{Recipe, full_name, read_text};
use surefoot::{Error, ErrorKind, Options, Result, given};
use toml::Spanned;

use crate::console;

const VARIABLE: &str = "SUREFOOT_SETTINGS";
const VERSION: u32 = 1;
const LARGEST_FILE: u64 = 1_000_000;
const LAYOUT: &str = "Each model's keys stand under [models.NAME]. A name with a dot or a slash needs quotes, as in [models.\"qwen3.5\"].";
const QUOTING: &str = "Write a path of Windows in single quotes, as in 'C:\\models\\model.gguf'.";

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    version: Option<Spanned<u32>>,
    #[serde(default)]
    models: BTreeMap<Spanned<String>, Table>,
}

/// A value that is not given is left to the model.
pub type Given<T> = Option<Spanned<T>>;

/// What the file says of one model.
#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    model: Given<String>,
    pub device: Given<String>,
    quant: Given<String>,
    pub kv_cache: Given<String>,
    pub context: Given<usize>,
    pub system: Given<String>,
    pub temperature: Given<f32>,
    pub top_k: Given<u32>,
    pub top_p: Given<f32>,
    pub min_p: Given<f32>,
    pub repeat_penalty: Given<f32>,
    pub presence_penalty: Given<f32>,
    pub frequency_penalty: Given<f32>,
    pub seed: Given<u64>,
}

/// A table, with its name and the model that it is for.
pub struct Entry {
    pub name: String,
    /// Its own name, unless that is a short one.
    pub model: String,
    pub table: Table,
}

#[derive(Default)]
pub struct Settings {
    path: PathBuf,
    pub entries: Vec<Entry>,
}

/// `None` if there is no home folder, or the variable is empty.
fn path() -> Option<PathBuf> {
    if let Some(path) = std::env::var_os(VARIABLE) {
        return (!path.is_empty()).then(|| path.into());
    }
    let folder =
        std::env::var_os(if cfg!(windows) { "APPDATA" } else { "XDG_CONFIG_HOME" }).map(PathBuf::from);
    let folder =
        folder.filter(|it| it.is_absolute()).or_else(|| Some(std::env::home_dir()?.join(".config")))?;
    Some(folder.join("surefoot").join("settings.toml")).filter(|path| path.symlink_metadata().is_ok())
}

impl Settings {
    /// The user's, or none if there is no such file.
    pub fn read() -> Result<Self> {
        let Some(path) = path() else { return Ok(Self::default()) };
        Self::parse(&read_text(&path, LARGEST_FILE, ErrorKind::Input)?, path)
    }

    fn parse(text: &str, path: PathBuf) -> Result<Self> {
        let fault = |at: usize, why: &dyn Display, fix: &str| {
            let line = 1 + text.bytes().take(at).filter(|&byte| byte == b'\n').count();
            Error::new(
                ErrorKind::Input,
                format!("cannot use line {line} of {}", path.display()),
                why.to_string(),
                fix,
            )
        };
        let file: File = toml::from_str(text).map_err(|error| {
            let (at, why) =
                (error.span().map_or(0, |span| span.start), error.message().replace("field", "key"));
            let is_escape = why.contains("escape") || why.contains("unicode");
            fault(at, &why, if is_escape { QUOTING } else { LAYOUT })
        })?;
        if let Some(version) = file.version.filter(|it| *it.get_ref() != VERSION) {
            let why = format!("this Surefoot reads version {VERSION} of the file");
            return Err(fault(version.span().start, &why, "Update Surefoot."));
        }
        let mut entries = Vec::<Entry>::new();
        for (name, table) in file.models {
            table.check().map_err(|(at, error)| fault(at, &error.problem().why(), error.problem().fix()))?;
            let (at, name) = (name.span().start, name.into_inner());
            if name.is_empty() || entries.iter().any(|it| it.name.eq_ignore_ascii_case(&name)) {
                return Err(fault(
                    at,
                    &"the name is empty, or differs from another only in case",
                    "Choose another.",
                ));
            }
            let model = table.model.as_ref().map_or_else(|| name.clone(), |it| beside(&path, it.get_ref()));
            entries.push(Entry { name, model, table });
        }
        Ok(Self { path, entries })
    }

    /// The entry whose name this is. If a file or a folder has the name, that is always what it means.
    fn named(&self, name: &str) -> Option<&Entry> {
        self.entries
            .iter()
            .find(|it| it.name.eq_ignore_ascii_case(name) && it.name != it.model && !Path::new(name).exists())
    }

    /// The full name of the model that `name` means, and its entry if it has one.
    pub fn resolve(&self, name: &str) -> Result<(String, Option<&Entry>)> {
        let short = self.named(name);
        let full = full_name(short.map_or(name, |it| &it.model))?;
        let own = || self.entries.iter().find(|it| it.name == it.model && are_alike(&it.name, &full));
        let entry = short.or_else(own);
        Ok((full, entry))
    }

    /// Replaces `name` with the model's full one, lets `take` fill in its defaults, and says what has changed.
    pub fn apply(&self, name: &mut String, take: impl FnOnce(&Table, &mut Filler)) -> Result<()> {
        let ((full, entry), mut filler) = (self.resolve(name)?, Filler::default());
        if full != *name {
            console::note(format!("model: {full}"));
        }
        if let Some(entry) = entry {
            take(&entry.table, &mut filler);
            self.announce(entry, &filler);
        }
        *name = full;
        Ok(())
    }

    /// Says which of an entry's defaults were taken.
    pub fn announce(&self, entry: &Entry, Filler(taken): &Filler) {
        if !taken.is_empty() {
            console::note(format!(
                "settings for {} from {}: {}",
                entry.name,
                self.path.display(),
                taken.join(", ")
            ));
        }
    }
}

/// A path in the file starts from the file's folder, or with `~` from the home folder.
fn beside(file: &Path, model: &str) -> String {
    let home = || Some(std::env::home_dir()?.join(Path::new(model).strip_prefix("~").ok()?));
    let path = home().or_else(|| Some(file.parent()?.join(model)).filter(|path| path.exists()));
    path.map_or_else(|| model.into(), |path| path.to_string_lossy().into_owned())
}

impl Table {
    pub fn quant(&self) -> Option<Recipe> {
        self.quant.as_ref()?.get_ref().parse().ok()
    }

    /// Refuses a value that no command would take, and tells where it stands.
    fn check(&self) -> Result<(), (usize, Error)> {
        fn each<T>(given: &Given<T>, check: impl Fn(&T) -> Result<()>) -> Result<(), (usize, Error)> {
            given.iter().try_for_each(|it| check(it.get_ref()).map_err(|error| (it.span().start, error)))
        }
        let require = |holds: bool, why: &str, fix: &str| {
            holds.then_some(()).ok_or_else(|| Error::new(ErrorKind::Input, "", why, fix))
        };
        each(&self.model, |it| {
            require(
                !it.is_empty() && !it.contains(char::is_control),
                "the model's name is empty or has a control character",
                QUOTING,
            )
        })?;
        each(&self.device, |it| it.parse::<surefoot::devices::Request>().map(drop))?;
        each(&self.quant, |it| it.parse::<Recipe>().map(drop))?;
        each(&self.kv_cache, |it| {
            require(
                ["f16", "q8_0"].contains(&&*it.to_lowercase()),
                "that is no format of the cache",
                "Use f16 or q8_0.",
            )
        })?;
        each(&self.context, |&it| require(it > 0, "a context of 0 holds nothing", "Leave it out."))?;
        macro_rules! sampling {
            ($($key:ident)*) => { $(each(&self.$key, |&it| given!(Options::new(), $key: Some(it)).check())?;)* };
        }
        sampling!(temperature top_k top_p min_p repeat_penalty presence_penalty frequency_penalty);
        Ok(())
    }
}

/// Fills in what the command line left out, and keeps the keys of what it has filled.
#[derive(Default)]
pub struct Filler(Vec<&'static str>);

impl Filler {
    pub fn fill<T: Clone>(&mut self, key: &'static str, flag: &mut Option<T>, given: &Given<T>) {
        self.fill_with(key, flag, given.as_ref().map(|it| it.get_ref().clone()));
    }

    pub fn fill_with<T>(&mut self, key: &'static str, flag: &mut Option<T>, value: Option<T>) {
        if flag.is_none() && value.is_some() {
            *flag = value;
            self.0.push(key);
        }
    }
}

/// `fill!(filler, table, arguments => KEY..)` fills each of those fields of `arguments` from the table's key of that name.
macro_rules! fill {
    ($filler:expr, $table:expr, $arguments:expr => $($key:ident)*) => {{
        $($filler.fill(stringify!($key), &mut $arguments.$key, &$table.$key);)*
    }};
}
pub(crate) use fill;
