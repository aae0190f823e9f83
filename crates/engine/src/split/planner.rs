//! Sizes a model that spans devices. It tries ever smaller steps and states until a [`Search`] finds shares for one.

use std::sync::Arc;

use surefoot_core::split::Shares;
use surefoot_core::{Bytes, DeviceKind, Error, ErrorKind, Problem, Result, setting};
use surefoot_devices::Room;
use surefoot_models::Checkpoint;

use super::backend::Split;
use super::search::{Means, Search, free, host_of};
use super::words::holdings;
use crate::placement::Share;
use crate::sizing::{CacheSize, Layout, Sizer, Sizing, smaller_recipes, usable_room};

/// Steps that stream: their tokens, and that they may take one part in so many of the card. Each moves all hosted weights,
/// so a longer one is faster until its arithmetic hides that. In a dense model it does so early, and each byte that the
/// step takes from the card is one more that the CPU reads for every token.
const STEPS_WITH_EXPERTS: &[(usize, u64)] = &[(4096, 4), (2048, 4), (1024, 2)];
const DENSE_STEPS: &[(usize, u64)] = &[(2048, 24), (1024, 2)];

/// Where weights have to leave the cards, one part in so many of them may go to a longer context and to checkpoints. A
/// server gives more, since agents need long contexts.
const STATE_SHARE: u64 = 10;
const SERVER_STATE_SHARE: u64 = 4;

/// A model laid out across devices.
pub struct Planned {
    /// For the [`Split`], which it holds.
    pub layout: Layout,
    /// The devices that hold something, with the head's first.
    pub shares: Vec<Share>,
    /// Of devices that hold nothing.
    pub warnings: Vec<Problem>,
}

/// Sizes one model for several devices.
pub struct Planner<'a> {
    pub checkpoint: &'a Checkpoint,
    pub sizing: &'a Sizing,
    /// The CPU is last, if it is there.
    pub rooms: &'a [Room],
}

