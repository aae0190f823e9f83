//! What the scheduler knows of the places beyond the device in which prefixes are kept.
//!
//! It copies nothing itself. It lists [`Transfer`]s as it plans a step, and those are made in order before that step
//! starts. So a page that the step overwrites has been saved, and one that it reads has been restored.

use std::sync::Arc;

use surefoot_core::{CachePart, Program, Result};

use super::RequestId;
use super::kv_cache::Scope;

/// A browser has no store, and its module is the smaller for knowing that.
pub const MAY_EXIST: bool = cfg!(not(target_family = "wasm"));

/// The bytes of a [`Part`], as its back end saved them.
pub type Block = Arc<Vec<u8>>;

/// A piece of a prefix, wherever that lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// The page that is `index` in one of its tables.
    Page { table: usize, index: usize },
    /// The recurrent state after its last token.
    State,
}

/// Where some parts of a prefix lie on the device. It holds until another step starts.
#[derive(Debug, PartialEq, Eq)]
pub struct Snapshot {
    /// Whole pages.
    pub tokens: Vec<u32>,
    pub scope: Scope,
    pub parts: Vec<(Part, CachePart)>,
}

/// Work that must be done before the next step.
pub enum Transfer {
    /// These parts are leaving the device.
    Save(Snapshot),
    Restore(Vec<(CachePart, Block)>),
    /// Something that these tokens start with gave a result that is not finite.
    Forget(Vec<u32>, Scope),
    /// There is nothing to compute until the store has read a prefix.
    Wait,
}

/// A prompt, and what the device has of it.
#[derive(Clone, Copy)]
pub struct Query<'a> {
    /// All but the last, whose output is needed.
    pub tokens: &'a [u32],
    pub scope: Scope,
    /// The tokens that need not be computed.
    pub reused: usize,
    /// The pages that are there in each table that has no window.
    pub shared: usize,
}

/// A prefix that is longer than the device's.
pub struct Fetched {
    pub len: usize,
    /// All that the device lacks of it.
    pub blocks: Vec<(Part, Block)>,
}

/// What a [`Store`] has for a [`Query`].
pub enum Lookup {
    /// Nothing better. It has had a prompt that starts with `seen` of these tokens.
    Miss {
        seen: usize,
    },
    /// Ask again later.
    Coming,
    Ready(Fetched),
}

/// Keeps prefixes beyond the device. All methods but [`Store::transfer`] return at once.
pub trait Store: Send + Sync {
    /// How many tokens a [fetch](Store::fetch) would give, or else the query's own.
    fn longest(&self, query: Query<'_>) -> usize;

    /// Gives the longest prefix, or starts to read it.
    fn fetch(&self, id: RequestId, query: Query<'_>) -> Lookup;

    /// Whether a fetch is under way, so that all that were told to ask again would be told so again.
    fn is_reading(&self) -> bool;

    /// A request has ended. It will fetch nothing more, and may have left prefixes on the device.
    fn note_end(&self, id: RequestId);

    fn transfer(&self, transfer: Transfer, program: &mut dyn Program) -> Result<()>;

    fn counts(&self) -> StoreCounts;
}

/// What one of the places beyond the device has done for a model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TierCounts {
    /// The bytes that it holds.
    pub bytes: u64,
    /// The tokens that came back from it.
    pub restored_tokens: u64,
    /// The bytes that it could not take, for want of time or of room.
    pub dropped_bytes: u64,
}

/// What is kept of a model's prefixes beyond the device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StoreCounts {
    /// The host's memory.
    pub host: TierCounts,
    /// The prompt cache's folder.
    pub disk: TierCounts,
    /// Files that were read and refused.
    pub damaged_files: u64,
}
