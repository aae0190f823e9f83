//! Zeroed, aligned memory that is committed when first touched, and whose allocation can fail.

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use bytemuck::Pod;
use surefoot_core::{Bytes, Error, ErrorKind, Result};

const CACHE_LINE: usize = 64;

/// The size of the pages that the system is asked for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pages {
    /// For memory that is filled bit by bit, so that only what is used is committed.
    Small,
    /// For memory that is filled at once and streamed through: fewer faults and TLB misses.
    Huge,
}

#[cfg(not(target_family = "wasm"))]
mod system {
    use super::{NonNull, Pages};

    pub type Owner = memmap2::MmapMut;

    /// Small weights share allocations of this size, since each alone would not fill a huge page.
    pub const SHARED_BYTES: usize = 64 << 20;
    const HUGE_PAGE: usize = 2 << 20;

    pub fn allocate(bytes: usize, pages: Pages) -> Option<(Owner, NonNull<u8>)> {
        let align = if pages == Pages::Huge { HUGE_PAGE } else { 1 };
        let mut map = Owner::map_anon(bytes.max(1).checked_add(align - 1)?).ok()?;
        #[cfg(target_os = "linux")]
        {
            use memmap2::Advice::{HugePage, NoHugePage};
            // Only a hint: a kernel without transparent huge pages refuses it, and nothing changes.
            map.advise(if pages == Pages::Huge { HugePage } else { NoHugePage }).ok();
        }
        let skip = map.as_ptr().addr().wrapping_neg() % align;
        let start = NonNull::from(&mut map[skip..]).cast();
        Some((map, start))
    }
}

#[cfg(target_family = "wasm")]
mod system {
    use super::{CACHE_LINE, NonNull, Pages};

    pub type Owner = Vec<u8>;

    /// Nothing is shared: there are no huge pages, and all that is allocated is committed.
    pub const SHARED_BYTES: usize = 0;

    pub fn allocate(bytes: usize, _: Pages) -> Option<(Owner, NonNull<u8>)> {
        let mut memory: Owner = bytemuck::try_zeroed_vec(bytes.checked_add(CACHE_LINE)?).ok()?;
        let skip = memory.as_ptr().addr().wrapping_neg() % CACHE_LINE;
        let start = NonNull::from(&mut memory[skip..]).cast();
        Some((memory, start))
    }
}

/// The error for `bytes` that the system would not give.
pub fn out_of_memory(purpose: &str, bytes: u64) -> Error {
    Error::new(
        ErrorKind::OutOfMemory,
        format!("cpu cannot hold {purpose}"),
        format!("the system refused {} of memory", Bytes(bytes)),
        "Close other programs, or try a shorter context or a quantized model.",
    )
}

/// Bytes that count as held by this process until the value is dropped, whether committed yet or not.
#[derive(Default)]
pub struct Held(u64);

static NOW_AND_PEAK: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

impl Held {
    pub fn new(bytes: u64) -> Self {
        NOW_AND_PEAK[1].fetch_max(NOW_AND_PEAK[0].fetch_add(bytes, Relaxed) + bytes, Relaxed);
        Self(bytes)
    }

    pub fn now_and_peak() -> [u64; 2] {
        NOW_AND_PEAK.each_ref().map(|bytes| bytes.load(Relaxed))
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if self.0 > 0 {
            NOW_AND_PEAK[0].fetch_sub(self.0, Relaxed);
        }
    }
}

/// Bytes that start on a cache line and belong to this value alone.
pub struct Block {
    start: NonNull<u8>,
    len: usize,
    owner: Option<Arc<system::Owner>>,
    held: Held,
}

// SAFETY: a block owns its bytes as a `Box<[u8]>` does.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Default for Block {
    fn default() -> Self {
        Self { start: NonNull::<u128>::dangling().cast(), len: 0, owner: None, held: Held::default() }
    }
}

impl Block {
    pub fn new(purpose: &str, bytes: u64, pages: Pages) -> Result<Self> {
        let mut block = Self::uncounted(purpose, bytes, pages)?;
        block.held = Held::new(bytes);
        Ok(block)
    }

