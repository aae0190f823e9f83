//! Finds room for what lies beside a model: a vision tower, and a drafter. Their memory is set aside before the model is sized.

use surefoot_core::{Error, ErrorKind, Footprint, Result, setting};
use surefoot_devices::{Opened, Room};
use surefoot_files::{Location, Need};
use surefoot_models::Checkpoint;

use crate::drafting::Aide;
use crate::load_options::LoadOptions;
use crate::placing::{Placed, Sharing};

/// Those of one model, whose headers have been read.
pub(crate) struct Companions {
    pub aide: Option<Aide>,
    /// Or why it has none.
    #[cfg(all(feature = "images", not(target_family = "wasm")))]
    pub tower: Result<surefoot_models::Tower, surefoot_core::Problem>,
    warning: Option<surefoot_core::Problem>,
}

/// What one of them takes.
#[derive(Clone)]
pub(crate) struct Companion {
    /// As a placement names it.
    pub name: String,
    /// Otherwise it may not shorten the model's context.
    pub is_required: bool,
    /// In each of the rooms.
    pub takes: Vec<Footprint>,
}

impl LoadOptions {
    pub(crate) fn companions(
        &self,
        location: &Location,
        model: &Checkpoint,
        need: Need,
    ) -> Result<Companions> {
        let (aide, warning) = self.aide(location, model, need)?;
        Ok(Companions {
            aide,
            #[cfg(all(feature = "images", not(target_family = "wasm")))]
            tower: self.tower(location, model)?,
            warning,
        })
    }

    /// As [`place`](Self::place).
    pub(crate) fn place_with(
        &self,
        opened: Opened,
        model: &Checkpoint,
        companions: &Companions,
    ) -> Result<Placed> {
        let mut placed = self.place_by(opened, model, |opened| self.share_with(opened, model, companions))?;
        placed.warnings.extend(companions.warning.clone());
        Ok(placed)
    }

    /// The tower goes first: without it some work is refused, and without a head it is only slower.
    pub(crate) fn share_with(
        &self,
        opened: &Opened,
        model: &Checkpoint,
        companions: &Companions,
    ) -> Result<Sharing> {
        let mut rooms = opened.rooms();
        let (sharing, options) = (self.share_out(opened, &rooms, model)?, self.clone());
        #[cfg(all(feature = "images", not(target_family = "wasm")))]
        let (sharing, options) = match &companions.tower {
            Ok(tower) => self.share_with_tower((opened, &mut rooms), model, tower, sharing)?,
            Err(lack) => (Sharing { sighted: Some(Err(lack.clone())), ..sharing }, options),
        };
        match &companions.aide {
            Some(aide) => options.share_with_aide((opened, &mut rooms), model, aide, sharing),
            None => Ok(sharing),
        }
    }

    /// The shares of `rooms` with one more companion than `before`. If there are any, the rooms then lack its memory.
    pub(crate) fn share_beside(
        &self,
        (opened, rooms): (&Opened, &mut [Room]),
        model: &Checkpoint,
        companion: Companion,
        before: &Sharing,
    ) -> Result<Sharing> {
        let (lead, mut left) = (&before.shares[0].id, rooms.to_vec());
        for (room, taken) in left.iter_mut().zip(&companion.takes) {
            room.free = room.free.map(|free| free.saturating_sub(taken.total()));
        }
        let no_room = |why: &str| {
            let fix =
                format!("Free some memory, or use {} or a shorter {}.", setting("quant"), setting("context"));
            Error::new(ErrorKind::OutOfMemory, format!("{lead} has no room for {}", companion.name), why, fix)
        };
        let mut sharing = self.share_out(opened, &left, model).map_err(|error| match error.kind() {
            ErrorKind::OutOfMemory => {
                no_room(&format!("beside it, the model does not fit: {}", error.problem().why()))
            }
            _ => error,
        })?;
        let [context, earlier] = [&sharing, before].map(|it| it.layout.plan.limits().context);
        if sharing.shares[0].id != *lead {
            return Err(no_room("the model's output matrix would have to leave"));
        }
        if !companion.is_required && context < earlier.min(self.sizing.wanted_context(model.spec())?) {
            return Err(no_room(&format!("the context would be {context} tokens, not {earlier}")));
        }
        rooms.clone_from_slice(&left);
        before.companions.iter().cloned().chain([companion]).for_each(|it| sharing.add(rooms, it));
        Ok(sharing)
    }
}

impl Sharing {
    /// Which of `rooms` has the head.
    pub(crate) fn lead(&self, rooms: &[Room]) -> usize {
        rooms.iter().position(|room| room.backend.describe().id == self.shares[0].id).unwrap_or(0)
    }

    /// With the tower that `before` had.
    pub(crate) fn with_sight_of(self, _before: Self) -> Self {
        Self {
            #[cfg(all(feature = "images", not(target_family = "wasm")))]
            sighted: _before.sighted,
            ..self
        }
    }

    fn add(&mut self, rooms: &[Room], companion: Companion) {
        for (room, own) in rooms.iter().zip(&companion.takes) {
            let (id, layout) = (room.backend.describe().id, &mut self.layout);
            let Some(share) = self.shares.iter_mut().find(|share| share.id == id) else { continue };
            (share.weights, share.memory) = (share.weights + own.weights, share.memory + own.total());
            let Footprint { weights, cache, scratch } = layout.footprint;
            layout.footprint = Footprint {
                weights: weights + own.weights,
                cache: cache + own.cache,
                scratch: scratch + own.scratch,
            };
            layout.needed += own.total();
        }
        self.shares[0].holds += &format!(", and {}", companion.name);
        self.companions.push(companion);
    }
}
