//! Merges what the drivers see into physical cards.

use std::collections::HashSet;

use crate::driver::Driver;
use crate::report::{Kind, Pool, Report, Sighting, Survey};
use crate::request::uuid_digits;

/// Those that give a card's address come first, so that those that give only a name have cards to join.
const MERGE_ORDER: [Driver; 10] = {
    use Driver::*;
    [Cuda, Nvml, Sysfs, Hip, Pci, Vulkan, Dx12, DirectMl, Metal, OpenCl]
};

/// Whose figures for memory are believed: first those that count every process's use.
const MEMORY_ORDER: [Driver; 9] = {
    use Driver::*;
    [Nvml, Sysfs, DirectMl, Dx12, Metal, Vulkan, OpenCl, Cuda, Hip]
};

#[derive(Clone, Debug)]
pub(crate) struct Seen {
    pub driver: Driver,
    /// Its place in that driver's list.
    pub index: usize,
    pub sighting: Sighting,
}

/// One physical card, or one MIG instance. Its sightings are in the order of their drivers.
#[derive(Clone, Debug)]
pub(crate) struct Card(pub Vec<Seen>);

impl Card {
    pub fn by(&self, driver: Driver) -> Option<&Seen> {
        self.0.iter().find(|seen| seen.driver == driver)
    }

    /// The fact from the first driver that tells it.
    pub fn fact<T>(&self, fact: impl Fn(&Sighting) -> Option<T>) -> Option<T> {
        self.0.iter().find_map(|seen| fact(&seen.sighting))
    }

    pub fn is_slice(&self) -> bool {
        self.0.iter().any(|seen| seen.sighting.is_slice)
    }

    /// The sightings of just this device, leaving out those of the whole card that a slice is part of.
    pub fn own(&self) -> impl Iterator<Item = &Seen> {
        self.0.iter().filter(|seen| seen.sighting.is_slice == self.is_slice())
    }

    pub fn vendor(&self) -> Option<u32> {
        self.fact(|it| it.vendor)
    }

    pub fn pci(&self) -> Option<String> {
        self.fact(|it| it.pci.clone())
    }

    pub fn uuid(&self) -> Option<String> {
        // KFD's is the one that ROCm's masks take.
        let of_kfd = self.by(Driver::Sysfs).and_then(|seen| seen.sighting.uuid.clone());
        of_kfd.or_else(|| self.own().find_map(|seen| seen.sighting.uuid.clone()))
    }

    pub fn kind(&self) -> Kind {
        self.fact(|it| it.kind).unwrap_or(Kind::Discrete)
    }

    /// Whether anything but the kernel has seen it.
    pub fn is_reached(&self) -> bool {
        self.0.iter().any(|seen| !matches!(seen.driver, Driver::Pci | Driver::Sysfs))
    }

    /// The best account of its own and its shared memory, and the driver to ask again for a fresh one.
    pub fn memory(&self) -> Option<(Option<Pool>, Option<Pool>, Driver)> {
        let accounts = MEMORY_ORDER.iter().filter_map(|&driver| {
            let sighting = &self.own().find(|seen| seen.driver == driver)?.sighting;
            let shared = sighting.shared_memory.filter(|_| self.kind() != Kind::Discrete);
            sighting.own_memory.or(shared).map(|_| (sighting.own_memory, shared, driver))
        });
        accounts.min_by_key(|(own, shared, _)| own.or(*shared).and_then(|pool| pool.free).is_none())
    }

    /// Whether ids prove that `new` is this card, or prove that it is not.
    fn is(&self, new: &Sighting, shared_uuids: &HashSet<String>) -> Option<bool> {
        let uuid =
            |it: &Sighting| it.uuid.as_deref().map(uuid_digits).filter(|it| !shared_uuids.contains(it));
        if uuid(new).is_some() && self.0.iter().any(|seen| uuid(&seen.sighting) == uuid(new)) {
            return Some(true);
        }
        if new.is_slice {
            return Some(false);
        }
        let by_luid = self.fact(|it| it.luid).zip(new.luid).map(|(old, new)| old == new);
        by_luid.or_else(|| Some(self.pci()? == *new.pci.as_ref()?))
    }

