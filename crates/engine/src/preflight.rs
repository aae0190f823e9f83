//! Places a model by its headers before its weights are downloaded, so that one that fits nowhere costs no download.
//!
//! Only the Hub's client starts this, and only for weights that it is about to fetch. A model on disk is not read twice.

use std::sync::{Mutex, OnceLock, PoisonError};

use surefoot_core::{Error, ErrorKind, Result};
use surefoot_devices::Opened;
use surefoot_files::{Fetch, Location, Need};
use surefoot_models::Checkpoint;

use crate::load::other_kind;
use crate::load_options::LoadOptions;

/// Settles on a device, from the open one on, for the model whose headers are at the location.
pub type Place<'a> = &'a (dyn Fn(&LoadOptions, Opened, &Location) -> Result<Opened> + Sync);

impl LoadOptions {
    /// As [`locate`](Self::locate), but no weights are downloaded until `place` has found a device for them.
    pub fn locate_placed(
        &self,
        opened: Opened,
        name: &str,
        need: Need,
        place: Place<'_>,
    ) -> Result<(Opened, Location)> {
        self.placing(opened, need, place, |fetch| surefoot_models::locate(name, fetch))
    }

    /// The same for [`base_model`](Self::base_model).
    pub(crate) fn base_model_placed(
        &self,
        opened: Opened,
        location: &Location,
        need: Need,
        place: Place<'_>,
    ) -> Result<(Opened, Option<Location>)> {
        self.placing(opened, need, place, |fetch| surefoot_models::base_model(location, fetch))
    }

    /// The same for [`resolve`](Self::resolve). `place` is given the options that apply the adapter.
    pub fn resolve_placed(
        &self,
        opened: Opened,
        location: &Location,
        need: Need,
        place: Place<'_>,
    ) -> Result<(Opened, (Location, Self))> {
        let adapted = |_: &Self, opened, base: &Location| place(&self.with_adapter(location)?, opened, base);
        let (opened, base) = self.base_model_placed(opened, location, need, &adapted)?;
        Ok((opened, self.resolved(location, base)?))
    }

    /// The [`Place`] of a model that generates.
    pub fn place_headers(&self, opened: Opened, headers: &Location) -> Result<Opened> {
        let checkpoint =
            Checkpoint::open_headers(headers).map_err(|error| other_kind(headers).unwrap_or(error))?;
        let placed = self.place(opened, &self.lora.adapt(checkpoint)?)?;
        #[cfg(not(target_family = "wasm"))]
        self.confine_host_cache(&placed.opened, &placed.shares)?;
        Ok(placed.opened)
    }

    fn placing<T>(
        &self,
        opened: Opened,
        need: Need,
        place: Place<'_>,
        find: impl FnOnce(&Fetch) -> Result<T>,
    ) -> Result<(Opened, T)> {
        if cfg!(target_family = "wasm") {
            return Ok((opened, self.fetching(need, find)?));
        }
        let (device, refusal) = (Mutex::new(Some(opened)), OnceLock::new());
        let slot = || device.lock().unwrap_or_else(PoisonError::into_inner);
        // A refusal uses the device up, and the client may then try a newer commit.
        let take = || slot().take().map_or_else(|| self.open_device(), Ok);
        let keep = |error: &Error| {
            if error.kind() != ErrorKind::Model {
                refusal.get_or_init(|| error.clone());
            }
        };
        let before_weights = |headers: &Location| {
            let opened = place(self, take()?, headers).inspect_err(keep)?;
            *slot() = Some(opened);
            Ok(())
        };
        let found =
            self.fetching(need, |fetch| find(&Fetch { before_weights: Some(&before_weights), ..*fetch }));
        // Those who find files reword an error as a fault of the files, which a lack of memory is not.
        let found = found.map_err(|error| refusal.get().cloned().unwrap_or(error))?;
        Ok((take()?, found))
    }
}
