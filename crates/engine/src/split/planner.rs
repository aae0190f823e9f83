//! Finds the shares of a model that spans devices, from each device's own count of what a part would take.
//!
//! The first card has the head and the first layers, and any other cards have whole layers after those. If that is too
//! much, the first card gives up to the CPU what costs least to give up: the embeddings, then feed-forward blocks, then
//! whole layers, and last the head. So it keeps all mixers and their state for as long as it can.

use std::sync::Arc;

use surefoot_core::split::{Hosted, Shares};
use surefoot_core::{
    Backend, Bytes, DeviceKind, Error, ErrorKind, Footprint, Graph, Limits, Op, Problem, Result, Section,
    setting,
};
use surefoot_devices::Room;
use surefoot_models::Checkpoint;

use super::backend::Split;
use super::stages::Stages;
use super::words::holdings;
use crate::placement::Share;
use crate::sizing::{
    CacheSize, HEADROOM, Layout, Sizer, Sizing, is_host, largest, process_bytes, smaller_recipes, usable_room,
};

/// Steps that stream: their tokens, and that they may take one part in so many of the card. Each moves all hosted weights,
/// so a longer one is faster until its arithmetic hides that. In a dense model it does so early, and each byte that the
/// step takes from the card is one more that the CPU reads for every token.
const STEPS_WITH_EXPERTS: &[(usize, u64)] = &[(4096, 4), (2048, 4), (1024, 2)];
const DENSE_STEPS: &[(usize, u64)] = &[(2048, 12), (1024, 2)];

/// Streaming pays from so many tokens in a step, and so many for each expert. There 16 cores of a Sapphire Rapids take as
/// long as PCIe 5 does, and a desktop has about half of both.
const STREAMED_TOKENS: usize = 32;
const STREAMED_ROWS: usize = 8;

/// Where weights have to leave the cards, one part in so many of them may go to a longer context and to checkpoints. A
/// server gives more, since agents need long contexts.
const STATE_SHARE: u64 = 10;
const SERVER_STATE_SHARE: u64 = 4;

/// So many times as many layers give up their experts as must, which leaves room to cache about half of them. Hosting a
/// layer costs a round trip in every step, and a cache hits far more often than its share.
const HOSTED_FACTOR: usize = 2;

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

fn free(room: &Room) -> u64 {
    room.free.unwrap_or(u64::MAX)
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
        self.rooms.len().checked_sub(1).filter(|&last| is_cpu(&self.rooms[last]))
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
        let plain_step = self.rooms.iter().map(|room| room.backend.step_tokens());
        let plain_step = plain_step.take(self.cards().len()).min().unwrap_or(1);
        let least = self.lay_out(plain_step, 0)?;
        let on_cards = self.cards().iter().map(free).fold(0, u64::saturating_add);
        let (spare, share) = (
            on_cards.saturating_sub(least.needed),
            on_cards / if self.sizing.cache == CacheSize::Roomy { SERVER_STATE_SHARE } else { STATE_SHARE },
        );
        let mut attempts = vec![];
        // Whole layers do not fill a card to the brim, so the state may need less than all that is spare.
        let allowances = [spare / 4 * 3, spare / 2, share.min(spare / 4)].into_iter();
        attempts.extend(
            allowances
                .filter(|&it| spare > 0 && (it >= share || self.host().is_none()))
                .map(|it| (plain_step, it, Means::Cards)),
        );
        if let Some(host) = self.host() {
            let (card, host) = (&self.rooms[0].backend, &self.rooms[host].backend);
            attempts.push((plain_step, share, Means::Cards));
            // A GPU that has the host's memory gains nothing by copying from it.
            if card.streaming().is_some() && card.describe().kind != DeviceKind::Integrated {
                let steps =
                    if least.graph.expert_format().is_some() { STEPS_WITH_EXPERTS } else { DENSE_STEPS };
                attempts.extend(steps.iter().map(|&(tokens, part)| (tokens, share, Means::Streaming(part))));
                attempts.extend([share, 0].map(|allowance| (host.step_tokens(), allowance, Means::Hosting)));
            }
            attempts.extend([share, 0].map(|allowance| (host.step_tokens(), allowance, Means::Layers)));
        }
        attempts.push((plain_step, 0, Means::Cards));
        for (step_tokens, allowance, means) in attempts {
            let whole = self.lay_out(step_tokens, allowance)?;
            if let Some(shares) = Search::new(self, &whole).shares(means)? {
                return self.finish(whole, shares).map(Some);
            }
        }
        Ok(None)
    }

    fn finish(&self, whole: Layout, shares: Shares) -> Result<Planned> {
        let search = Search::new(self, &whole);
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
            held.insert(if at == shares.head { 0 } else { held.len() }, share);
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
        let (mut remedies, mut all) =
            (Vec::from_iter(quant.map(|recipe| setting("quant").to(recipe))), 0_u64);
        remedies.extend(is_shorter.then(|| format!("a shorter {}", setting("context"))));
        remedies.extend(elsewhere);
        let mut each = vec![];
        for room in self.rooms {
            all = all.saturating_add(if self.host().is_some() && !is_cpu(room) {
                free(room).min(room.dedicated)
            } else {
                free(room)
            });
            each.push(format!("{} on {}", Bytes(free(room)), room.backend.describe().id));
        }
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

/// What is left to the driver and to other programs, unless a limit has done that already.
fn headroom(room: &Room) -> u64 {
    HEADROOM.saturating_sub(room.unclaimed).min(free(room) / 32)
}

fn is_cpu(room: &Room) -> bool {
    room.backend.describe().kind == DeviceKind::Cpu
}

/// What the first card may do with what it cannot hold.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Means {
    /// Nothing, but for the embeddings.
    Cards,
    /// Leave blocks to the host, and spend one part in so many of its memory on steps that stream them.
    Streaming(u64),
    /// Leave blocks to the host, which always computes them.
    Hosting,
    /// Leave it whole layers.
    Layers,
}

