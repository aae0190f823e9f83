//! From the command's arguments to the models on offer, each with its name.

use std::path::Path;

use surefoot::serving::{Entry, full_name, is_folder_of_models, models_in};
use surefoot::{Error, ErrorKind, Result, Task};

use crate::config::{Config, Named, Preset};

pub struct Source<'a> {
    pub name: String,
    /// What the library takes to find it.
    pub path: String,
    /// Known for a model in a folder, which is loaded on demand.
    pub task: Option<Task>,
    pub preset: &'a Preset,
}

pub fn sources(config: &Config) -> Result<Vec<Source<'_>>> {
    let mut sources = vec![];
    for argument in &config.models {
        let path = Path::new(argument);
        let alias = config.named.iter().find(|it| it.is_alias() && it.name.eq_ignore_ascii_case(argument));
        if is_folder_of_models(path) {
            sources.extend(in_folder(path, config)?);
        } else if let Some(Named { name, model, preset }) = alias.filter(|_| !path.exists()) {
            sources.push(Source { name: name.clone(), path: full_name(model)?, task: None, preset });
        } else {
            let (stem, path) = (
                path.file_stem().filter(|_| path.is_file()).and_then(|stem| stem.to_str()),
                full_name(argument)?,
            );
            sources.push(Source {
                name: stem.unwrap_or(&path).into(),
                preset: config.preset_of(&path),
                path,
                task: None,
            });
        }
    }
    for (index, source) in sources.iter().enumerate() {
        if let Some(other) = sources[..index].iter().find(|other| other.name == source.name) {
            let why = format!("{} and {} would both be called {}", other.path, source.path, source.name);
            let fix = "Rename one, or leave it out.";
            return Err(Error::new(ErrorKind::Usage, "cannot name the models", why, fix));
        }
    }
    Ok(sources)
}

/// Each is named by its path within the folder, a file without its extension.
fn in_folder<'a>(folder: &Path, config: &'a Config) -> Result<Vec<Source<'a>>> {
    let unusable = |why: String, fix| {
        Error::new(ErrorKind::Model, format!("cannot serve {}", folder.display()), why, fix)
    };
    // An absolute path is never taken for a name on the Hub, even when its file has gone.
    let top =
        std::path::absolute(folder).map_err(|error| unusable(error.to_string(), "Give its full path."))?;
    let mut sources = vec![];
    for Entry { path, support, .. } in models_in(&top)? {
        let mut name = path.strip_prefix(&top).unwrap_or(&path).to_owned();
        if !path.is_dir() && name.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
        {
            name.set_extension("");
        }
        match (support, name.to_str().zip(path.to_str())) {
            (Ok(support), Some((name, path))) => {
                let name = name.replace(std::path::MAIN_SEPARATOR, "/");
                sources.push(Source {
                    name,
                    path: path.into(),
                    task: Some(support.task),
                    preset: config.preset_of(path),
                });
            }
            (Ok(_), None) => tracing::warn!("{} is not offered: its name is not Unicode.", path.display()),
            (Err(problem), _) => tracing::warn!("{} is not offered: {problem}", path.display()),
        }
    }
    if sources.is_empty() {
        let fix = "`surefoot models DIR` lists what is there.";
        return Err(unusable("it has no model that can be run".into(), fix));
    }
    Ok(sources)
}
