//! Copying pages of the KV cache and slots of recurrent state to the host and back.

use crate::{Error, Limits, Result};

/// What [`Program::save`](crate::Program::save) and [`Program::restore`](crate::Program::restore) copy as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CachePart {
    /// One page of every cache that uses a page table.
    Page {
        /// The index of the table's window in [`Graph::windows`](crate::Graph::windows).
        table: usize,
        /// The page's number.
        page: u32,
    },
    /// One slot of every recurrent state.
    Slot(u32),
}

impl CachePart {
    /// Its table, which a slot lacks, and its number.
    fn place(self) -> (Option<usize>, usize) {
        match self {
            Self::Page { table, page } => (Some(table), page as usize),
            Self::Slot(slot) => (None, slot as usize),
        }
    }
}

/// How a program's [parts](CachePart) lie in the host's memory.
///
/// A saved page may be restored into any page of its table, and a slot into any slot. That holds for every program
/// of the same graph that has an equal layout, whatever its limits are, and in another process too.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SwapLayout {
    /// Names the order and the meaning of the bytes, and changes when they do.
    pub name: String,
    /// The bytes of a page, for each table.
    pub page_bytes: Vec<usize>,
    /// The bytes of a slot; 0 without recurrent state.
    pub slot_bytes: usize,
}

impl SwapLayout {
    /// One that has these fields.
    pub fn new(name: impl Into<String>, page_bytes: Vec<usize>, slot_bytes: usize) -> Self {
        Self { name: name.into(), page_bytes, slot_bytes }
    }

    /// The bytes of `part`, unless its table does not exist.
    pub fn bytes(&self, part: CachePart) -> Option<usize> {
        part.place().0.map_or(Some(self.slot_bytes), |table| self.page_bytes.get(table).copied())
    }
}

/// A stretch of a back end's memory that has a share of every page of one table, or of every slot. The shares lie
/// end to end, in the order of their numbers. On the host, a part is its shares in the order of the stripes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stripe {
    /// `None` for slots.
    pub table: Option<usize>,
    /// The bytes of one share.
    pub bytes: usize,
}

/// Bytes on the host: `&[u8]` to restore from, or `&mut [u8]` to save to.
pub trait Host: AsRef<[u8]> + Default + Send {
    /// Whether the back end's memory is written.
    const RESTORES: bool;

    /// Takes off its first `len` bytes.
    fn split_front(&mut self, len: usize) -> Self;

    /// Copies to or from the first bytes of `memory`.
    fn exchange(&mut self, memory: &mut [u8]);
}

impl Host for &[u8] {
    const RESTORES: bool = true;

    fn split_front(&mut self, len: usize) -> Self {
        self.split_off(..len).unwrap_or_default()
    }

    fn exchange(&mut self, memory: &mut [u8]) {
        memory[..self.len()].copy_from_slice(self);
    }
}

impl Host for &mut [u8] {
    const RESTORES: bool = false;

    fn split_front(&mut self, len: usize) -> Self {
        self.split_off_mut(..len).unwrap_or_default()
    }

    fn exchange(&mut self, memory: &mut [u8]) {
        self.copy_from_slice(&memory[..self.len()]);
    }
}

/// A part's share of one stripe.
pub struct Share<H> {
    /// Where it starts in the stripe, in bytes.
    pub offset: usize,
    /// Its bytes on the host.
    pub host: H,
}

/// The layout of a program that has these `stripes` and `limits`.
pub fn layout(name: &str, stripes: &[Stripe], limits: &Limits) -> SwapLayout {
    let bytes = |table| stripes.iter().filter(|it| it.table == table).map(|it| it.bytes).sum();
    SwapLayout::new(name, (0..limits.pages.len()).map(Some).map(bytes).collect(), bytes(None))
}

/// The parts of [`Program::save`](crate::Program::save), as [`cut`] takes them.
pub fn targets<'a>(parts: &'a mut [(CachePart, &mut [u8])]) -> Vec<(CachePart, &'a mut [u8])> {
    parts.iter_mut().map(|(part, bytes)| (*part, &mut **bytes)).collect()
}

/// The shares of `parts` in each of `stripes`, by rising offset. Refuses a part that is outside `limits`, has another
/// length than its layout's, or is restored twice.
pub fn cut<H: Host>(
    stripes: &[Stripe],
    limits: &Limits,
    mut parts: Vec<(CachePart, H)>,
) -> Result<Vec<Vec<Share<H>>>> {
    let refuse = |why| Err(Error::internal("cannot copy a part of the cache", why));
    parts.sort_unstable_by_key(|(part, _)| part.place());
    if H::RESTORES && parts.windows(2).any(|pair| pair[0].0 == pair[1].0) {
        return refuse("it is restored twice");
    }
    let layout = layout("", stripes, limits);
    let mut shares: Vec<Vec<Share<H>>> = stripes.iter().map(|_| vec![]).collect();
    for (part, mut host) in parts {
        let (table, number) = part.place();
        let count = table.map_or(Some(&limits.state_slots), |table| limits.pages.get(table));
        if count.is_none_or(|&count| number >= count) {
            return refuse("it does not exist");
        }
        if layout.bytes(part) != Some(host.as_ref().len()) {
            return refuse("its bytes on the host have another length");
        }
        for (stripe, shares) in stripes.iter().zip(&mut shares).filter(|(stripe, _)| stripe.table == table) {
            shares.push(Share { offset: number * stripe.bytes, host: host.split_front(stripe.bytes) });
        }
    }
    Ok(shares)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_are_cut_by_stripe_and_checked() {
        let stripes = [(Some(0), 2), (None, 3), (Some(0), 1)].map(|(table, bytes)| Stripe { table, bytes });
        let limits = Limits::new(1, 1, 1, 1, vec![4]).with_state_slots(2);
        let page = |page| CachePart::Page { table: 0, page };
        let cut = |parts: &[(CachePart, &'static [u8])]| cut(&stripes, &limits, parts.to_vec());
        let shares = cut(&[(page(3), b"abc"), (CachePart::Slot(1), b"def"), (page(0), b"ghi")]).unwrap();
        let found: Vec<Vec<_>> =
            shares.iter().map(|shares| shares.iter().map(|it| (it.offset, it.host)).collect()).collect();
        let expected: [&[(usize, &[u8])]; 3] =
            [&[(0, b"gh"), (6, b"ab")], &[(3, b"def")], &[(0, b"i"), (3, b"c")]];
        assert_eq!(found, expected);

        assert!(cut(&[(page(4), b"abc")]).is_err());
        assert!(cut(&[(CachePart::Page { table: 1, page: 0 }, b"")]).is_err());
        assert!(cut(&[(CachePart::Slot(2), b"abc")]).is_err());
        assert!(cut(&[(page(0), b"ab")]).is_err());
        assert!(cut(&[(page(1), b"abc"), (page(0), b"abc"), (page(1), b"abc")]).is_err());
    }
}
