//! From the command's arguments to the models on offer, each with its name.

use std::path::Path;

use surefoot::serving::{Entry, is_folder_of_models, models_in};
use surefoot::{Error, ErrorKind, Result, Task};

/// Ollama's tag for a name that has none.
pub const LATEST: &str = ":latest";

pub struct Source {
    pub name: String,
    /// What the library takes to find it.
    pub path: String,
    /// Known for a model in a folder, which is loaded on demand.
    pub task: Option<Task>,
}

pub fn sources(arguments: &[String]) -> Result<Vec<Source>> {
    let mut sources = vec![];
    for argument in arguments {
        let path = Path::new(argument);
        if is_folder_of_models(path) {
            sources.extend(in_folder(path)?);
        } else {
            let stem = path.file_stem().filter(|_| path.is_file()).and_then(|stem| stem.to_str());
            let name = stem.unwrap_or(argument).into();
            sources.push(Source { name, path: argument.clone(), task: None });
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

/// Whether Ollama would know the model `own` as `asked`.
pub fn is_in_ollama(own: &str, asked: &str) -> bool {
    let [own, asked] = [own, asked].map(|name| name.strip_suffix(LATEST).unwrap_or(name));
    own == asked || own.strip_prefix("ollama:") == Some(asked)
}

/// Each is named by its path within the folder, a file without its extension.
fn in_folder(folder: &Path) -> Result<Vec<Source>> {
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
                sources.push(Source { name, path: path.into(), task: Some(support.task) });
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

#[cfg(test)]
mod tests {
    use super::is_in_ollama;

    #[test]
    fn a_model_of_ollamas_store_has_its_name_there_and_no_other_tag() {
        assert!(is_in_ollama("ollama:qwen3:8b", "qwen3:8b") && is_in_ollama("ollama:qwen3:latest", "qwen3"));
        assert!(!is_in_ollama("ollama:qwen3:8b", "qwen3") && !is_in_ollama("qwen3", "qwen3:8b"));
    }
}
