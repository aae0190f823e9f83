//! Finds room for a drafter beside its model.

use surefoot_core::{Error, ErrorKind, Result, setting};
use surefoot_devices::Opened;
use surefoot_models::Checkpoint;

use super::{Aide, without_head};
use crate::load_options::LoadOptions;
use crate::placing::{Placed, Sharing};

impl LoadOptions {
    /// As [`place`](Self::place). A head that nobody asked for never moves the model elsewhere, or shortens its context.
    pub(crate) fn place_with(
        &self,
        opened: Opened,
        model: &Checkpoint,
        aide: Option<&Aide>,
    ) -> Result<Placed> {
        let Some(aide) = aide else { return self.place(opened, model) };
        self.place_by(opened, model, |opened| {
            let mut alone = self.share_out(opened, &opened.rooms(), model)?;
            match self.share_with(opened, model, aide, &alone) {
                Err(error) if !aide.is_required() => {
                    alone.warnings.push(without_head(error.problem()));
                    Ok(alone)
                }
                sharing => sharing,
            }
        })
    }

    /// The shares once the drafter has its memory, on the device that leads when the model is `alone`.
    fn share_with(
        &self,
        opened: &Opened,
        model: &Checkpoint,
        aide: &Aide,
        alone: &Sharing,
    ) -> Result<Sharing> {
        let (mut rooms, lead) = (opened.rooms(), &alone.shares[0].id);
        let place = rooms.iter().position(|room| room.backend.describe().id == *lead).unwrap_or(0);
        let own = aide.lay_out(&*rooms[place].backend, &self.sizing, &alone.layout)?;
        rooms[place].free = rooms[place].free.map(|free| free.saturating_sub(own.footprint.total()));
        let no_room = |why: &str| {
            let fix =
                format!("Free some memory, or use {} or a shorter {}.", setting("quant"), setting("context"));
            Error::new(ErrorKind::OutOfMemory, format!("{lead} has no room for {}", aide.name()), why, fix)
        };
        let mut sharing =
            self.share_out(opened, &rooms, &aide.prepare(model)).map_err(|error| match error.kind() {
                ErrorKind::OutOfMemory => {
                    no_room(&format!("beside it, the model does not fit: {}", error.problem().why()))
                }
                _ => error,
            })?;
        let [context, before] = [&sharing, alone].map(|it| it.layout.plan.limits().context);
        if sharing.shares[0].id != *lead {
            return Err(no_room("the model's output matrix would have to leave"));
        }
        if !aide.is_required() && context < before.min(self.sizing.wanted_context(model.spec())?) {
            return Err(no_room(&format!("the context would be {context} tokens, not {before}")));
        }
        let (share, footprint) = (&mut sharing.shares[0], &mut sharing.layout.footprint);
        (share.weights, share.memory) =
            (share.weights + own.footprint.weights, share.memory + own.footprint.total());
        share.holds += &format!(", and {}", aide.name());
        footprint.weights += own.footprint.weights;
        (footprint.cache, footprint.scratch) =
            (footprint.cache + own.footprint.cache, footprint.scratch + own.footprint.scratch);
        sharing.aide = Some(own);
        Ok(sharing)
    }
}
