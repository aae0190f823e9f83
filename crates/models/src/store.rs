//! Keeps the models on this machine: finds one by a shorter name, updates it, and removes it.

use std::path::Path;

use surefoot_core::{Error, ErrorKind, Result};
use surefoot_files::hub::{Pulled, Removal};
use surefoot_files::locate::HubName;
use surefoot_files::message::{cannot_find, printable};
use surefoot_files::names::matching;
use surefoot_files::{Download, Fetch, Images, Location, Need};

use crate::catalog::{self, Place};
use crate::download::hub;
use crate::quantize::Quantization;

/// The full name of the model on this machine that `name` means: without its owner, or in another case. Any other
/// name stays as it is, and so does a path that exists.
pub fn full_name(name: &str) -> Result<String> {
    let on_hub = HubName::parse(name);
    let is_cached = on_hub.is_some_and(|model| hub().is_ok_and(|hub| hub.has(model.repository)));
    if is_cached
        || name.is_empty()
        || name.starts_with("ollama:")
        || Path::new(name).symlink_metadata().is_ok()
    {
        return Ok(name.into());
    }
    let mut known = catalog::stored();
    known.retain(|model| model.has_weights() && (on_hub.is_none() || model.place == Place::Hub));
    let found = matching(known.iter().map(|model| &*model.name), |name| name, name);
    let repository =
        |name: &str| HubName::parse(name).map(|model| HubName { choice: None, ..model }.to_string());
    match found[..] {
        [] => Ok(name.into()),
        [only] => Ok(only.into()),
        // Among one repository's quantizations, its own name chooses.
        [first, ..] => repository(first)
            .filter(|it| found.iter().all(|name| repository(name).as_ref() == Some(it)))
            .ok_or_else(|| {
                let why = format!("it may mean any of {}", printable(&found.join(", ")));
                cannot_find(printable(name), why, "Give the full name.")
            }),
    }
}

/// `name` as one of the Hub, or why it cannot be pulled or removed, as `verb` says.
fn of_hub<'a>(name: &'a str, verb: &str) -> Result<HubName<'a>> {
    let refusal = |why: &str, fix: &str| {
        Err(Error::new(ErrorKind::Usage, format!("cannot {verb} {}", printable(name)), why, fix))
    };
    match (name.strip_prefix("ollama:"), HubName::parse(name)) {
        _ if Path::new(name).exists() => refusal(
            "it is a file or a folder of yours",
            "Only models of Hugging Face's cache are managed here.",
        ),
        (Some(own), _) => {
            let command = if verb == "remove" { "rm" } else { verb };
            refusal("Ollama's store is only read", &format!("Run `ollama {command} {}`.", printable(own)))
        }
        (None, Some(model)) => Ok(model),
        (None, None) => Err(surefoot_files::locate::not_found(name)),
    }
}

/// Downloads the newest revision of the Hub's model with this [`full_name`], with all that any command needs of it, and
/// gives its name too.
pub fn pull(name: &str, progress: &(dyn Fn(Download<'_>) + Sync)) -> Result<(String, Pulled)> {
    let (hub, check) = (hub()?, Quantization::check);
    // A name with no quantization goes on meaning the one that is here.
    let name = match &matching(hub.cached_models(), |model| &model.0, name)[..] {
        [(only, _)] if HubName::parse(name).is_some() => only.clone(),
        _ => name.to_owned(),
    };
    let fetch =
        Fetch { progress: Some(progress), images: Images::IfPossible, ..Fetch::new(Need::Everything) };
    let accept = |location: &Location| {
        crate::base_model(location, &fetch).and_then(|_| catalog::support(location)).map(drop)
    };
    let pulled =
        hub.pull(&of_hub(&name, "pull")?, &Fetch { before_weights: Some(&check), ..fetch }, &accept)?;
    Ok((name, pulled))
}

/// What removing the Hub's model with this [`full_name`] would delete, and the names of the models that go.
pub fn removal(name: &str) -> Result<(Removal, Vec<String>)> {
    let (hub, model) = (hub()?, of_hub(name, "remove")?);
    let (removal, mut going) = (hub.removal(&model)?, hub.cached_models());
    going.retain(|(name, _)| {
        removal.is_whole() && HubName::parse(name).is_some_and(|it| it.repository == model.repository)
    });
    Ok((removal, going.into_iter().map(|model| model.0).collect()))
}
