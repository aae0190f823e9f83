//! Moves pages and slots between a device and the host's ordinary memory, through a little staging memory.
//!
//! One thread copies far slower than a card's link does, so several each take a [`Lane`]: while one fills its staging
//! memory, the device empties another's. A lane's load lies in the order of the device's memory, so that neighbouring
//! pages make one copy. The threads last for one call.

use std::ops::Range;
use std::sync::Mutex;
use std::thread;

use surefoot_core::swap::{self, Host, Share, Stripe};
use surefoot_core::{CachePart, Limits, Result, SwapLayout};

use crate::lock;

/// Tuned on an H200, where they copy 31 GB/s: four copy 22, and twelve 34.
const MOST_LANES: usize = 8;

/// A copy between one of the device's buffers and a lane's staging memory. Its bounds are multiples of 4, if the
/// stripes and the lanes are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transfer {
    /// The index of the buffer's stripe.
    pub stripe: usize,
    /// Where the bytes start in that buffer.
    pub offset: usize,
    /// Where they lie in the staging memory.
    pub staged: Range<usize>,
}

/// What a lane carries at once. Its transfers lie end to end, from the start of the staging memory.
pub struct Load<H> {
    /// For the device to do.
    pub transfers: Vec<Transfer>,
    /// The same bytes on the host, each with its place in the staging memory.
    pub pieces: Vec<(Range<usize>, H)>,
}

impl<H> Load<H> {
    /// How much of the staging memory it takes.
    pub fn bytes(&self) -> usize {
        self.transfers.last().map_or(0, |last| last.staged.end)
    }
}

impl Load<&[u8]> {
    /// Copies the host's bytes into `staging`.
    pub fn fill(&self, staging: &mut [u8]) {
        self.pieces.iter().for_each(|(place, host)| staging[place.clone()].copy_from_slice(host));
    }
}

impl Load<&mut [u8]> {
    /// Copies `staging` into the host's bytes.
    pub fn drain(&mut self, staging: &[u8]) {
        self.pieces.iter_mut().for_each(|(place, host)| host.copy_from_slice(&staging[place.clone()]));
    }
}

/// Staging memory, which one thread uses at a time. Its copies follow all that the program has queued, and have
/// ended when a method returns. One that has failed is not used again.
pub trait Lane: Sized + Send {
    /// What all lanes of a program share: its queue, and the buffer of each stripe.
    type Link: Sync;

    /// The size of the staging memory.
    const BYTES: usize;

    /// Allocates one.
    fn new(link: &Self::Link) -> Result<Self>;

    /// Copies from the host to the device.
    fn send(&mut self, link: &Self::Link, load: &mut Load<&[u8]>) -> Result<()>;

    /// Copies from the device to the host.
    fn fetch(&mut self, link: &Self::Link, load: &mut Load<&mut [u8]>) -> Result<()>;
}

/// Does a program's saving and restoring. Lanes are made when they are first needed, and kept.
pub struct Swapper<L: Lane> {
    lanes: Vec<Option<L>>,
    link: L::Link,
    stripes: Vec<Stripe>,
}

impl<L: Lane> Swapper<L> {
    /// `link` has a buffer for each of `stripes`.
    pub fn new(link: L::Link, stripes: Vec<Stripe>) -> Self {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        Self { lanes: (0..cores.min(MOST_LANES)).map(|_| None).collect(), link, stripes }
    }

    /// The layout, under the back end's `name` for it.
    pub fn layout(&self, name: &str, limits: &Limits) -> SwapLayout {
        swap::layout(name, &self.stripes, limits)
    }

    /// As [`Program::save`](surefoot_core::Program::save).
    pub fn save(&mut self, limits: &Limits, parts: &mut [(CachePart, &mut [u8])]) -> Result<()> {
        self.carry(swap::cut(&self.stripes, limits, swap::targets(parts))?, L::fetch)
    }

    /// As [`Program::restore`](surefoot_core::Program::restore). With no parts it makes the lanes, which takes about
    /// 10 ms, so that the first real call need not.
    pub fn restore(&mut self, limits: &Limits, parts: &[(CachePart, &[u8])]) -> Result<()> {
        if parts.is_empty() {
            for lane in self.lanes.iter_mut().filter(|lane| lane.is_none()) {
                *lane = Some(L::new(&self.link)?);
            }
        }
        self.carry(swap::cut(&self.stripes, limits, parts.to_vec())?, L::send)
    }

