//! Copies pages and slots to the host and back.

use bytemuck::cast_slice_mut;

use super::Interpreter;
use super::host::lock;
use crate::swap::{self, Host, Stripe};
use crate::{CacheFormat, CachePart, Result, SwapLayout};

impl Interpreter {
    /// The keys and the values of each cache, and then each state.
    fn stripes(&self) -> Vec<Stripe> {
        let (caches, states) = (self.plan.graph().caches().iter(), self.plan.graph().states().iter());
        let halves =
            caches.flat_map(|it| [Stripe { table: Some(it.table), bytes: it.page_bytes() as usize / 2 }; 2]);
        halves.chain(states.map(|it| Stripe { table: None, bytes: it.slot_bytes() as usize })).collect()
    }

    pub(super) fn layout(&self) -> SwapLayout {
        let is_f16 = self.plan.graph().caches().iter().all(|it| it.format == CacheFormat::F16);
        swap::layout(
            if is_f16 { "reference 1" } else { "reference q8_0 1" },
            &self.stripes(),
            self.plan.limits(),
        )
    }

    pub(super) fn exchange<H: Host>(&self, parts: Vec<(CachePart, H)>) -> Result<()> {
        let mut shares = swap::cut(&self.stripes(), self.plan.limits(), parts)?.into_iter();
        let mut next = |stripe: &mut [u8]| {
            shares.next().into_iter().flatten().for_each(|mut it| it.host.exchange(&mut stripe[it.offset..]));
        };
        for mut cache in self.caches.iter().map(|cache| lock(cache)) {
            next(&mut cache.keys);
            next(&mut cache.values);
        }
        self.states.iter().for_each(|state| next(cast_slice_mut(&mut lock(state).slots)));
        Ok(())
    }
}
