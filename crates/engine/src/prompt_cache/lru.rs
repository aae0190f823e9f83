//! Blocks in the order in which they are given up: the least recently used first, and of one prefix the end first.

use std::collections::{BTreeSet, HashMap};
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use super::lock;
use super::name::{ModelTag, Name};
use crate::scheduler::store::Part;

/// When a block was last of use, in microseconds since 1970. A file keeps it as its time of change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp(u64);

/// A file that is dated further ahead than this was written under a wrong clock, and would never be given up.
const MOST_AHEAD: Duration = Duration::from_secs(60);

impl Stamp {
    fn at(time: SystemTime) -> Self {
        Self(time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_micros() as u64))
    }

    pub fn of_file(time: SystemTime) -> Self {
        if time > SystemTime::now() + MOST_AHEAD { Self::default() } else { Self::at(time) }
    }

    pub fn time(self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_micros(self.0)
    }
}

/// One use of a prefix. Its blocks get stamps that are later than all before it.
#[derive(Clone, Copy)]
pub struct Use {
    /// The earliest of them.
    pub end: Stamp,
    pages: usize,
}

impl Use {
    pub fn now(pages: usize) -> Self {
        static LATEST: Mutex<Stamp> = Mutex::new(Stamp(0));
        let mut latest = lock(&LATEST);
        let end = Stamp::at(SystemTime::now()).max(*latest);
        *latest = Stamp(end.0 + pages as u64 + 1);
        Self { end, pages }
    }

    /// A page outlasts all that follows it, which is of no use without it.
    pub fn stamp(self, part: Part) -> Stamp {
        match part {
            Part::Page { index, .. } => Stamp(self.end.0 + (self.pages - index) as u64),
            Part::State => self.end,
        }
    }
}

pub struct Lru<V> {
    entries: HashMap<Name, (Stamp, u64, V)>,
    order: BTreeSet<(Stamp, Name)>,
    bytes: HashMap<ModelTag, u64>,
}

impl<V> Default for Lru<V> {
    fn default() -> Self {
        Self { entries: HashMap::new(), order: BTreeSet::new(), bytes: HashMap::new() }
    }
}

impl<V> Lru<V> {
    pub fn get(&self, name: &Name) -> Option<&V> {
        self.entries.get(name).map(|(.., value)| value)
    }

    pub fn bytes_of(&self, model: ModelTag) -> u64 {
        self.bytes.get(&model).copied().unwrap_or(0)
    }

    pub fn insert(&mut self, name: Name, stamp: Stamp, bytes: u64, value: V) {
        self.remove(&name);
        self.entries.insert(name, (stamp, bytes, value));
        self.order.insert((stamp, name));
        *self.bytes.entry(name.model).or_default() += bytes;
    }

    /// Gives a block a new stamp. False if there is none of that name.
    pub fn touch(&mut self, name: Name, stamp: Stamp) -> bool {
        let Some((old, ..)) = self.entries.get_mut(&name) else { return false };
        self.order.remove(&(std::mem::replace(old, stamp), name));
        self.order.insert((stamp, name));
        true
    }

    pub fn remove(&mut self, name: &Name) -> Option<V> {
        let (stamp, bytes, value) = self.entries.remove(name)?;
        self.order.remove(&(stamp, *name));
        self.bytes.entry(name.model).and_modify(|sum| *sum -= bytes);
        Some(value)
    }

    /// The most recently used first.
    pub fn names(&self) -> impl Iterator<Item = Name> {
        self.order.iter().rev().map(|&(_, name)| name)
    }

    /// Removes blocks, which it gives, until no more than `most` bytes are left. If that would take one that was used
    /// at or after `stamp`, it removes none.
    pub fn shrink(&mut self, most: u64, stamp: Option<Stamp>) -> Option<Vec<(Name, V)>> {
        let (mut left, mut names) = (self.bytes.values().sum::<u64>(), vec![]);
        let mut older = self.order.iter().take_while(|(used, _)| stamp.is_none_or(|stamp| *used < stamp));
        while left > most {
            let &(_, name) = older.next()?;
            left -= self.entries[&name].1;
            names.push(name);
        }
        names.into_iter().map(|name| Some((name, self.remove(&name)?))).collect()
    }
}