    /// How like this card a sighting is that has no id in common with it; 0 if it is another.
    fn likeness(&self, new: &Sighting) -> u8 {
        let differ = |old: Option<u32>, new: Option<u32>| old.zip(new).is_some_and(|(old, new)| old != new);
        let product = self.fact(|it| it.product);
        let is_named = self.0.iter().filter_map(|seen| seen.sighting.name.as_ref().zip(new.name.as_ref()));
        match () {
            () if self.vendor() != new.vendor || differ(product, new.product) => 0,
            () if is_named.into_iter().any(|(old, new)| old.contains(new) || new.contains(old)) => 3,
            () if product.is_some() && product == new.product => 3,
            () if self.fact(|it| it.kind) == new.kind => 2,
            () => 1,
        }
    }
}

/// The UUIDs that some driver gives to more than one card, which therefore prove nothing.
fn shared_uuids(survey: &Survey) -> HashSet<String> {
    let mut shared = HashSet::new();
    for Report { sightings, .. } in survey.reports.values() {
        for (at, one) in sightings.iter().enumerate() {
            let is_twin = |other: &Sighting| {
                other.uuid == one.uuid && (one.pci.is_none() || other.pci != one.pci || one.is_slice)
            };
            shared
                .extend(one.uuid.as_deref().filter(|_| sightings[..at].iter().any(is_twin)).map(uuid_digits));
        }
    }
    shared
}

pub(crate) fn merge(survey: &Survey) -> Vec<Card> {
    let shared_uuids = shared_uuids(survey);
    let mut cards: Vec<Card> = vec![];
    for driver in MERGE_ORDER {
        let sightings = survey.reports.get(&driver).map_or(&[][..], |report| &report.sightings);
        for (index, sighting) in sightings.iter().enumerate() {
            let mut sighting = sighting.clone();
            // DX12's address is looked up by product, so identical cards are all given the first one's.
            if driver == Driver::Dx12
                && sightings.iter().filter(|other| other.pci == sighting.pci).count() > 1
            {
                sighting.pci = None;
            }
            let homes = homes(&cards, driver, &sighting, &shared_uuids);
            let seen = Seen { driver, index, sighting };
            if homes.is_empty() {
                cards.push(Card(vec![seen.clone()]));
            }
            for home in homes {
                cards[home].0.push(seen.clone());
                cards[home].0.sort_by_key(|seen| seen.driver);
            }
        }
    }
    cards
}

/// The cards that a sighting belongs to: one at most, but for a whole card's, which each slice gets.
fn homes(cards: &[Card], driver: Driver, new: &Sighting, shared_uuids: &HashSet<String>) -> Vec<usize> {
    if new.kind == Some(Kind::Software) {
        // Windows' software adapter is seen by two drivers. No other has an id that means anything.
        let is_it = |card: &Card| new.luid.is_some() && card.fact(|it| it.luid) == new.luid;
        return Vec::from_iter(cards.iter().position(is_it));
    }
    let hardware = || cards.iter().enumerate().filter(|(_, card)| card.kind() != Kind::Software);
    // A card can have two Vulkan or OpenCL drivers at once.
    let may_repeat = matches!(driver, Driver::Vulkan | Driver::OpenCl);
    let proven = hardware().filter(|(_, card)| {
        card.is(new, shared_uuids) == Some(true) && (may_repeat || card.by(driver).is_none())
    });
    let proven: Vec<_> =
        proven.map(|(at, _)| at).take(if driver.route().is_some() { 1 } else { usize::MAX }).collect();
    if !proven.is_empty() {
        return proven;
    }
    let open =
        hardware().filter(|(_, card)| card.by(driver).is_none() && card.is(new, shared_uuids).is_none());
    let alike = open.map(|(at, card)| (card.likeness(new), at)).filter(|&(likeness, _)| likeness > 0);
    Vec::from_iter(alike.min_by_key(|&(likeness, _)| std::cmp::Reverse(likeness)).map(|(_, at)| at))
}
