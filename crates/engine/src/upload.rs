//! Moves weights from their files to a device, in bounded pieces and on several threads.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::thread;

use surefoot_core::{Backend, Buffer, Graph, PIECE_ROWS, Result, WeightInfo};
use surefoot_models::Weights;

/// Small enough to be repacked while it is still in the processor's cache.
const PIECE_BYTES: usize = 1 << 20;

/// Bounds the memory that pieces take on a host with very many cores.
const MOST_THREADS: usize = 32;

/// Is told how many bytes are done, of how many, by one thread at a time. An error from it stops the work.
pub type Report<'a> = &'a (dyn Fn(u64, u64) -> Result<()> + Sync);

/// Returns a buffer for each of the graph's weights.
pub fn upload(
    backend: &dyn Backend,
    graph: &Graph,
    weights: &Weights,
    threads: usize,
    report: Report<'_>,
) -> Result<Vec<Buffer>> {
    upload_some(backend, (graph, &Vec::from_iter(0..graph.weights().len())), weights, threads, report)
}

/// As [`upload`], for the weights of a graph that have these indices.
pub fn upload_some(
    backend: &dyn Backend,
    (graph, indices): (&Graph, &[usize]),
    weights: &Weights,
    threads: usize,
    report: Report<'_>,
) -> Result<Vec<Buffer>> {
    upload_seen(backend, (graph, indices), weights, threads, report, &|_, _, _| ())
}

/// As [`upload_some`], and shows each piece to `see`, with its weight's index and its first row.
pub(crate) fn upload_seen(
    backend: &dyn Backend,
    (graph, indices): (&Graph, &[usize]),
    weights: &Weights,
    threads: usize,
    report: Report<'_>,
    see: &(dyn Fn(usize, usize, &[u8]) + Sync),
) -> Result<Vec<Buffer>> {
    let infos: Vec<_> = indices.iter().map(|&index| &graph.weights()[index]).collect();
    let total = infos.iter().map(|weight| weight.bytes()).sum();
    report(0, total)?;
    let buffers: Vec<_> = infos.iter().map(|weight| backend.create_weight(weight)).collect::<Result<_>>()?;
    let pieces = pieces(&infos);
    let (next, done, failure) = (AtomicUsize::new(0), Mutex::new(0), OnceLock::new());
    let work = || {
        let mut bytes = vec![];
        while let Some((index, rows)) =
            pieces.get(next.fetch_add(1, Relaxed)).filter(|_| failure.get().is_none())
        {
            let moved = weights
                .read(indices[*index], rows.clone(), &mut bytes)
                .inspect(|()| see(indices[*index], rows.start, &bytes))
                .and_then(|()| backend.upload(&buffers[*index], rows.start, &bytes))
                .and_then(|()| {
                    let mut done = done.lock().unwrap_or_else(PoisonError::into_inner);
                    *done += bytes.len() as u64;
                    report(*done, total)
                });
            if let Err(error) = moved {
                failure.get_or_init(|| error);
            }
        }
    };
    thread::scope(|scope| {
        // Where a thread cannot be started, as in a browser, the others do its share.
        for _ in 1..threads.min(MOST_THREADS) {
            let _ = thread::Builder::new().name("surefoot-upload".into()).spawn_scoped(scope, work);
        }
        work();
    });
    failure.into_inner().map_or(Ok(buffers), Err)
}

fn pieces(weights: &[&WeightInfo]) -> Vec<(usize, Range<usize>)> {
    let mut pieces = vec![];
    for (index, weight) in weights.iter().enumerate() {
        let rows = (PIECE_BYTES / weight.row_bytes() / PIECE_ROWS).max(1) * PIECE_ROWS;
        pieces.extend(
            (0..weight.rows).step_by(rows).map(|first| (index, first..weight.rows.min(first + rows))),
        );
    }
    pieces
}
