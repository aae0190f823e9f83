//! What every kind of model knows of its place on one device or several.

use surefoot_core::{Bytes, CacheFormat, Footprint, Graph, Limits, Problem};
use surefoot_devices::{Opened, Room};

use crate::sizing::{Layout, slot_bytes};

/// What one device holds of a model.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Share {
    /// The route.
    pub id: String,
    /// The maker's name for the device.
    pub name: String,
    /// The kernels that run on it.
    pub kernels: String,
    /// The bytes of the weights that it holds for good, so without a cache of experts.
    pub weights: u64,
    /// All bytes that the model takes there, with what the driver took if that was measured.
    pub memory: u64,
    /// Which parts of the model those are.
    pub holds: String,
}

impl Share {
    #[doc(hidden)]
    pub fn new(room: &Room, weights: u64, needed: u64, holds: String) -> Self {
        let surefoot_core::DeviceInfo { id, name, kernels, .. } = room.backend.describe();
        Self { id, name, kernels, weights, memory: needed.saturating_add(room.driver), holds }
    }

    pub(crate) fn whole(room: &Room, layout: &Layout) -> Self {
        Self::new(room, layout.footprint.weights, layout.needed, "the whole model".into())
            .beside_files(&layout.graph)
    }

    /// With what no device holds of `graph`, for the share that has the head.
    pub(crate) fn beside_files(self, graph: &Graph) -> Self {
        in_files(graph)
            .map_or(self.clone(), |tables| Self { holds: format!("{}, with {tables}", self.holds), ..self })
    }
}

/// Such as `the n-gram table (11.0 GB) read from the file`.
fn in_files(graph: &Graph) -> Option<String> {
    let bytes = graph.file_tables().map(|table| table.0.bytes()).fold(0, u64::saturating_add);
    graph
        .file_tables()
        .next()
        .map(|first| format!("{} ({}) read from the file", first.0.name(), Bytes(bytes)))
}

/// How often a card had an expert that a token chose, in the steps whose experts did not stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ExpertCacheCounts {
    /// Those that the card computed.
    pub hits: u64,
    /// Those that the CPU computed.
    pub misses: u64,
}

impl ExpertCacheCounts {
    /// Those that have been counted since `earlier`.
    pub fn since(self, earlier: Self) -> Self {
        Self {
            hits: self.hits.saturating_sub(earlier.hits),
            misses: self.misses.saturating_sub(earlier.misses),
        }
    }

    /// The share of hits, unless nothing has been counted.
    pub fn hit_rate(self) -> Option<f64> {
        (self.hits + self.misses > 0).then(|| self.hits as f64 / (self.hits + self.misses) as f64)
    }
}

/// Where a model lies, and its sizes there.
pub struct Placement {
    /// The devices, of which the one with the head leads, and those that were passed over.
    pub opened: Opened,
    /// What each device holds. The first has the head.
    pub shares: Vec<Share>,
    #[cfg(not(target_family = "wasm"))]
    split: Option<std::sync::Arc<crate::split::Split>>,
    /// All that loading warned of.
    pub warnings: Vec<Problem>,
    /// The memory that it takes on all its devices.
    pub footprint: Footprint,
    in_files: Option<String>,
    /// What a sequence and a step can hold.
    pub limits: Limits,
    /// The bytes in each of the limits' slots of recurrent state. The footprint counts them as cache.
    pub slot_bytes: u64,
    /// How its keys and values are stored.
    pub kv_cache: CacheFormat,
    /// Token ids are below this.
    pub vocabulary: usize,
    /// Values in a row of the output.
    pub width: usize,
}

impl Placement {
    /// The devices that were passed over come first among the warnings.
    pub(crate) fn new(opened: Opened, layout: &Layout, shares: Vec<Share>, warnings: Vec<Problem>) -> Self {
        let passed_over = opened.passed_over().iter().map(|passed| passed.problem().clone());
        Self {
            warnings: passed_over.chain(warnings).collect(),
            opened,
            shares,
            #[cfg(not(target_family = "wasm"))]
            split: layout.split.clone(),
            footprint: layout.footprint,
            in_files: in_files(&layout.graph),
            limits: layout.plan.limits().clone(),
            slot_bytes: slot_bytes(&layout.graph),
            // An indexer's cache is always F16, and comes before its attention's.
            kv_cache: layout.graph.caches().last().map_or(CacheFormat::F16, |cache| cache.format),
            vocabulary: layout.graph.vocabulary(),
            width: layout.graph.shape(layout.graph.output()).width,
        }
    }

    /// The counts so far, if a card has a cache of experts.
    pub fn expert_cache(&self) -> Option<ExpertCacheCounts> {
        #[cfg(not(target_family = "wasm"))]
        return self.split.as_ref()?.expert_cache();
        #[cfg(target_family = "wasm")]
        None
    }

    /// The bytes of all slots of recurrent state.
    pub fn state_bytes(&self) -> u64 {
        self.slot_bytes.saturating_mul(self.limits.state_slots as u64)
    }

    /// Its sizes, as a front announces them: `weights 2.7 GB, context 32768 (cache 1.1 GB, state 5 × 53 MB)`.
    pub fn sizes(&self) -> String {
        let pages = self.footprint.cache.saturating_sub(self.state_bytes());
        let cache = match self.kv_cache {
            CacheFormat::F16 => format!("cache {}", Bytes(pages)),
            format => format!("cache {} in {format}", Bytes(pages)),
        };
        let parts = match self.limits.state_slots {
            0 if pages == 0 => String::new(),
            0 => format!(" ({cache})"),
            1 => format!(" ({cache}, state {})", Bytes(self.slot_bytes)),
            slots => format!(" ({cache}, state {slots} × {})", Bytes(self.slot_bytes)),
        };
        let tables = self.in_files.as_ref().map_or(String::new(), |tables| format!(", {tables}"));
        format!("weights {}{tables}, context {}{parts}", Bytes(self.footprint.weights), self.limits.context)
    }
}