/// Looks for the shares of one layout.
struct Search<'a> {
    planner: &'a Planner<'a>,
    devices: Vec<Arc<dyn Backend>>,
    graph: &'a Graph,
    limits: &'a Limits,
}

impl<'a> Search<'a> {
    fn new(planner: &'a Planner<'a>, whole: &'a Layout) -> Self {
        let devices = planner.rooms.iter().map(|room| Arc::clone(&room.backend)).collect();
        Self { planner, devices, graph: &whole.graph, limits: whole.plan.limits() }
    }

    fn footprints(&self, shares: &Shares) -> Result<Vec<Footprint>> {
        Ok(Stages::new(&self.devices, self.graph, shares, self.limits)?.footprints(&self.devices, self.graph))
    }

    fn needed(&self, device: usize, footprint: Footprint) -> u64 {
        let is_last_on_host = self.devices.iter().rposition(|it| is_host(&**it)) == Some(device);
        footprint.total().saturating_add(if is_last_on_host { process_bytes(self.graph) } else { 0 })
    }

    /// Whether `device` can hold its share. The CPU's memory also has whatever GPUs take of it.
    fn holds(&self, shares: &Shares, device: usize) -> Result<bool> {
        let (footprints, rooms) = (self.footprints(shares)?, self.planner.rooms);
        let (needed, room) = (|at: usize| self.needed(at, footprints[at]), &rooms[device]);
        let of_host = (0..rooms.len())
            .map(|at| needed(at).saturating_sub(rooms[at].dedicated))
            .fold(0, u64::saturating_add);
        let is_shared =
            Some(device) != self.planner.host() || of_host <= free(room).saturating_add(room.unclaimed);
        Ok(needed(device) <= free(room).saturating_sub(headroom(room)) && is_shared)
    }

    fn shares(&self, means: Means) -> Result<Option<Shares>> {
        let mut shares = self.deal(false)?;
        if !self.holds(&shares, 0)? {
            shares = self.deal(true)?;
        }
        let Some(host) = self.planner.host() else { return Ok(self.holds(&shares, 0)?.then_some(shares)) };
        let found = if means == Means::Cards {
            // A CPU that was named holds something, even if the table is then on the card too.
            Some(Shares { embedding: host, ..shares })
        } else {
            self.relieve(Shares { embedding: if self.is_tied() { 0 } else { host }, ..shares }, host, means)?
        };
        let Some(found) = found else { return Ok(None) };
        Ok((self.holds(&found, 0)? && self.holds(&found, host)?).then_some(found))
    }

    /// Whether the head multiplies with a matrix that tokens are looked up in.
    fn is_tied(&self) -> bool {
        let sections = self.graph.sections();
        let matrices = |wanted: Section| {
            let nodes =
                sections.iter().filter(move |(section, _)| *section == wanted).flat_map(|(_, nodes)| *nodes);
            nodes.flat_map(|node| node.op.matrices())
        };
        matrices(Section::Embedding).any(|table| matrices(Section::Head).any(|matrix| matrix == table))
    }

