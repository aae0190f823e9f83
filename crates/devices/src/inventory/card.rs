//! Merges what the drivers see into physical cards.

use std::collections::HashSet;

use crate::probes::ids::uuid_digits;
use crate::probes::report::{DeviceRecord, Kind, Pool};
use crate::probes::{Driver, ProbeResults, Report};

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

/// A record in one driver's list.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub driver: Driver,
    /// Its place in that driver's list.
    pub index: usize,
    pub record: DeviceRecord,
}

/// One physical card, or one MIG instance. Its records are in the order of their drivers.
#[derive(Clone, Debug)]
pub(crate) struct Card(pub Vec<Entry>);

impl Card {
    pub fn by(&self, driver: Driver) -> Option<&Entry> {
        self.0.iter().find(|entry| entry.driver == driver)
    }

    /// The fact from the first driver that tells it.
    pub fn first_of<T>(&self, first_of: impl Fn(&DeviceRecord) -> Option<T>) -> Option<T> {
        self.0.iter().find_map(|entry| first_of(&entry.record))
    }

    pub fn is_mig_instance(&self) -> bool {
        self.0.iter().any(|entry| entry.record.is_mig_instance)
    }

    /// The records of just this device, leaving out those of the whole card that a MIG instance is part of.
    pub fn own(&self) -> impl Iterator<Item = &Entry> {
        self.0.iter().filter(|entry| entry.record.is_mig_instance == self.is_mig_instance())
    }

    pub fn vendor(&self) -> Option<u32> {
        self.first_of(|it| it.vendor)
    }

    pub fn pci(&self) -> Option<String> {
        self.first_of(|it| it.pci.clone())
    }

    pub fn kernel_driver(&self) -> Option<String> {
        self.first_of(|it| it.kernel_driver.clone())
    }

    pub fn render_node(&self) -> Option<String> {
        self.first_of(|it| it.render_node.clone())
    }

    pub fn uuid(&self) -> Option<String> {
        // KFD's is the one that ROCm's masks take.
        let of_kfd = self.by(Driver::Sysfs).and_then(|entry| entry.record.uuid.clone());
        of_kfd.or_else(|| self.own().find_map(|entry| entry.record.uuid.clone()))
    }

    pub fn kind(&self) -> Kind {
        self.first_of(|it| it.kind).unwrap_or(Kind::Discrete)
    }

    /// Whether anything but the kernel has seen it.
    pub fn is_reached(&self) -> bool {
        self.0.iter().any(|entry| !matches!(entry.driver, Driver::Pci | Driver::Sysfs))
    }

    /// The best account of its own and its shared memory, and the driver to ask again for a fresh one.
    pub fn memory(&self) -> Option<(Option<Pool>, Option<Pool>, Driver)> {
        let accounts = MEMORY_ORDER.iter().filter_map(|&driver| {
            let record = &self.own().find(|entry| entry.driver == driver)?.record;
            let shared = record.shared_memory.filter(|_| self.kind() != Kind::Discrete);
            record.own_memory.or(shared).map(|_| (record.own_memory, shared, driver))
        });
        accounts.min_by_key(|(own, shared, _)| own.or(*shared).and_then(|pool| pool.free).is_none())
    }

    /// Whether ids prove that `new` is this card, or prove that it is not.
    fn is(&self, new: &DeviceRecord, shared_uuids: &HashSet<String>) -> Option<bool> {
        let uuid =
            |it: &DeviceRecord| it.uuid.as_deref().map(uuid_digits).filter(|it| !shared_uuids.contains(it));
        if uuid(new).is_some() && self.0.iter().any(|entry| uuid(&entry.record) == uuid(new)) {
            return Some(true);
        }
        if new.is_mig_instance {
            return Some(false);
        }
        let by_luid = self.first_of(|it| it.luid).zip(new.luid).map(|(old, new)| old == new);
        by_luid.or_else(|| Some(self.pci()? == *new.pci.as_ref()?))
    }

