//! From the name that a user gives a model to its files on the local disk.

use std::path::Path;

use surefoot_core::Result;
use surefoot_files::locate::{HubName, locate_with};
use surefoot_files::message::cannot_find;
use surefoot_files::{Fetch, Location};

use crate::adapter::find_base;

/// Finds a path, `owner/name[@REVISION][:QUANT]` or `ollama:NAME:TAG`. A path that exists always wins.
pub fn locate(name: impl AsRef<Path>, fetch: &Fetch) -> Result<Location> {
    locate_with(name.as_ref(), |model| from_hub(model, fetch))
}

/// If `location` holds an adapter alone, finds or downloads the model that it names.
pub fn base_model(location: &Location, fetch: &Fetch) -> Result<Option<Location>> {
    find_base(location, &|name| locate(name, fetch))
}

/// [`locate`], but a model of the Hub must be in the cache.
#[cfg(all(feature = "hub", not(target_family = "wasm")))]
pub(crate) fn locate_offline(name: &str) -> Result<Location> {
    locate_with(Path::new(name), |model| {
        let location = crate::download::hub()?.in_cache(model, surefoot_files::Need::Everything);
        location.ok_or_else(|| cannot_find(model, "it is not downloaded", "Run it once."))
    })
}

#[cfg(all(feature = "hub", not(target_family = "wasm")))]
fn from_hub(model: &HubName, fetch: &Fetch) -> Result<Location> {
    crate::download::hub()?.fetch(model, fetch)
}

#[cfg(not(all(feature = "hub", not(target_family = "wasm"))))]
fn from_hub(model: &HubName, _: &Fetch) -> Result<Location> {
    let why = "there is no such file or folder, and this build cannot download models";
    Err(cannot_find(model, why, "Give a path, or build with the `hub` feature."))
}
