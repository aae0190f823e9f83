//! From the command's `[NAME=]DIR[@MODEL]` to each adapter's name, its folder and the model that it belongs to.

use std::path::{Path, PathBuf};

use surefoot::{Error, ErrorKind, Result, Task, serving};

use super::names::Source;
use crate::config::Config;

pub struct Adapter {
    pub name: String,
    pub folder: PathBuf,
    /// Its model's place among the sources.
    pub base: usize,
}

pub fn read(config: &Config, sources: &[Source]) -> Result<Vec<Adapter>> {
    if config.adapters.is_empty() {
        return Ok(vec![]);
    }
    let (generators, mut adapters) = (generators(config, sources)?, Vec::<Adapter>::new());
    for argument in &config.adapters {
        let refusal = |why: String, fix: &str| {
            Error::new(ErrorKind::Usage, format!("cannot offer {argument}"), why, fix)
        };
        let (rest, named) = without_model(argument, sources);
        let (name, folder) = name_and_folder(rest);
        let mut taken = sources.iter().map(|it| &it.name).chain(adapters.iter().map(|it| &it.name));
        if name.is_empty() || taken.any(|taken| taken == name) {
            return Err(refusal(
                format!("the name {name:?} is empty or taken"),
                "Give it another, as NAME=DIR.",
            ));
        }
        let base = match (named, &generators[..]) {
            (Some(base), _) | (None, &[base]) => base,
            (None, []) => {
                if sources.is_empty() {
                    return Err(refusal("no model is named".into(), "Name the model that it belongs to."));
                }
                let fix = "To embed or rank with an adapter, name its folder as a model.";
                return Err(refusal("none of the models generates".into(), fix));
            }
            // A model of the same shape would take the adapter without an error, so this never guesses.
            (None, several) => trained_on(folder, several, sources)?.ok_or_else(|| {
                let names: Vec<_> = several.iter().map(|&place| sources[place].name.as_str()).collect();
                let why = format!("it could belong to any of {}", names.join(", "));
                refusal(why, &format!("Say which, as in {rest}@{}.", names[0]))
            })?,
        };
        adapters.push(Adapter { name: name.into(), folder: folder.into(), base });
    }
    Ok(adapters)
}

/// The places of the models that could take an adapter. A lone model says for itself if it cannot.
fn generators(config: &Config, sources: &[Source]) -> Result<Vec<usize>> {
    let mut places = vec![];
    for (place, source) in sources.iter().enumerate() {
        let task = || {
            source
                .task
                .map_or_else(|| serving::task(&serving::renamed(&config.preset.load, &source.path)), Ok)
        };
        if sources.len() == 1 || task()? == Task::Generate {
            places.push(place);
        }
    }
    Ok(places)
}

/// Takes `@MODEL` off the end, unless it is part of a folder's name.
fn without_model<'a>(argument: &'a str, sources: &[Source]) -> (&'a str, Option<usize>) {
    let before = |model: &str| argument.strip_suffix(model)?.strip_suffix('@');
    let split = |(place, source): (usize, &Source)| {
        Some((before(&source.name).or(before(&source.path))?, Some(place)))
    };
    let found = sources.iter().enumerate().find_map(split);
    found.filter(|_| !name_and_folder(argument).1.exists()).unwrap_or((argument, None))
}

fn name_and_folder(argument: &str) -> (&str, &Path) {
    let whole = Path::new(argument);
    match argument.split_once('=') {
        Some((name, folder)) if !whole.exists() => (name, folder.as_ref()),
        _ => (whole.file_name().and_then(|name| name.to_str()).unwrap_or(argument), whole),
    }
}

/// The one among `places` that the adapter's own settings name as its base.
fn trained_on(folder: &Path, places: &[usize], sources: &[Source]) -> Result<Option<usize>> {
    let Some(base) = serving::base_of_adapter(folder)? else { return Ok(None) };
    let real = |path: &str| Path::new(path).canonicalize().unwrap_or_else(|_| path.into());
    let mut found = places.iter().filter(|&&place| real(&sources[place].path) == real(&base));
    Ok(found.next().filter(|_| found.next().is_none()).copied())
}