    /// How like this card a record is that has no id in common with it; 0 if it is another.
    fn similarity(&self, new: &DeviceRecord) -> u8 {
        let differ = |old: Option<u32>, new: Option<u32>| old.zip(new).is_some_and(|(old, new)| old != new);
        let product = self.first_of(|it| it.product);
        let is_named = self.0.iter().filter_map(|entry| entry.record.name.as_ref().zip(new.name.as_ref()));
        match () {
            () if self.vendor() != new.vendor || differ(product, new.product) => 0,
            () if is_named.into_iter().any(|(old, new)| old.contains(new) || new.contains(old)) => 3,
            () if product.is_some() && product == new.product => 3,
            () if self.first_of(|it| it.kind) == new.kind => 2,
            () => 1,
        }
    }
}

/// The UUIDs that some driver gives to more than one card, which therefore prove nothing.
fn shared_uuids(results: &ProbeResults) -> HashSet<String> {
    let mut shared = HashSet::new();
    for Report { records, .. } in results.reports.values() {
        for (at, one) in records.iter().enumerate() {
            let is_twin = |other: &DeviceRecord| {
                other.uuid == one.uuid && (one.pci.is_none() || other.pci != one.pci || one.is_mig_instance)
            };
            shared.extend(one.uuid.as_deref().filter(|_| records[..at].iter().any(is_twin)).map(uuid_digits));
        }
    }
    shared
}

pub(crate) fn merge(results: &ProbeResults) -> Vec<Card> {
    let shared_uuids = shared_uuids(results);
    let mut cards: Vec<Card> = vec![];
    for driver in MERGE_ORDER {
        let records = &results.report(driver).records;
        for (index, record) in records.iter().enumerate() {
            let mut record = record.clone();
            // DX12's address is looked up by product, so identical cards are all given the first one's.
            if driver == Driver::Dx12 && records.iter().filter(|other| other.pci == record.pci).count() > 1 {
                record.pci = None;
            }
            let matches = matches(&cards, driver, &record, &shared_uuids);
            let entry = Entry { driver, index, record };
            if matches.is_empty() {
                cards.push(Card(vec![entry.clone()]));
            }
            for at in matches {
                cards[at].0.push(entry.clone());
                cards[at].0.sort_by_key(|entry| entry.driver);
            }
        }
    }
    cards
}

/// The cards that a record belongs to: one at most, but for a whole card's, which each MIG instance gets.
fn matches(cards: &[Card], driver: Driver, new: &DeviceRecord, shared_uuids: &HashSet<String>) -> Vec<usize> {
    if new.kind == Some(Kind::Software) {
        // Windows' software adapter is seen by two drivers. No other has an id that means anything.
        let is_it = |card: &Card| new.luid.is_some() && card.first_of(|it| it.luid) == new.luid;
        return Vec::from_iter(cards.iter().position(is_it));
    }
    let hardware = || cards.iter().enumerate().filter(|(_, card)| card.kind() != Kind::Software);
    // A card can have two Vulkan or OpenCL drivers at once.
    let may_repeat = matches!(driver, Driver::Vulkan | Driver::OpenCl);
    let identical = hardware().filter(|(_, card)| {
        card.is(new, shared_uuids) == Some(true) && (may_repeat || card.by(driver).is_none())
    });
    let identical: Vec<_> =
        identical.map(|(at, _)| at).take(if driver.route().is_some() { 1 } else { usize::MAX }).collect();
    if !identical.is_empty() {
        return identical;
    }
    let open =
        hardware().filter(|(_, card)| card.by(driver).is_none() && card.is(new, shared_uuids).is_none());
    let alike = open.map(|(at, card)| (card.similarity(new), at)).filter(|&(similarity, _)| similarity > 0);
    Vec::from_iter(alike.min_by_key(|&(similarity, _)| std::cmp::Reverse(similarity)).map(|(_, at)| at))
}
