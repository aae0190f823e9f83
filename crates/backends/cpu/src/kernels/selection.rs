//! Gathers the positions that an indexer has chosen into a page that is laid out like those of the cache.
//!
//! Attention then treats them as a short context of their own, with the products that it always uses. Only the keys or the
//! values of one page are gathered at a time, so they are still in L1 or L2 when they are multiplied.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use surefoot_core::PAGE_TOKENS;

use super::attention::{Queries, half_bytes, is_quantized, page_bytes};
use super::quantized_cache::scale_bytes;
use crate::simd::{LANES, Line, Simd};

/// An F16, or two levels.
type Pair = [u8; 2];

/// The positions that one token attends to, if more groups are complete than are chosen.
#[derive(Clone, Copy)]
pub struct Selected<'a> {
    /// The indexer's row.
    pub groups: &'a [f32],
    /// Positions in a group.
    pub group: usize,
    pub position: usize,
}

/// A half of a page.
#[derive(Clone, Copy)]
pub enum Part {
    Keys,
    Values,
}

/// A slot in a half of a page.
type Place<'a> = (&'a [u8], usize);

impl Selected<'_> {
    /// How many there are.
    pub fn count(&self) -> usize {
        self.groups.len() * self.group + (self.position + 1) % self.group
    }

    /// Copies the keys or the values of a page of them, from number `first` on, to `target`.
    pub fn gather<'t, S: Simd>(
        &self,
        s: S,
        q: &Queries,
        part: Part,
        first: usize,
        target: &'t mut [u8],
    ) -> &'t [u8] {
        let target = &mut target[..half_bytes(q.info)[part as usize]];
        s.enter(
            #[inline(always)]
            || match self.group {
                1 => self.gather_runs::<S, 1>(s, q, part, first, target),
                2 => self.gather_runs::<S, 2>(s, q, part, first, target),
                _ => self.gather_runs::<S, 4>(s, q, part, first, target),
            },
        );
        target
    }

    /// `RUN` positions at a time, which divides a group. The last run may bring stale entries along.
    #[inline(always)]
    fn gather_runs<S: Simd, const RUN: usize>(
        &self,
        s: S,
        q: &Queries,
        part: Part,
        first: usize,
        target: &mut [u8],
    ) {
        let (count, page_bytes, len) = (self.count(), page_bytes(q.info), target.len());
        let skipped = part as usize * half_bytes(q.info)[0];
        let find = |number: usize| -> Place {
            let last = (self.position + 1) / self.group;
            let group = self.groups.get(number / self.group).map_or(last, |&group| group as usize);
            let position = group * self.group + number % self.group;
            let page = q.table[position / PAGE_TOKENS] as usize;
            (&q.pages[page * page_bytes + skipped..][..len], position % PAGE_TOKENS)
        };
        let scales = if is_quantized(q.info) { scale_bytes(q.info.head_dim) } else { 0 };
        let (to_scales, to) = target.split_at_mut(scales);
        let mut upcoming = find(first);
        for slot in (0..PAGE_TOKENS.min(count - first)).step_by(RUN) {
            let places =
                [upcoming, if first + slot + RUN < count { find(first + slot + RUN) } else { upcoming }];
            upcoming = places[1];
            let from = [(&places[0].0[..scales], places[0].1), (&places[1].0[..scales], places[1].1)];
            copy::<S, Pair, PAGE_TOKENS, RUN>(s, from, to_scales, slot);
            let from = [(&places[0].0[scales..], places[0].1), (&places[1].0[scales..], places[1].1)];
            match part {
                Part::Keys => {
                    let len = to.len() / (PAGE_TOKENS / LANES);
                    let panel =
                        |which: usize| (&from[which].0[from[which].1 / LANES * len..][..len], from[which].1);
                    copy::<S, Pair, LANES, RUN>(
                        s,
                        [panel(0), panel(1)],
                        &mut to[slot / LANES * len..][..len],
                        slot,
                    );
                }
                Part::Values if scales == 0 => copy::<S, [Pair; LANES], PAGE_TOKENS, RUN>(s, from, to, slot),
                Part::Values => copy_levels::<S, RUN>(s, from, to, slot),
            }
        }
    }
}

/// Asks for a run's entries.
#[inline(always)]
fn prefetch<S: Simd, T>(s: S, run: &T) {
    for at in (0..size_of::<T>()).step_by(size_of::<Line>()) {
        s.prefetch(std::ptr::from_ref(run).cast::<u8>().wrapping_add(at));
    }
}

/// In each row of `WIDTH` entries, copies a run from the first place to `slot`. Meanwhile it asks for the second place's.
#[inline(always)]
fn copy<S: Simd, T: Pod, const WIDTH: usize, const RUN: usize>(
    s: S,
    places: [Place; 2],
    to: &mut [u8],
    slot: usize,
) {
    let [(from, from_slot), (next, next_slot)] = places;
    let (from, next) = (cast_slice::<u8, T>(from), cast_slice::<u8, T>(next));
    let rows = from.as_chunks::<WIDTH>().0.iter().zip(next.as_chunks::<WIDTH>().0);
    for ((from, next), to) in rows.zip(cast_slice_mut::<u8, T>(to).as_chunks_mut::<WIDTH>().0) {
        prefetch(s, &next.as_chunks::<RUN>().0[next_slot % WIDTH / RUN]);
        to.as_chunks_mut::<RUN>().0[slot % WIDTH / RUN] = from.as_chunks::<RUN>().0[from_slot % WIDTH / RUN];
    }
}

/// The same for the levels of values, where the two bytes of a pair belong to slots that are a line apart.
#[inline(always)]
fn copy_levels<S: Simd, const RUN: usize>(s: S, places: [Place; 2], to: &mut [u8], slot: usize) {
    const WIDTH: usize = PAGE_TOKENS / 2;
    type Panel = [[Pair; LANES]; WIDTH];
    let run = |slot: usize| (slot / (2 * LANES) * LANES + slot % LANES) % WIDTH / RUN;
    let shift = |slot: usize| 8 * (slot / LANES % 2);
    let [(from, from_slot), (next, next_slot)] = places;
    let panels = cast_slice::<u8, Panel>(from).iter().zip(cast_slice::<u8, Panel>(next));
    for ((from, next), to) in panels.zip(cast_slice_mut::<u8, Panel>(to)) {
        prefetch(s, &next.as_chunks::<RUN>().0[run(next_slot)]);
        let from = from.as_chunks::<RUN>().0[run(from_slot)].as_flattened();
        for (to, from) in to.as_chunks_mut::<RUN>().0[run(slot)].as_flattened_mut().iter_mut().zip(from) {
            let level = u16::from_le_bytes(*from) >> shift(from_slot) & 0xff;
            *to = (u16::from_le_bytes(*to) & !(0xff << shift(slot)) | level << shift(slot)).to_le_bytes();
        }
    }
}
