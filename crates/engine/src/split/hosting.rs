//! A card's windows onto the blocks that the host holds: those through which they stream, and the caches of experts.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use surefoot_core::panels::Panels;
use surefoot_core::split::{HostedBlock, Source};
use surefoot_core::streaming::{Copier, Origin, RowCopy, Streaming, Window};
use surefoot_core::{Buffer, Bytes, Error, Graph, Program, Result};

use super::expert_cache::ExpertCache;
use super::stages::{overlays, refill_bytes};
use crate::driver::bad_output;
use crate::placement::ExpertCacheCounts;

/// So many misses earn one refill, which reads the host's memory as a miss does and so slows the CPU.
const MISSES_PER_REFILL: usize = 6;

/// No more refills than this are saved up, as by a prompt.
const MOST_SAVED_REFILLS: usize = 1024;

/// The bytes that all models of this process have pinned. The system cannot page those out, so they are held to half of
/// its memory. A matrix beyond that is copied more slowly.
static PINNED: AtomicU64 = AtomicU64::new(0);

struct Pinned {
    bytes: u64,
    matrix: Option<Buffer>,
}

impl Drop for Pinned {
    fn drop(&mut self) {
        PINNED.fetch_sub(self.bytes, Relaxed);
    }
}

fn pin(card: &dyn Streaming, matrices: &[&Arc<dyn Panels>]) -> Vec<Pinned> {
    let (most, mut all) = (surefoot_devices::host_memory().map_or(0, |memory| memory.total / 2), vec![]);
    for (at, matrix) in matrices.iter().enumerate() {
        let mut pinned = Pinned { bytes: matrix.bytes().len() as u64, matrix: None };
        let is_within = PINNED.fetch_add(pinned.bytes, Relaxed) + pinned.bytes <= most;
        let why = match is_within.then(|| card.pin(matrix)) {
            Some(Ok(buffer)) => {
                pinned.matrix = buffer;
                all.extend(pinned.matrix.is_some().then_some(pinned));
                continue;
            }
            Some(Err(error)) => error.problem().why().to_owned(),
            None => "no more than half of the host's memory is pinned".to_owned(),
        };
        let rest = Bytes(matrices[at..].iter().map(|matrix| matrix.bytes().len() as u64).sum());
        tracing::warn!("{rest} of the weights in the host's memory will reach the card more slowly: {why}");
        break;
    }
    all
}

struct Layer {
    block: HostedBlock,
    cache: ExpertCache,
}

pub struct Hosting {
    /// It waits for its work when it is dropped, so it comes before the memory.
    copier: Option<Box<dyn Copier>>,
    /// The layer, the expert and the slot of the refill that is under way.
    refilling: Option<(usize, usize, usize)>,
    /// The misses that no refill has used up.
    credit: usize,
    layers: HashMap<usize, Layer>,
    /// By matrix: its height, and its windows.
    rows: HashMap<usize, usize>,
    streamed: HashMap<usize, Buffer>,
    cached: HashMap<usize, Buffer>,
    _pinned: Vec<Pinned>,
}

impl Hosting {
    /// `matrices` has those of all `blocks`. Each cache starts with the first experts of its layer.
    pub fn new(
        card: &dyn Streaming,
        graph: &Graph,
        blocks: &[HostedBlock],
        matrices: &HashMap<usize, Arc<dyn Panels>>,
        streams: bool,
    ) -> Result<Self> {
        let window = |index: usize, rows| {
            let mut info = graph.weights()[index].clone();
            info.rows = rows;
            Window { info, source: Arc::clone(&matrices[&index]) }
        };
        let rows: HashMap<_, _> =
            matrices.iter().map(|(&index, matrix)| (index, matrix.info().rows)).collect();
        let copied =
            blocks.iter().filter(|block| streams || block.cached > 0).flat_map(|block| &block.matrices);
        let pinned = pin(card, &Vec::from_iter(copied.map(|index| &matrices[index])));
        let (mut streamed, mut cached) = (HashMap::new(), HashMap::new());
        for indices in overlays(blocks).into_iter().filter(|_| streams) {
            let windows: Vec<_> = indices.iter().map(|&index| window(index, rows[&index])).collect();
            streamed.extend(indices.into_iter().zip(card.create_overlaid(&windows)?));
        }
        let staging = refill_bytes(graph, blocks);
        let mut copier = (staging > 0).then(|| card.create_copier(staging)).transpose()?;
        for block in blocks.iter().filter(|block| block.cached > 0) {
            for &index in &block.matrices {
                let first = 0..rows[&index] / block.experts * block.cached;
                cached.extend(card.create_overlaid(&[window(index, first.end)])?.pop().map(|it| (index, it)));
                let copy = RowCopy { from: Origin::Host, rows: first, to: &cached[&index], first_row: 0 };
                copier.iter_mut().try_for_each(|it| {
                    it.start(std::slice::from_ref(&copy)).and(it.is_done(true)).map(drop)
                })?;
            }
        }
        let layer = |block: &HostedBlock| {
            (
                block.layer,
                Layer { block: block.clone(), cache: ExpertCache::new(block.experts, block.cached) },
            )
        };
        let layers = blocks.iter().map(layer).collect();
        Ok(Self { copier, refilling: None, credit: 0, layers, rows, streamed, cached, _pinned: pinned })
    }

