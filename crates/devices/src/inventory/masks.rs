//! The variables that hide cards, read as their vendors read them.
//!
//! Where CUDA or HIP lists any card, it has read the mask itself and is believed. The mask is read here
//! for the other routes' sake, when they are missing, broken or have nothing to list.

use surefoot_core::Problem;

use super::card::Card;
use crate::probes::ids::{AMD, NVIDIA, uuid_digits};
use crate::probes::{Driver, Machine, Os};

pub(crate) const CUDA: &str = "CUDA_VISIBLE_DEVICES";
pub(crate) const ROCR: &str = "ROCR_VISIBLE_DEVICES";
pub(crate) const HIP: &str = "HIP_VISIBLE_DEVICES";

/// What the masks make of a card.
#[derive(Clone, Debug, Default)]
pub(crate) struct Masked {
    pub hidden: Option<Problem>,
    /// Its number in HIP, and so in PyTorch for ROCm.
    pub rocm: Option<usize>,
}

/// What a mask's reader does on meeting a card for the second time.
#[derive(Clone, Copy, PartialEq)]
enum Repeat {
    HidesAll,
    EndsList,
    IsSkipped,
}

/// Those of `order` that a mask names, in its order. The list ends at the first entry that names no
/// card, or several. `None` if it gives a UUID and the cards' are not known.
fn read(mask: &str, repeat: Repeat, order: &[usize], cards: &[Card]) -> Option<Vec<usize>> {
    let mut visible = vec![];
    for entry in mask.split(',').map(str::trim) {
        let is_uuid =
            entry.get(..4).is_some_and(|start| ["GPU-", "MIG-"].contains(&&*start.to_ascii_uppercase()));
        let named: Vec<usize> = if is_uuid {
            let uuids = order.iter().map(|&at| Some((at, uuid_digits(&cards[at].uuid()?))));
            let (uuids, start) = (uuids.collect::<Vec<_>>(), uuid_digits(entry));
            let named: Vec<_> =
                uuids.iter().flatten().filter(|(_, uuid)| uuid.starts_with(&start)).map(|it| it.0).collect();
            (!named.is_empty() || uuids.iter().all(Option::is_some)).then_some(named)?
        } else {
            Vec::from_iter(entry.parse().ok().and_then(|index: usize| order.get(index).copied()))
        };
        match (&named[..], repeat) {
            (&[card], _) if !visible.contains(&card) => visible.push(card),
            ([_], Repeat::HidesAll) => return Some(vec![]),
            ([_], Repeat::IsSkipped) => {}
            _ => break,
        }
    }
    Some(visible)
}

fn hidden_by(name: &str, mask: &str) -> Problem {
    let why = format!("{name} is {mask:?}, which leaves it out");
    Problem::new("the card is hidden", why, format!("Unset {name}, or add the card to it."))
}

/// A vendor's cards in the order of the bus, narrowed to those that pass the first test that any passes.
fn order(cards: &[Card], vendor: u32, tests: &[&dyn Fn(&Card) -> bool]) -> Vec<usize> {
    let mut all: Vec<_> = (0..cards.len()).filter(|&at| cards[at].vendor() == Some(vendor)).collect();
    all.sort_by_key(|&at| (cards[at].first_of(|it| it.kfd_order), cards[at].pci()));
    if let Some(test) = tests.iter().find(|test| all.iter().any(|&at| test(&cards[at]))) {
        all.retain(|&at| test(&cards[at]));
    }
    all
}

pub(crate) fn apply(machine: &Machine, cards: &[Card]) -> Vec<Masked> {
    let mut masked = vec![Masked::default(); cards.len()];
    if !matches!(machine.os, Os::Mac { .. }) {
        nvidia(machine, cards, &mut masked);
        amd(machine, cards, &mut masked);
    }
    masked
}

fn nvidia(machine: &Machine, cards: &[Card], masked: &mut [Masked]) {
    let listed = cards.iter().filter(|card| card.by(Driver::Cuda).is_some()).count();
    let order = order(cards, NVIDIA, &[&|card| card.by(Driver::Nvml).is_some()]);
    let mask = machine.variable(CUDA);
    let named = mask.as_ref().and_then(|mask| read(mask, Repeat::HidesAll, &order, cards));
    for (at, card) in cards.iter().enumerate() {
        if card.vendor() != Some(NVIDIA) || card.by(Driver::Cuda).is_some() {
            continue;
        }
        // A card that the mask names is missing for another reason, unless CUDA counts in another order.
        let is_named =
            named.as_ref().map_or(listed == 0, |named| named.contains(&at) && named.len() > listed);
        masked[at].hidden = match &mask {
            Some(mask) if !is_named => Some(hidden_by(CUDA, mask)),
            _ if card.is_mig_instance() && listed > 0 => Some(Problem::new(
                "the MIG instance is hidden",
                "CUDA gives a process only one instance",
                format!("Set {CUDA}={} to use this one.", card.uuid().unwrap_or_default()),
            )),
            _ => None,
        };
    }
}

fn amd(machine: &Machine, cards: &[Card], masked: &mut [Masked]) {
    let in_kfd = |card: &Card| card.first_of(|it| it.kfd_order).is_some();
    let is_given = |card: &Card| {
        in_kfd(card) && card.render_node().is_some_and(|node| (machine.may_use)(&machine.path(&node)))
    };
    let mut visible = order(cards, AMD, &[&is_given, &in_kfd]);
    let is_listed = cards.iter().any(|card| card.by(Driver::Hip).is_some());
    // HIP numbers what ROCr has left, and reads CUDA's variable when its own is not set.
    let second = if machine.variable(HIP).is_some() { HIP } else { CUDA };
    for (name, repeat) in [(ROCR, Repeat::EndsList), (second, Repeat::IsSkipped)] {
        let Some(mask) = machine.variable(name).filter(|_| name != ROCR || machine.os != Os::Windows) else {
            continue;
        };
        // These cards' UUIDs come from the kernel, so one that is not known does not exist.
        let named = read(&mask, repeat, &visible, cards).unwrap_or_default();
        for (at, card) in cards.iter().enumerate().filter(|(_, card)| card.vendor() == Some(AMD)) {
            let is_left_out = !named.contains(&at) || (is_listed && !in_kfd(card));
            if is_left_out && card.by(Driver::Hip).is_none() {
                masked[at].hidden.get_or_insert_with(|| hidden_by(name, &mask));
            }
        }
        visible = named;
    }
    for (at, card) in cards.iter().enumerate() {
        let by_kfd = visible.iter().position(|&other| other == at).filter(|_| !is_listed && in_kfd(card));
        masked[at].rocm = card.by(Driver::Hip).map(|entry| entry.index).or(by_kfd);
    }
}
