//! Copies pages and slots out of a program's memory, and back. Each stripe is a task.

use std::sync::{Arc, Mutex, PoisonError};

use surefoot_core::swap::{self, Host, Stripe};
use surefoot_core::{CachePart, Limits, Result, SwapLayout};

use crate::kernels::attention::page_bytes;
use crate::ops::attention::Cache;
use crate::ops::recurrent::State;
use crate::pool::Pool;

/// Names the order of the bytes in `attention.rs`, `quantized_cache.rs`, `indexer.rs` and `recurrent.rs` of `kernels`, and
/// in `ops/convolution.rs`. Change it when they change. The formats of the cache differ in the size of a page.
const LAYOUT: &str = "cpu 1";

/// A stripe for each head of each cache, and then one for each state.
fn stripes(caches: &[Arc<Cache>], states: &[Arc<State>]) -> Vec<Stripe> {
    let heads = caches
        .iter()
        .map(|cache| cache.info)
        .flat_map(|info| vec![Stripe { table: Some(info.table), bytes: page_bytes(&info) }; info.kv_heads]);
    heads
        .chain(states.iter().map(|it| Stripe { table: None, bytes: State::bytes(&it.info, 1) as usize }))
        .collect()
}

pub fn layout(caches: &[Arc<Cache>], states: &[Arc<State>], limits: &Limits) -> SwapLayout {
    swap::layout(LAYOUT, &stripes(caches, states), limits)
}

pub fn exchange<H: Host>(
    pool: &mut Pool,
    (caches, states): (&[Arc<Cache>], &[Arc<State>]),
    limits: &Limits,
    parts: Vec<(CachePart, H)>,
) -> Result<()> {
    let shares = swap::cut(&stripes(caches, states), limits, parts)?;
    let layers =
        caches.iter().map(|it| (&it.memory, it.info.kv_heads)).chain(states.iter().map(|it| (&it.memory, 1)));
    let mut layers: Vec<_> = layers
        .map(|(memory, stripes)| (memory.lock().unwrap_or_else(PoisonError::into_inner), stripes))
        .collect();
    let stripes = layers.iter_mut().flat_map(|(block, stripes)| {
        let memory = block.as_mut_slice::<u8>();
        memory.chunks_mut(memory.len() / *stripes)
    });
    let tasks: Vec<_> =
        stripes.zip(shares).filter(|(_, shares)| !shares.is_empty()).map(Mutex::new).collect();
    pool.run(tasks.len(), &|task, _| {
        let (stripe, shares) = &mut *tasks[task].lock().unwrap_or_else(PoisonError::into_inner);
        shares.iter_mut().for_each(|share| share.host.exchange(&mut stripe[share.offset..]));
    })
}