    /// The buffer for a source that is not a part's own.
    pub fn window(&self, source: Source) -> Option<&Buffer> {
        match source {
            Source::Own(_) => None,
            Source::Streamed(index) => self.streamed.get(&index),
            Source::Cached(index) => self.cached.get(&index),
        }
    }

    /// See [`Action::LookUp`](surefoot_core::split::Action).
    pub fn look_up(
        &mut self,
        (layer, chosen): (usize, usize),
        choices: &[f32],
        [hits, misses]: [&mut Vec<f32>; 2],
    ) -> Result<ExpertCacheCounts> {
        let cache = &mut self.layers.get_mut(&layer).ok_or_else(not_hosted)?.cache;
        hits.resize(choices.len(), 0.0);
        misses.resize(choices.len(), 0.0);
        let rows =
            choices.chunks(2 * chosen).zip(hits.chunks_mut(2 * chosen)).zip(misses.chunks_mut(2 * chosen));
        let found =
            rows.map(|((choices, hits), misses)| cache.sort(choices, hits, misses)).sum::<Option<usize>>();
        let found = found.ok_or_else(bad_output)?;
        let missed = choices.len() / 2 - found;
        self.credit = (self.credit + missed).min(MOST_SAVED_REFILLS * MISSES_PER_REFILL);
        Ok(ExpertCacheCounts { hits: found as u64, misses: missed as u64 })
    }

    /// Ends a refill that has arrived, and may start one for `layer`, whose cache no leg in flight reads.
    pub fn refill(&mut self, layer: usize) -> Result<()> {
        let Some(copier) = &mut self.copier else { return Ok(()) };
        if let Some((layer, expert, slot)) = self.refilling {
            if !copier.is_done(false)? {
                return Ok(());
            }
            self.layers.get_mut(&layer).ok_or_else(not_hosted)?.cache.admit(expert, slot);
            self.refilling = None;
        }
        let Layer { block, cache } = self.layers.get_mut(&layer).ok_or_else(not_hosted)?;
        let Some((expert, slot)) = (self.credit >= MISSES_PER_REFILL).then(|| cache.evict()).flatten() else {
            return Ok(());
        };
        (self.refilling, self.credit) = (Some((layer, expert, slot)), self.credit - MISSES_PER_REFILL);
        let copy = |index: &usize| {
            let each = self.rows[index] / block.experts;
            let rows = expert * each..(expert + 1) * each;
            RowCopy { from: Origin::Host, rows, to: &self.cached[index], first_row: slot * each }
        };
        copier.start(&Vec::from_iter(block.matrices.iter().map(copy)))
    }

    /// Fills the layer's windows: with the experts that the card has from its cache, and the rest from the host.
    pub fn stream(&self, layer: usize, card: &mut dyn Program) -> Result<()> {
        let Layer { block, cache } = self.layers.get(&layer).ok_or_else(not_hosted)?;
        let experts = Vec::from_iter((0..block.experts).map(|expert| (expert, cache.slot(expert))));
        let mut copies = vec![];
        for index in &block.matrices {
            let (each, to) = (self.rows[index] / block.experts, &self.streamed[index]);
            for run in experts.chunk_by(|(_, slot), (_, next)| slot.map(|slot| slot + 1) == *next) {
                let (expert, slot) = run[0];
                let (from, first) =
                    slot.map_or((Origin::Host, expert), |it| (Origin::Window(&self.cached[index]), it));
                copies.push(RowCopy {
                    from,
                    rows: first * each..(first + run.len()) * each,
                    to,
                    first_row: expert * each,
                });
            }
        }
        card.copy_rows(&copies)
    }
}

pub fn not_hosted() -> Error {
    Error::internal("cannot run a step", "it names a layer that the host does not hold")
}
