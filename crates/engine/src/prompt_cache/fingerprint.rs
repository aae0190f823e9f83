//! A hash of all that decides what a model writes into its cache.
//!
//! It covers the weights as they go to the device, after quantizing and with every adapter, and so no file's name, size
//! or time. Each piece is hashed by the thread that uploads it, while it is in the processor's cache.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use sha2::{Digest, Sha256};
use surefoot_core::{FileTable, Graph, Op, SwapLayout};
use twox_hash::XxHash64;

use super::lock;
use super::name::Hash;

/// So many rows of a rope table show its frequencies and its scale. Its height is the context, which may change with
/// the memory that is free and does not by itself change any result.
const ROPE_ROWS: usize = 256;

/// A table that stays in its file is too large to hash, so the rows of this many made-up tokens stand for it.
const SAMPLED_TOKENS: usize = 256;

/// Counts the models whose weights were not hashed.
static UNHASHED: AtomicU64 = AtomicU64::new(0);

pub struct Fingerprint<'a> {
    pub graph: &'a Graph,
    /// The indices of the rope tables.
    ropes: BTreeSet<usize>,
    /// The hash of each piece, by its weight and its first row. `None` if it need only be unique in this process.
    pieces: Option<Mutex<BTreeMap<(usize, usize), u64>>>,
}

impl<'a> Fingerprint<'a> {
    /// For a graph that is not fused.
    pub fn new(graph: &'a Graph, outlasts_the_process: bool) -> Self {
        let table = |op: &Op| if let Op::Rope { rope, .. } = op { Some(rope.table.index()) } else { None };
        let ropes = graph.nodes().iter().filter_map(|node| table(&node.op)).collect();
        Self { graph, ropes, pieces: outlasts_the_process.then(Mutex::default) }
    }

    /// Takes in a piece of weight `index`.
    pub fn add(&self, index: usize, first_row: usize, mut bytes: &[u8]) {
        let Some(pieces) = &self.pieces else { return };
        if self.ropes.contains(&index) {
            if first_row > 0 {
                return;
            }
            bytes = &bytes[..bytes.len().min(ROPE_ROWS * self.graph.weights()[index].row_bytes())];
        }
        let hash = XxHash64::oneshot(0, bytes);
        lock(pieces).insert((index, first_row), hash);
    }

    pub fn finish(&self, device: &str, layout: &SwapLayout) -> Hash {
        let Some(pieces) = &self.pieces else {
            return Sha256::digest(UNHASHED.fetch_add(1, Relaxed).to_le_bytes()).into();
        };
        let graph = self.graph;
        let weights = graph.weights().iter().enumerate().map(|(index, weight)| {
            (weight.format, weight.cols, Some(weight.rows).filter(|_| !self.ropes.contains(&index)))
        });
        // A release may correct a kernel, and must not go on from what the faulty one computed.
        let program = (env!("CARGO_PKG_VERSION"), device.split(':').next(), layout);
        let model = (graph.nodes(), graph.caches(), graph.states(), Vec::from_iter(weights));
        let mut hasher = Sha256::new_with_prefix(format!("{program:?}{model:?}"));
        lock(pieces).values().for_each(|piece| hasher.update(piece.to_le_bytes()));
        for FileTable(table) in graph.file_tables() {
            let token = |at: usize| (at.wrapping_mul(0x9e37_79b1) % graph.vocabulary()) as u32;
            let (tokens, mut rows) =
                ((0..SAMPLED_TOKENS * table.span()).map(token), vec![0.0; SAMPLED_TOKENS * table.width()]);
            // If it cannot be read now, no step can read it either.
            hasher.update([u8::from(table.read(&Vec::from_iter(tokens), &mut rows).is_ok())]);
            rows.iter().for_each(|value| hasher.update(value.to_le_bytes()));
        }
        hasher.finalize().into()
    }
}