impl Planner<'_> {
    /// The error says what would fit, and ends with `elsewhere` if that gives another placement that would.
    pub fn fit(&self, elsewhere: &dyn Fn() -> Option<String>) -> Result<Planned> {
        match self.find()? {
            Some(planned) => Ok(planned),
            None => Err(self.too_small(elsewhere())?),
        }
    }

    pub fn fits(&self) -> bool {
        self.find().is_ok_and(|planned| planned.is_some())
    }

    fn host(&self) -> Option<usize> {
        host_of(self.rooms)
    }

    fn cards(&self) -> &[Room] {
        &self.rooms[..self.host().unwrap_or(self.rooms.len())]
    }

    /// The model as if it were whole on the first card, with up to `allowance` more state than it cannot do without.
    fn lay_out(&self, step_tokens: usize, allowance: u64) -> Result<Layout> {
        let mut sizer = Sizer::new(self.checkpoint, self.sizing, &self.rooms[0]);
        (sizer.free, sizer.unclaimed, sizer.step_tokens) = (Some(0), u64::MAX, step_tokens);
        let least = sizer.choose()?;
        sizer.free = Some(least.needed.saturating_add(allowance));
        // A step that is past the card's own limits is passed over when its parts are planned.
        if sizer.backend.check_limits(&least.plan).is_ok() { sizer.fit() } else { Ok(least) }
    }

    fn find(&self) -> Result<Option<Planned>> {
        for (step_tokens, allowance, means) in self.attempts()? {
            let whole = self.lay_out(step_tokens, allowance)?;
            if let Some(shares) = Search::new(self.rooms, &whole).shares(means)? {
                return self.finish(whole, shares).map(Some);
            }
        }
        Ok(None)
    }

    /// The tokens in a step, the allowance for state and the means of each attempt, best first.
    fn attempts(&self) -> Result<Vec<(usize, u64, Means)>> {
        let plain_step = self.cards().iter().map(|room| room.backend.step_tokens()).min().unwrap_or(1);
        let (least, on_cards) =
            (self.lay_out(plain_step, 0)?, self.cards().iter().map(free).fold(0, u64::saturating_add));
        let spare = on_cards.saturating_sub(least.needed);
        let share =
            on_cards / if self.sizing.cache == CacheSize::Roomy { SERVER_STATE_SHARE } else { STATE_SHARE };
        // Whole layers do not fill a card to the brim, so the state cannot have all that is spare.
        let mut allowances = vec![spare / 4 * 3, spare / 2, spare / 4];
        allowances.retain(|&it| it > if self.host().is_some() { share } else { 0 });
        allowances.extend(self.host().map(|_| share));
        let mut attempts = Vec::from_iter(allowances.into_iter().map(|it| (plain_step, it, Means::Cards)));
        if let Some(host) = self.host() {
            let (card, host_step) = (&self.rooms[0].backend, self.rooms[host].backend.step_tokens());
            // A GPU that has the host's memory gains nothing by copying from it.
            if card.streaming().is_some() && card.describe().kind != DeviceKind::Integrated {
                let steps =
                    if least.graph.expert_format().is_some() { STEPS_WITH_EXPERTS } else { DENSE_STEPS };
                attempts.extend(steps.iter().map(|&(tokens, part)| (tokens, share, Means::Streaming(part))));
                attempts.extend([share, 0].map(|allowance| (host_step, allowance, Means::Hosting)));
            }
            attempts.extend([share, 0].map(|allowance| (host_step, allowance, Means::Layers)));
        }
        attempts.push((plain_step, 0, Means::Cards));
        Ok(attempts)
    }

    fn finish(&self, whole: Layout, shares: Shares) -> Result<Planned> {
        let search = Search::new(self.rooms, &whole);
        let (footprints, blocks) = (search.footprints(&shares)?, whole.graph.cut(&shares, false).blocks);
        let ids: Vec<_> = self.rooms.iter().map(|room| room.backend.describe().id).collect();
        let (mut held, mut warnings, limits) = (vec![], vec![], search.limits.clone());
        for (at, room) in self.rooms.iter().enumerate() {
            let holds = holdings(&shares, &blocks, &ids, at);
            if holds.is_empty() {
                let why = format!("it has {} free, which no layer that is left fits in", Bytes(free(room)));
                warnings.push(Problem::new(
                    format!("{} holds nothing", ids[at]),
                    why,
                    "Free some of its memory.",
                ));
                continue;
            }
            let share = Share::new(room, footprints[at].weights, search.needed(at, footprints[at]), holds);
            if at == shares.head {
                held.insert(0, share.beside_files(&whole.graph))
            } else {
                held.push(share)
            }
        }
        let devices = search.devices;
        let split = Arc::new(Split::new(devices, &whole.graph, shares, &limits)?);
        let layout = Layout::new(whole.graph, whole.weights, &*split, limits)?;
        Ok(Planned { layout: Layout { split: Some(split), ..layout }, shares: held, warnings })
    }

    fn too_small(&self, elsewhere: Option<String>) -> Result<Error> {
        let least = self.lay_out(self.rooms[self.rooms.len() - 1].backend.step_tokens(), 0)?;
        let context = least.plan.limits().context;
        let fits = |sizing: &Sizing| Planner { sizing, ..*self }.fits();
        let quant =
            smaller_recipes().find(|&recipe| fits(&Sizing { quant: Some(recipe), ..self.sizing.clone() }));
        let is_shorter =
            self.sizing.context.is_some() && fits(&Sizing { context: None, ..self.sizing.clone() });
        let mut remedies = Vec::from_iter(quant.map(|recipe| setting("quant").to(recipe)));
        remedies.extend(is_shorter.then(|| format!("a shorter {}", setting("context"))));
        remedies.extend(elsewhere);
        // What a GPU has of the host's memory counts once.
        let of_host = self.host().map(|host| free(&self.rooms[host]));
        let own = |room: &Room| free(room).min(if of_host.is_some() { room.dedicated } else { u64::MAX });
        let all = self.cards().iter().map(own).fold(of_host.unwrap_or(0), u64::saturating_add);
        let each =
            self.rooms.iter().map(|room| format!("{} on {}", Bytes(free(room)), room.backend.describe().id));
        let each = Vec::from_iter(each);
        remedies.push(usable_room(&least, all));
        let names = Vec::from_iter(self.rooms.iter().map(|room| room.backend.describe().id)).join("+");
        let divided = if least.needed <= all { ", in parts that do not divide so" } else { "" };
        let why = format!(
            "it needs {} with a context of {context}{divided}, and what is free is {}",
            Bytes(least.needed),
            each.join(" and ")
        );
        let fix = format!("Try {}.", remedies.join(", or "));
        Ok(Error::new(ErrorKind::OutOfMemory, format!("{names} cannot hold this model"), why, fix))
    }
}
