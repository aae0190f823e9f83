//! The plans of a graph's parts, for small steps and for those that stream, and the memory that they take.

use std::collections::BTreeMap;
use std::sync::Arc;

use surefoot_core::split::{Cut, HostedBlock, Shares, Source};
use surefoot_core::{Backend, EXPERT_ROWS, Footprint, Graph, Limits, Plan, Result, WeightInfo, panels};

/// The card takes rows in ahead of their use, up to so many bytes. A layer of a large model computes for about as long
/// as these take to arrive.
const MOST_STAGING: u64 = 128 << 20;

/// A [`Cut`] with a plan for each part.
pub struct Stage {
    pub cut: Cut,
    pub plans: Vec<Plan>,
}

pub struct Stages {
    /// The CPU computes the hosted blocks.
    pub small: Stage,
    /// They stream to the card, in a step with more tokens than `small` takes.
    pub large: Option<Stage>,
}

/// The bytes on the host of the most `rows` that a copy of one of the block's matrices has.
fn copied_bytes(graph: &Graph, block: &HostedBlock, rows: impl Fn(&WeightInfo) -> usize) -> u64 {
    let infos = block.matrices.iter().map(|&index| &graph.weights()[index]);
    infos.map(|info| rows(info).next_multiple_of(EXPERT_ROWS) as u64 * panels::row_bytes(info) as u64).sum()
}

/// The staging memory for refilling caches: one expert of any of the `blocks`.
pub fn refill_bytes(graph: &Graph, blocks: &[HostedBlock]) -> u64 {
    let cached = blocks.iter().filter(|block| block.cached > 0);
    cached.map(|block| copied_bytes(graph, block, |info| info.rows / block.experts)).max().unwrap_or(0)
}

/// The matrices that share a window's memory: the first of each block, the second, and so on.
pub fn overlays(blocks: &[HostedBlock]) -> Vec<Vec<usize>> {
    let count = blocks.iter().map(|block| block.matrices.len()).max().unwrap_or(0);
    (0..count).map(|at| blocks.iter().filter_map(|block| block.matrices.get(at).copied()).collect()).collect()
}

impl Stage {
    fn new(devices: &[Arc<dyn Backend>], graph: &Graph, cut: Cut, limits: &Limits) -> Result<Self> {
        let block_bytes = cut.blocks.iter().map(|block| copied_bytes(graph, block, |info| info.rows)).max();
        let plans = cut.parts.iter().map(|part| {
            let slots = if part.states.is_empty() { 0 } else { limits.state_slots };
            let plan = Plan::for_backend(
                &part.graph,
                &*devices[part.device],
                limits.clone().with_state_slots(slots),
            )?;
            let streams = part.weights.iter().any(|source| matches!(source, Source::Streamed(_)));
            Ok(plan.with_staging(block_bytes.filter(|_| streams).map_or(0, |bytes| bytes.min(MOST_STAGING))))
        });
        Ok(Self { plans: plans.collect::<Result<_>>()?, cut })
    }
}

impl Stages {
    pub fn new(
        devices: &[Arc<dyn Backend>],
        graph: &Graph,
        shares: &Shares,
        limits: &Limits,
    ) -> Result<Self> {
        let from =
            shares.hosted.as_ref().and_then(|it| it.streams_from).filter(|&from| from <= limits.tokens);
        let mut small = limits.clone();
        small.tokens = from.map_or(limits.tokens, |from| from - 1);
        if from.is_some() {
            (small.sequences, small.outputs) =
                (limits.sequences.min(small.tokens), limits.outputs.min(small.tokens));
        }
        Ok(Self {
            small: Stage::new(devices, graph, graph.cut(shares, false), &small)?,
            large: from.map(|_| Stage::new(devices, graph, graph.cut(shares, true), limits)).transpose()?,
        })
    }

    /// Each part's device, plan and weights.
    pub fn parts(&self) -> impl Iterator<Item = (usize, &Plan, &[Source])> {
        let parts =
            [&self.small].into_iter().chain(&self.large).flat_map(|it| it.cut.parts.iter().zip(&it.plans));
        parts.map(|(part, plan)| (part.device, plan, &part.weights[..]))
    }

    /// The memory of each of the `devices`. Its weights are those that it holds for good, and windows count as scratch.
    pub fn footprints(&self, devices: &[Arc<dyn Backend>], graph: &Graph) -> Vec<Footprint> {
        let mut footprints = vec![Footprint::default(); devices.len()];
        let mut seen = BTreeMap::<usize, &[Source]>::new();
        for (device, plan, sources) in self.parts() {
            let (backend, sum) = (&devices[device], &mut footprints[device]);
            let own = backend.footprint(plan);
            let earlier = seen.insert(device, sources);
            sum.scratch = sum.scratch.saturating_add(own.scratch);
            if earlier.is_none() {
                (sum.weights, sum.cache) = (own.weights, own.cache);
            }
            let Some(streaming) = backend.streaming() else { continue };
            let bytes = |wanted: &dyn Fn(&Source) -> bool| -> u64 {
                let weights = sources.iter().zip(plan.graph().weights()).filter(|(source, _)| wanted(source));
                weights.map(|(_, info)| streaming.weight_bytes(info)).fold(0, u64::saturating_add)
            };
            let windows = if let Some(earlier) = earlier {
                sum.weights += bytes(&|source| matches!(source, Source::Own(_)) && !earlier.contains(source));
                let overlays = overlays(&self.small.cut.blocks).into_iter().filter(|_| plan.staging() > 0);
                let infos =
                    |indices: &[usize]| Vec::from_iter(indices.iter().map(|&index| &graph.weights()[index]));
                overlays
                    .map(|indices| streaming.overlaid_bytes(&infos(&indices)))
                    .fold(0, u64::saturating_add)
            } else {
                let cached = bytes(&|source| matches!(source, Source::Cached(_)));
                sum.weights = sum.weights.saturating_sub(cached);
                if cached > 0 {
                    cached.saturating_add(refill_bytes(graph, &self.small.cut.blocks))
                } else {
                    0
                }
            };
            sum.scratch = sum.scratch.saturating_add(windows);
        }
        footprints
    }
}
