//! Cuts a decoder's graph into a part for each device, and lists the order in which their legs run.
//!
//! [`Shares`] give each [`Section`](crate::Section) a device. `owners` turns that into an owner for each node, adding
//! those that a hosted block needs. `parts` then puts an exchange wherever the owner changes.

mod owners;
mod parts;

use std::ops::Range;

use crate::Graph;

/// Which device holds what. Devices are numbered by the caller.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shares {
    /// The device that looks tokens up.
    pub embedding: usize,
    /// The device of each layer.
    pub layers: Vec<usize>,
    /// The device that gives logits and samples.
    pub head: usize,
    /// The blocks that a card leaves in the host's memory.
    pub hosted: Option<Hosted>,
}

/// Feed-forward blocks that the host holds for layers of a card. Of a mixture, that is only its routed experts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hosted {
    /// The device of those layers.
    pub card: usize,
    /// The CPU.
    pub host: usize,
    /// The layers.
    pub layers: Range<usize>,
    /// How many of each layer's experts the card has room for: none, or more than a token chooses.
    pub cached: usize,
    /// From so many tokens in a step on, the blocks stream to the card. Below that the CPU computes them.
    pub streams_from: Option<usize>,
}

/// What a part binds for one of its weights. Each names a weight of the whole graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The weight itself.
    Own(usize),
    /// A window onto all of it, which is filled by an [`Action::Stream`].
    Streamed(usize),
    /// A window that holds the [cached](Hosted::cached) ones of its experts.
    Cached(usize),
}

/// What one device runs. Its first leg is empty, and so is its last unless it has the graph's output.
#[derive(Clone, Debug)]
pub struct Part {
    /// The device.
    pub device: usize,
    /// It has the page tables of the whole graph, and its values keep their names.
    pub graph: Graph,
    /// One for each of its weights.
    pub weights: Vec<Source>,
    /// The index of each of its caches in the whole graph.
    pub caches: Vec<usize>,
    /// The same for its states.
    pub states: Vec<usize>,
}

/// One thing that the host does in a step. Values wait for their readers in *boxes*, which are numbered and reused.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's lines describe its fields")]
pub enum Action {
    /// Resumes a part with the values in some boxes, and puts what its leg sends into others.
    Leg { part: usize, received: Vec<usize>, sent: Vec<usize> },
    /// Sorts the `choices` of a hosted layer, `chosen` to a row. `hits` are choices among the cached experts, and
    /// `misses` among all. Each has a weight of 0 where the other has the expert.
    LookUp { layer: usize, chosen: usize, choices: usize, hits: usize, misses: usize },
    /// Fills the windows of a hosted layer, in the order of the card's part.
    Stream { layer: usize, part: usize },
}

/// A layer's hosted matrices.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostedBlock {
    /// The layer.
    pub layer: usize,
    /// Their indices in the whole graph.
    pub matrices: Vec<usize>,
    /// The experts in each; 1 in a dense block.
    pub experts: usize,
    /// How many of those the card has room for.
    pub cached: usize,
}

/// One way to run a step.
#[derive(Clone, Debug)]
pub struct Cut {
    /// The last has the graph's output.
    pub parts: Vec<Part>,
    /// In order.
    pub actions: Vec<Action>,
    /// How many boxes they use.
    pub boxes: usize,
    /// By rising layer.
    pub blocks: Vec<HostedBlock>,
}

impl Graph {
    /// This unfused graph, cut by `shares`. With `streams`, the card computes each hosted block that has a row for
    /// every token. The last layer has only the wanted rows, for which streaming would not pay.
    pub fn cut(&self, shares: &Shares, streams: bool) -> Cut {
        parts::cut(owners::Owned::new(self, shares, streams))
    }
}
