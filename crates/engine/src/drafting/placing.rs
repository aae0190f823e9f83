//! Finds room for a drafter beside its model.

use surefoot_core::{Footprint, Result};
use surefoot_devices::{Opened, Room};
use surefoot_models::Checkpoint;

use super::{Aide, without_head};
use crate::companions::Companion;
use crate::load_options::LoadOptions;
use crate::placing::Sharing;

impl LoadOptions {
    /// The shares of `rooms` once the drafter has its memory, on the device that leads `before`. A head that nobody asked
    /// for is left out where it would move the model or shorten its context.
    pub(crate) fn share_with_aide(
        &self,
        (opened, rooms): (&Opened, &mut [Room]),
        model: &Checkpoint,
        aide: &Aide,
        mut before: Sharing,
    ) -> Result<Sharing> {
        let (lead, mut takes) = (before.lead(rooms), vec![Footprint::default(); rooms.len()]);
        let with = aide.lay_out(&*rooms[lead].backend, &self.sizing, &before.layout).and_then(|own| {
            takes[lead] = own.footprint;
            let companion = Companion { name: aide.name().into(), is_required: aide.is_required(), takes };
            Ok((self.share_beside((opened, rooms), &aide.prepare(model), companion, &before)?, own))
        });
        match with {
            Ok((sharing, own)) => Ok(Sharing { aide: Some(own), ..sharing.with_sight_of(before) }),
            Err(error) if aide.is_required() => Err(error),
            Err(error) => {
                before.warnings.push(without_head(error.problem()));
                Ok(before)
            }
        }
    }
}
