//! A stand-in for a card, which can be part of a split and fails when it is told to. The server's tests use it too.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use surefoot::Model;
use surefoot_core::reference::Reference;
use surefoot_core::streaming::{RowCopy, Streaming};
use surefoot_core::{
    Ability, Backend, Bindings, Buffer, CacheInfo, CachePart, DeviceInfo, DeviceKind, Error, ErrorKind,
    Footprint, Format, Graph, Output, Plan, Program, Result, StateInfo, Step, SwapLayout, WeightInfo,
};

/// The card counts each byte of weights so many times, so that they outweigh a tiny model's cache as a real one's do.
const WEIGHT_SCALE: u64 = 500;

/// Adds a device by the name `id`, and gives the flag that makes it fail.
pub fn register(id: &'static str) -> Arc<AtomicBool> {
    let is_lost = Arc::<AtomicBool>::default();
    surefoot::backend::register(Arc::new(Card(id, Arc::clone(&is_lost)))).unwrap();
    is_lost
}

/// A limit under which the card `id` leaves experts of the model in `folder` to the CPU, and has a cache of them.
pub fn limit_for_a_cache(folder: &Path, id: &str) -> u64 {
    let builder = Model::builder(folder).context(256).batch_size(2);
    let whole = builder.clone().device(id).load().unwrap().placement()[0].weights;
    let load = |limit| builder.clone().device(format!("{id}+cpu")).memory_limit(id, limit).load().unwrap();
    let mut limits = (50..100).rev().step_by(3).map(|percent| whole / 100 * percent);
    limits.find(|&limit| load(limit).expert_cache().is_some()).unwrap()
}

struct Card(&'static str, Arc<AtomicBool>);

impl Backend for Card {
    /// It is software, so that `auto` leaves it alone in other tests.
    fn describe(&self) -> DeviceInfo {
        DeviceInfo { id: self.0.into(), kind: DeviceKind::Software, ..Reference.describe() }
    }

    fn streaming(&self) -> Option<&dyn Streaming> {
        Reference.streaming()
    }

    fn abilities(&self) -> &[Ability] {
        Reference.abilities()
    }

    fn formats(&self) -> &[Format] {
        Reference.formats()
    }

    fn check(&self, graph: &Graph) -> Result<()> {
        Reference.check(graph)
    }

    fn footprint(&self, plan: &Plan) -> Footprint {
        let plain = Reference.footprint(plan);
        Footprint { weights: WEIGHT_SCALE * plain.weights, ..plain }
    }

    fn create_weight(&self, info: &WeightInfo) -> Result<Buffer> {
        Reference.create_weight(info)
    }

    fn upload(&self, weight: &Buffer, first_row: usize, bytes: &[u8]) -> Result<()> {
        Reference.upload(weight, first_row, bytes)
    }

    fn create_cache(&self, info: &CacheInfo, pages: usize) -> Result<Buffer> {
        Reference.create_cache(info, pages)
    }

    fn create_state(&self, info: &StateInfo, slots: usize) -> Result<Buffer> {
        Reference.create_state(info, slots)
    }

    fn compile(&self, plan: Plan, bindings: Bindings) -> Result<Box<dyn Program>> {
        Ok(Box::new(Fallible(Reference.compile(plan, bindings)?, Arc::clone(&self.1))))
    }
}

struct Fallible(Box<dyn Program>, Arc<AtomicBool>);

impl Program for Fallible {
    /// The error does not name the device, which is left to Surefoot.
    fn run(&mut self, step: &Step) -> Result<()> {
        if self.1.load(SeqCst) {
            return Err(Error::new(
                ErrorKind::Device,
                "the card is lost",
                "it was told to be",
                "Start again.",
            ));
        }
        self.0.run(step)
    }

    fn sent(&mut self, step: &Step, values: &mut [Vec<f32>]) -> Result<()> {
        self.0.sent(step, values)
    }

    fn resume(&mut self, step: &Step, received: &[&[f32]]) -> Result<()> {
        self.0.resume(step, received)
    }

    fn copy_rows(&mut self, copies: &[RowCopy<'_>]) -> Result<()> {
        self.0.copy_rows(copies)
    }

    fn is_ready(&mut self) -> Result<bool> {
        self.0.is_ready()
    }

    fn wait(&mut self, output: &mut Output) -> Result<()> {
        self.0.wait(output)
    }

    fn swap_layout(&self) -> Option<SwapLayout> {
        self.0.swap_layout()
    }

    fn save(&mut self, parts: &mut [(CachePart, &mut [u8])]) -> Result<()> {
        self.0.save(parts)
    }

    fn restore(&mut self, parts: &[(CachePart, &[u8])]) -> Result<()> {
        self.0.restore(parts)
    }
}
