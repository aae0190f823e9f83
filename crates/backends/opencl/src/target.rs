//! What kernels and their sizes are chosen for, and the variable that overrides the choices.

use surefoot_core::{DeviceKind, Result};
use surefoot_gpu::tuning;

use crate::driver::{Called, DeviceId, key};
use crate::layout::TILE_ROWS;

pub(crate) const VARIABLE: &str = "SUREFOOT_OPENCL_TUNING";

/// Threads in a group, in every kernel but the matrix-vector products. The tiles assume this number.
pub(crate) const THREADS: usize = 256;

/// The local memory that the tiles need, which is the least that OpenCL 1.2's full profile allows.
pub(crate) const LOCAL_BYTES: u64 = 32 << 10;

const NVIDIA: u32 = 0x10de;
const CORRECTLY_ROUNDED_DIVISION: u64 = 1 << 7;

/// A GPU's defaults were tuned on an NVIDIA H100 with Llama-1B.
#[derive(Clone, Debug)]
pub(crate) struct Target {
    /// 1 to unroll loops, which keeps arrays in a GPU's registers and only slows a CPU's compiler down.
    pub unroll: usize,
    pub divides_exactly: bool,
    /// The largest buffer. A larger matrix is split.
    pub buffer_bytes: usize,
    /// Tokens in a prefill step.
    pub step_tokens: usize,
    /// Up to this many tokens, a product is a few matrix-vector ones.
    pub few_tokens: usize,
    /// How many threads share a row in a matrix-vector product.
    pub slices: usize,
    /// The same in a product of fewer than `busy_groups` groups.
    pub wide_slices: usize,
    /// How many groups keep the device busy.
    pub busy_groups: usize,
    /// 1 to turn bytes into floats without the conversion instruction.
    pub convert_by_bits: usize,
    /// Decode gives a head one more group for each so many positions.
    pub split_positions: usize,
    /// Rows that are sampled at once, which bounds the scratch memory for their ranks.
    pub sampled_rows: usize,
    /// Rows that the indexer chooses for at once, which bounds the scratch memory for their scores.
    pub indexed_rows: usize,
    /// Launches in one submission, so that the device starts early and no watchdog sees a long one.
    pub submission: usize,
}

impl Target {
    pub fn of(kind: DeviceKind, vendor: u32, id: DeviceId) -> Called<Self> {
        let is_gpu = kind != DeviceKind::Software;
        let is_nvidia = vendor == NVIDIA;
        let most_threads: usize = id.value(key::MAX_WORK_GROUP_SIZE)?;
        let units = id.value::<u32>(key::MAX_COMPUTE_UNITS)? as usize;
        let wide_threads = match (is_gpu, is_nvidia && most_threads >= 2 * THREADS) {
            (false, _) => THREADS / 2,
            (true, false) => THREADS,
            (true, true) => 2 * THREADS,
        };
        let largest: u64 = id.value(key::MAX_MEM_ALLOC_SIZE)?;
        Ok(Self {
            unroll: is_gpu.into(),
            divides_exactly: id.value::<u64>(key::SINGLE_FP_CONFIG)? & CORRECTLY_ROUNDED_DIVISION != 0,
            buffer_bytes: usize::try_from(largest).unwrap_or(usize::MAX),
            step_tokens: if kind == DeviceKind::Discrete { 1024 } else { 256 },
            // The tiles of `matmul` are too few to fill a large card until there are many tokens.
            few_tokens: if kind == DeviceKind::Discrete { (units / 2).clamp(8, 64) } else { 8 },
            slices: THREADS / 2 / TILE_ROWS,
            wide_slices: wide_threads / TILE_ROWS,
            busy_groups: 2 * units,
            convert_by_bits: is_nvidia.into(),
            split_positions: THREADS,
            sampled_rows: 64,
            indexed_rows: 256,
            submission: 32,
        })
    }

    /// Applies a list such as `slices=16,buffer_bytes=1048576`.
    pub fn adjusted(mut self, list: &str) -> Result<Self> {
        let largest = self.buffer_bytes;
        let mut sizes = [
            ("buffer_bytes", 1..=largest, &mut self.buffer_bytes),
            ("step_tokens", 1..=16_384, &mut self.step_tokens),
            ("few_tokens", 1..=16_384, &mut self.few_tokens),
            ("slices", 4..=32, &mut self.slices),
            ("wide_slices", 4..=128, &mut self.wide_slices),
            ("busy_groups", 0..=1 << 20, &mut self.busy_groups),
            ("unroll", 0..=1, &mut self.unroll),
            ("convert_by_bits", 0..=1, &mut self.convert_by_bits),
            ("split_positions", 1..=1 << 24, &mut self.split_positions),
            ("sampled_rows", 1..=1024, &mut self.sampled_rows),
            ("indexed_rows", 1..=16_384, &mut self.indexed_rows),
            ("submission", 1..=1 << 20, &mut self.submission),
        ];
        tuning::apply(VARIABLE, list, &mut sizes, &mut [])?;
        Ok(self)
    }
}
