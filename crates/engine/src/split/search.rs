//! Finds the shares of one layout, from each device's own count of what a part would take.
//!
//! The first card has the head and the first layers, and any other cards have whole layers after those. If that is too
//! much, the first card gives up to the CPU what costs least to give up: the embeddings, then feed-forward blocks, then
//! whole layers, and last the head. So it keeps all mixers and their state for as long as it can.

use std::sync::Arc;

use surefoot_core::split::{Hosted, Shares};
use surefoot_core::{Backend, DeviceKind, Footprint, Graph, Limits, Op, Result, Section};
use surefoot_devices::Room;

use super::stages::Stages;
use crate::sizing::{HEADROOM, Layout, is_host, largest, process_bytes};

/// Streaming pays from so many tokens in a step, and so many for each expert. There 16 cores of a Sapphire Rapids take as
/// long as PCIe 5 does, and a desktop has about half of both.
const STREAMED_TOKENS: usize = 32;
const STREAMED_ROWS: usize = 8;

/// So many times as many layers give up their experts as must, which leaves room to cache about half of them. Hosting a
/// layer costs a round trip in every step, and a cache hits far more often than its share.
const HOSTED_FACTOR: usize = 2;

pub fn free(room: &Room) -> u64 {
    room.free.unwrap_or(u64::MAX)
}

/// What is left to the driver and to other programs, unless a limit has done that already.
fn headroom(room: &Room) -> u64 {
    HEADROOM.saturating_sub(room.unclaimed).min(free(room) / 32)
}

/// The CPU's number among `rooms`.
pub fn host_of(rooms: &[Room]) -> Option<usize> {
    rooms.len().checked_sub(1).filter(|&last| rooms[last].backend.describe().kind == DeviceKind::Cpu)
}

/// What the first card may do with what it cannot hold.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Means {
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
pub struct Search<'a> {
    rooms: &'a [Room],
    pub devices: Vec<Arc<dyn Backend>>,
    graph: &'a Graph,
    pub limits: &'a Limits,
}

impl<'a> Search<'a> {
    pub fn new(rooms: &'a [Room], whole: &'a Layout) -> Self {
        let devices = rooms.iter().map(|room| Arc::clone(&room.backend)).collect();
        Self { rooms, devices, graph: &whole.graph, limits: whole.plan.limits() }
    }

    pub fn footprints(&self, shares: &Shares) -> Result<Vec<Footprint>> {
        Ok(Stages::new(&self.devices, self.graph, shares, self.limits)?.footprints(&self.devices, self.graph))
    }

    pub fn needed(&self, device: usize, footprint: Footprint) -> u64 {
        let is_last_on_host = self.devices.iter().rposition(|it| is_host(&**it)) == Some(device);
        footprint.total().saturating_add(if is_last_on_host { process_bytes(self.graph) } else { 0 })
    }

    /// Whether `device` can hold its share. The CPU's memory also has whatever GPUs take of it.
    fn holds(&self, shares: &Shares, device: usize) -> Result<bool> {
        let (footprints, rooms) = (self.footprints(shares)?, self.rooms);
        let (needed, room) = (|at: usize| self.needed(at, footprints[at]), &rooms[device]);
        let of_host = (0..rooms.len())
            .map(|at| needed(at).saturating_sub(rooms[at].dedicated))
            .fold(0, u64::saturating_add);
        let is_shared =
            Some(device) != host_of(self.rooms) || of_host <= free(room).saturating_add(room.unclaimed);
        Ok(needed(device) <= free(room).saturating_sub(headroom(room)) && is_shared)
    }

    pub fn shares(&self, means: Means) -> Result<Option<Shares>> {
        let mut shares = self.deal(false)?;
        if !self.holds(&shares, 0)? {
            shares = self.deal(true)?;
        }
        let Some(host) = host_of(self.rooms) else { return Ok(self.holds(&shares, 0)?.then_some(shares)) };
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
        let cards = &self.rooms[..host_of(self.rooms).unwrap_or(self.rooms.len())];
        let layers = |(section, _)| if let Section::Mixer(layer) = section { layer + 1 } else { 0 };
        let mut left = self.graph.sections().into_iter().map(layers).max().unwrap_or(0);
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
                || stages.footprints(&self.devices, self.graph)[0].scratch > free(&self.rooms[0]) / part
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