    fn carry<H: Host>(
        &mut self,
        shares: Vec<Vec<Share<H>>>,
        copy: fn(&mut L, &L::Link, &mut Load<H>) -> Result<()>,
    ) -> Result<()> {
        let (link, loads) = (&self.link, pack(shares, L::BYTES));
        let threads = loads.len().min(self.lanes.len());
        // A failure takes the place of the loads that are left, which stops the other threads.
        let left = Mutex::new(Ok(loads.into_iter()));
        let next = || lock(&left).as_mut().ok()?.next();
        let work = |lane: &mut Option<L>| {
            let done = std::iter::from_fn(next).try_for_each(|mut load| match lane {
                Some(lane) => copy(lane, link, &mut load),
                None => copy(lane.insert(L::new(link)?), link, &mut load),
            });
            if let Err(error) = done {
                (*lock(&left), *lane) = (Err(error), None);
            }
        };
        if let Some((own, others)) = self.lanes[..threads].split_first_mut() {
            thread::scope(|scope| {
                for lane in others {
                    // If the system has no thread to give, the others do its part.
                    let _ = thread::Builder::new()
                        .name("surefoot-swap".into())
                        .spawn_scoped(scope, || work(lane));
                }
                work(own);
            });
        }
        lock(&left).as_ref().map(drop).map_err(Clone::clone)
    }
}

/// Fills loads of `most_bytes` with the shares of one stripe after another.
fn pack<H: Host>(shares: Vec<Vec<Share<H>>>, most_bytes: usize) -> Vec<Load<H>> {
    let empty = || Load { transfers: vec![], pieces: vec![] };
    let (mut loads, mut load) = (vec![], empty());
    for (stripe, shares) in shares.into_iter().enumerate() {
        for Share { mut offset, mut host } in shares {
            while !host.as_ref().is_empty() {
                if load.bytes() == most_bytes {
                    loads.push(std::mem::replace(&mut load, empty()));
                }
                let staged = load.bytes()..most_bytes.min(load.bytes() + host.as_ref().len());
                load.pieces.push((staged.clone(), host.split_front(staged.len())));
                match load.transfers.last_mut() {
                    Some(last) if last.stripe == stripe && last.offset + last.staged.len() == offset => {
                        last.staged.end = staged.end;
                    }
                    _ => load.transfers.push(Transfer { stripe, offset, staged: staged.clone() }),
                }
                offset += staged.len();
            }
        }
    }
    loads.extend((load.bytes() > 0).then_some(load));
    loads
}

#[cfg(test)]
mod tests {
    use surefoot_core::Error;

    use super::*;

    /// The buffers, and the transfers that they have seen.
    type Fake = Mutex<(Vec<Vec<u8>>, Vec<Transfer>)>;

    impl Lane for [u8; 8] {
        type Link = Fake;
        const BYTES: usize = 8;

        fn new(_: &Fake) -> Result<Self> {
            Ok([0; 8])
        }

        fn send(&mut self, link: &Fake, load: &mut Load<&[u8]>) -> Result<()> {
            load.fill(self);
            let (buffers, seen) = &mut *lock(link);
            seen.extend_from_slice(&load.transfers);
            for Transfer { stripe, offset, staged } in load.transfers.iter().cloned() {
                let buffer =
                    buffers.get_mut(stripe).ok_or_else(|| Error::internal("cannot copy", "it is lost"))?;
                buffer[offset..][..staged.len()].copy_from_slice(&self[staged]);
            }
            Ok(())
        }

        fn fetch(&mut self, link: &Fake, load: &mut Load<&mut [u8]>) -> Result<()> {
            for Transfer { stripe, offset, staged } in load.transfers.iter().cloned() {
                self[staged.clone()].copy_from_slice(&lock(link).0[stripe][offset..][..staged.len()]);
            }
            load.drain(self);
            Ok(())
        }
    }

    #[test]
    fn neighbours_make_one_copy_and_a_failure_is_reported() {
        let stripes = [(Some(0), 2), (Some(0), 1), (None, 10)].map(|(table, bytes)| Stripe { table, bytes });
        let buffers = [10, 5, 20].map(|bytes| vec![b'.'; bytes]).to_vec();
        let mut swapper = Swapper::<[u8; 8]>::new(Mutex::new((buffers, vec![])), stripes.to_vec());
        let limits = Limits::new(1, 1, 1, 1, vec![5]).with_state_slots(2);
        let (page, slot) = (|page| CachePart::Page { table: 0, page }, CachePart::Slot(1));
        let parts: [(_, &[u8]); 4] =
            [(page(4), b"ghI"), (slot, b"0123456789"), (page(1), b"cdF"), (page(0), b"abE")];
        swapper.restore(&limits, &[]).unwrap();
        assert!(swapper.lanes.iter().all(Option::is_some));
        swapper.restore(&limits, &parts).unwrap();
        let (buffers, seen) = lock(&swapper.link).clone();
        assert_eq!(buffers, [&b"abcd....gh"[..], b"EF..I", b"..........0123456789"]);
        assert!(
            seen.len() == 6 && seen.contains(&Transfer { stripe: 0, offset: 0, staged: 0..4 }),
            "{seen:?}"
        );

        let (mut first, mut second) = ([0; 10], [0; 3]);
        swapper.save(&limits, &mut [(slot, &mut first), (page(1), &mut second)]).unwrap();
        assert_eq!((&first, &second), (b"0123456789", b"cdF"));

        lock(&swapper.link).0.pop();
        assert!(swapper.restore(&limits, &parts).is_err());
    }
}
