//! Copies what leaves the device into the tiers, in a bounded share of the time.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use surefoot_core::{CachePart, ErrorKind, Program, Result};

use super::Tiers;
use crate::prompt_cache::host::HostCache;
use crate::prompt_cache::lru::{Stamp, Use};
use crate::prompt_cache::name::{Chain, Kind, Name};
use crate::prompt_cache::{in_parallel, lock};
use crate::scheduler::store::{Part, Snapshot};

/// The bytes that may be copied from the device in a second, over time, while replies run. No step runs during a
/// copy, and at 10 GB/s this is about a hundredth of the time.
pub const COPY_RATE: f64 = 128e6;

/// So many bytes may be copied at once, after a time with no copies.
const COPY_BURST: f64 = 2e9;

/// So many prefixes that have left in part are remembered.
const MOST_BEGUN: usize = 64;

/// What may still be copied.
pub struct Budget {
    bytes: f64,
    since: Instant,
    /// The starts of the prefixes whose ends have been copied. Those are of no use unless the starts follow.
    begun: VecDeque<Name>,
}

impl Default for Budget {
    fn default() -> Self {
        Self { bytes: COPY_BURST, since: Instant::now(), begun: VecDeque::new() }
    }
}

impl Budget {
    /// Whether these bytes of `prefix` may be copied, after which its `start` is left. Any credit allows a whole
    /// prefix, which is paid for afterwards.
    fn take(&mut self, bytes: usize, prefix: Name, start: Option<Name>) -> bool {
        let waited = std::mem::replace(&mut self.since, Instant::now()).elapsed();
        self.bytes = (self.bytes + waited.as_secs_f64() * COPY_RATE).min(COPY_BURST);
        let begun = self.begun.iter().position(|&it| it == prefix).and_then(|index| self.begun.remove(index));
        if self.bytes <= 0.0 && begun.is_none() {
            return false;
        }
        self.bytes -= bytes as f64;
        self.begun.truncate(MOST_BEGUN);
        start.inspect(|&start| self.begun.push_front(start));
        true
    }
}

impl Tiers {
    /// Copies those parts that a tier has room for and lacks.
    pub(super) fn save(
        &self,
        Snapshot { tokens, scope, parts }: Snapshot,
        program: &mut dyn Program,
    ) -> Result<()> {
        let chain = Chain::new(&self.model, scope, &tokens);
        let (pages, now) = (chain.pages(), Use::now(chain.pages()));
        let for_host = self.host.as_ref().map_or(0, |host| self.pages_within(pages, host.bound()));
        let for_disk = self.disk.as_ref().map_or(0, |disk| self.pages_within(pages, disk.bound));
        let start = parts.first().and_then(|&(part, _)| match part {
            Part::Page { index: pages @ 1.., .. } => Some(chain.name(pages, Kind::Tokens)),
            _ => None,
        });
        let mut copies = vec![];
        for (part, place) in parts {
            let (name, stamp, bytes) = (chain.name_part(pages, part), now.stamp(part), self.bytes(part));
            let end = if let Part::Page { index, .. } = part { index + 1 } else { pages };
            let host = self.host.as_deref().filter(|host| !host.blocks().touch(name, stamp));
            if host.is_some() && end > for_host {
                self.of_host.dropped_bytes.fetch_add(bytes as u64, Relaxed);
            }
            let host = host.filter(|_| end <= for_host);
            let is_for_disk =
                end <= for_disk && !self.is_on_disk(&name) && self.inbox.queued(&name).is_none();
            if host.is_some() || is_for_disk {
                copies.push(Copy { name, stamp, bytes, place, host, is_for_disk });
            }
        }
        let bytes = copies.iter().map(|copy| copy.bytes).sum();
        let may_copy = lock(&self.budget).take(bytes, chain.name(pages, Kind::Tokens), start) && bytes > 0;
        let blocks = if may_copy { self.copy(&copies, program)? } else { None };
        let mut blocks = blocks.into_iter().flatten().map(Arc::new);
        for Copy { name, stamp, bytes, host, is_for_disk, .. } in copies {
            let block = blocks.next();
            if host.is_some_and(|host| !block.clone().is_some_and(|it| host.insert(name, stamp, it))) {
                self.of_host.dropped_bytes.fetch_add(bytes as u64, Relaxed);
            }
            if is_for_disk && !block.is_some_and(|block| self.inbox.queue(name, stamp, block)) {
                self.of_disk.dropped_bytes.fetch_add(bytes as u64, Relaxed);
            }
        }
        Ok(())
    }