    /// Gives each card but the first some of the last layers: in proportion to its memory, or to the `brim`.
    fn deal(&self, brim: bool) -> Result<Shares> {
        let (cards, mut left) = (self.planner.cards(), self.planner.checkpoint.spec().layers.len());
        let mut shares = Shares { embedding: 0, layers: vec![0; left], head: 0, hosted: None };
        for (card, room) in cards.iter().enumerate().skip(1).rev() {
            let all: f64 = cards[..=card].iter().map(|room| free(room) as f64).sum();
            let fair = ((left as f64 * free(room) as f64 / all).round() as usize).max(1);
            let with = |count: usize| {
                let mut shares = shares.clone();
                shares.layers[left - count..left].fill(card);
                shares
            };
            let most = if brim { left } else { fair.min(left.saturating_sub(card)) };
            let count = largest(most, |count| self.holds(&with(count), card))?;
            (shares, left) = (with(count), left - count);
        }
        Ok(shares)
    }

    /// The experts of a layer and how many of them a token chooses, if the model has any.
    fn routing(&self) -> Option<(usize, usize)> {
        self.graph.nodes().iter().find_map(|node| match node.op {
            Op::Route { scores, routing } => Some((self.graph.shape(scores).width, routing.chosen)),
            _ => None,
        })
    }

    /// Moves to the `host` what the first card cannot hold of its layers in `dealt`.
    fn relieve(&self, dealt: Shares, host: usize, means: Means) -> Result<Option<Shares>> {
        let (own, (experts, chosen)) =
            (dealt.layers.iter().filter(|&&it| it == 0).count(), self.routing().unwrap_or((1, 1)));
        let streams_from = (STREAMED_ROWS * experts / chosen).max(STREAMED_TOKENS);
        let streams_from =
            Some(streams_from).filter(|&it| matches!(means, Means::Streaming(_)) && it <= self.limits.tokens);
        // The card has so many `layers`, of which the last ones are `hosted`.
        let with = |layers: usize, hosted: usize, cached: usize| {
            let (mut shares, range) = (dealt.clone(), layers - hosted..layers);
            shares.layers[layers..own].fill(host);
            shares.hosted =
                (hosted > 0).then_some(Hosted { card: 0, host, layers: range, cached, streams_from });
            shares
        };
        let holds = |layers, hosted, cached| self.holds(&with(layers, hosted, cached), 0);
        if means == Means::Layers {
            let layers = largest(own, |layers| holds(layers, 0, 0))?;
            let headless = |layers| Shares { embedding: host, head: host, ..with(layers, 0, 0) };
            let fewer =
                if layers == 0 { largest(own, |layers| self.holds(&headless(layers), 0))? } else { 0 };
            return Ok(if layers > 0 {
                Some(with(layers, 0, 0))
            } else {
                (fewer > 0).then(|| headless(fewer))
            });
        }
        if let Means::Streaming(part) = means {
            let stages = Stages::new(&self.devices, self.graph, &with(own, own, 0), self.limits)?;
            let is_possible =
                stages.parts().all(|(device, plan, _)| self.devices[device].check_limits(plan).is_ok());
            if !is_possible
                || stages.footprints(&self.devices, self.graph)[0].scratch
                    > free(&self.planner.rooms[0]) / part
            {
                return Ok(None);
            }
        }
        if !holds(own, own, 0)? {
            let layers = largest(own, |layers| holds(layers, layers, 0))?;
            return Ok((layers > 0).then(|| with(layers, layers, 0)));
        }
        let least = own - largest(own, |whole| holds(own, own - whole, 0))?;
        if experts == 1 {
            return Ok(Some(with(own, least, 0)));
        }
        let more = (HOSTED_FACTOR * least).min(own) - least;
        let hosted = least + largest(more, |more| self.holds(&with(own, least + more, 0), host))?;
        // One slot may be refilling while a token needs as many as it chooses.
        let cached = largest(experts - chosen, |more| {
            let shares = with(own, hosted, chosen + more);
            Ok(self.holds(&shares, 0)? && self.holds(&shares, host)?)
        })?;
        Ok(Some(if cached == 0 { with(own, least, 0) } else { with(own, hosted, chosen + cached) }))
    }
}