    fn uncounted(purpose: &str, bytes: u64, pages: Pages) -> Result<Self> {
        let allocated = usize::try_from(bytes).ok().and_then(|len| system::allocate(len, pages));
        let (owner, start) = allocated.ok_or_else(|| out_of_memory(purpose, bytes))?;
        Ok(Self { start, len: bytes as usize, owner: Some(Arc::new(owner)), held: Held::default() })
    }

    /// As many whole `T` as it holds.
    pub fn as_slice<T: Pod>(&self) -> &[T] {
        const { assert!(align_of::<T>() <= align_of::<u128>()) };
        // SAFETY: the bytes are initialized, aligned and kept alive by `owner`, and `T` is plain data.
        unsafe { std::slice::from_raw_parts(self.start.cast().as_ptr(), self.len / size_of::<T>()) }
    }

    /// As many whole `T` as it holds.
    pub fn as_mut_slice<T: Pod>(&mut self) -> &mut [T] {
        const { assert!(align_of::<T>() <= align_of::<u128>()) };
        // SAFETY: as in `as_slice`, and no other block covers these bytes.
        unsafe { std::slice::from_raw_parts_mut(self.start.cast().as_ptr(), self.len / size_of::<T>()) }
    }

    /// Its bytes, for several threads to fill.
    ///
    /// # Safety
    /// No slice of the whole block may exist while a part is being written.
    pub unsafe fn shared(&self) -> Disjoint<'_, u8> {
        Disjoint { start: self.start.as_ptr(), len: self.len, borrow: PhantomData }
    }
}

/// Hands out blocks on huge pages. An allocation is returned when the last block in it is dropped.
#[derive(Default)]
pub struct Arena(Mutex<(Weak<system::Owner>, Block)>);

impl Arena {
    pub fn allocate(&self, purpose: &str, bytes: u64) -> Result<Block> {
        if bytes >= system::SHARED_BYTES as u64 / 8 {
            return Block::new(purpose, bytes, Pages::Huge);
        }
        let (len, taken) = (bytes as usize, (bytes as usize).next_multiple_of(CACHE_LINE));
        // `rest` does not keep its allocation alive, and is used only once `current` has been upgraded.
        let (current, rest) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut owner = current.upgrade();
        if owner.is_none() || rest.len < taken {
            *rest = Block::uncounted(purpose, system::SHARED_BYTES as u64, Pages::Huge)?;
            owner = rest.owner.take();
            *current = owner.as_ref().map_or_else(Weak::new, Arc::downgrade);
        }
        let block = Block { start: rest.start, len, owner, held: Held::new(bytes) };
        // SAFETY: `rest` has at least `taken` bytes, in an allocation that `block` keeps alive.
        rest.start = unsafe { rest.start.add(taken) };
        rest.len -= taken;
        Ok(block)
    }
}

/// A slice of which several threads each write their own parts.
pub struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: `part` gives each element to one thread at a time.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// Where it starts, for prefetching.
    pub fn as_ptr(&self) -> *const T {
        self.start
    }

    /// # Safety
    /// No two parts that exist at the same time may overlap.
    #[inline]
    #[allow(clippy::mut_from_ref, reason = "the caller guarantees that parts are disjoint")]
    pub unsafe fn part(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is in bounds, and the caller guarantees that nothing else refers to it.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }

    /// A part to read, which other threads may read too.
    ///
    /// # Safety
    /// No [`part`](Self::part) that exists at the same time may overlap it.
    pub unsafe fn view(&self, range: Range<usize>) -> &[T]
    where
        T: Sync,
    {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is in bounds, and the caller guarantees that nothing writes it.
        unsafe { std::slice::from_raw_parts(self.start.add(range.start), range.len()) }
    }
}

/// Takes `count` values off the front of `scratch`, and leaves the rest starting on a cache line.
#[inline]
pub fn carve<'a, T: Pod>(scratch: &mut &'a mut [u8], count: usize) -> &'a mut [T] {
    let bytes = count * size_of::<T>();
    let (front, rest) = std::mem::take(scratch).split_at_mut(bytes.next_multiple_of(CACHE_LINE));
    *scratch = rest;
    bytemuck::cast_slice_mut(&mut front[..bytes])
}