    /// `None` if there is no memory for them.
    fn copy(&self, copies: &[Copy<'_>], program: &mut dyn Program) -> Result<Option<Vec<Vec<u8>>>> {
        // Room is made first, which keeps to the bound, and gives buffers that need not be faulted in.
        let kept = || copies.iter().filter(|copy| copy.host.is_some());
        let bytes = kept().map(|copy| copy.bytes as u64).sum();
        let oldest = self.host.as_ref().zip(kept().map(|copy| copy.stamp).min());
        let removed = oldest.and_then(|(host, stamp)| host.make_room(bytes, stamp));
        let mut spare: Vec<_> = removed.into_iter().flatten().filter_map(Arc::into_inner).collect();
        let reused = |copy: &Copy<'_>| {
            spare.iter().rposition(|it| it.len() == copy.bytes).map(|index| spare.swap_remove(index))
        };
        let reused: Vec<_> = copies.iter().map(reused).collect();
        drop(spare);
        let mut buffers: Vec<_> = reused.into_iter().map(Option::unwrap_or_default).collect();
        if !fill(buffers.iter_mut().zip(copies).map(|(buffer, copy)| (buffer, copy.bytes))) {
            return Ok(None);
        }
        let targets = copies.iter().zip(&mut buffers).map(|(copy, buffer)| (copy.place, &mut buffer[..]));
        Ok(save(program, targets.collect())?.then_some(buffers))
    }
}

/// A part that leaves the device, and the tiers that are to get it.
struct Copy<'a> {
    name: Name,
    stamp: Stamp,
    bytes: usize,
    place: CachePart,
    host: Option<&'a HostCache>,
    is_for_disk: bool,
}

/// Makes each buffer at least so long. False if the host has no memory for that.
///
/// Faulting fresh memory in takes ten times as long as copying to it, so several threads share that.
pub fn fill<'a>(buffers: impl Iterator<Item = (&'a mut Vec<u8>, usize)>) -> bool {
    let mut short: Vec<_> = buffers.filter(|(buffer, len)| buffer.len() < *len).collect();
    if short.iter_mut().any(|(buffer, len)| buffer.try_reserve_exact(*len - buffer.len()).is_err()) {
        return false;
    }
    let (count, short) = (short.len(), Mutex::new(short));
    let next = || lock(&short).pop();
    in_parallel(count, || {
        while let Some((buffer, len)) = next() {
            buffer.resize(len, 0);
        }
    });
    true
}

/// False if the back end lacks the memory to copy with, which harms nothing else.
pub fn save(program: &mut dyn Program, mut targets: Vec<(CachePart, &mut [u8])>) -> Result<bool> {
    match program.save(&mut targets) {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(false),
        saved => saved.map(|()| true),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scheduler::Scope;

    #[test]
    fn a_prefix_that_was_begun_is_finished_and_no_other_is_begun_in_debt() {
        let (mut budget, chain) = (Budget::default(), Chain::new(&[0; 32], Scope::default(), &[0; 256]));
        let name = |pages| chain.name(pages, Kind::Tokens);
        assert!(budget.take(4_000_000_000, name(4), Some(name(2))));
        assert!(!budget.take(1, name(3), Some(name(1))));
        assert_eq!([1, 2, 2].map(|pages| budget.take(1, name(pages), None)), [false, true, false]);
    }
}
