//! The sizes and choices that differ between devices, and the variable that overrides them.

use surefoot_core::{DeviceKind, Error, ErrorKind, Result};

use crate::devices::{Device, key};
use crate::driver::{Called, DeviceId};
use crate::layout::TILE_ROWS;
use crate::source::THREADS;

pub(crate) const VARIABLE: &str = "SUREFOOT_OPENCL_TUNING";

const NVIDIA: u32 = 0x10de;
const CORRECTLY_ROUNDED_DIVISION: u64 = 1 << 7;

/// A GPU's defaults were tuned on an NVIDIA H100 with Llama-1B.
#[derive(Clone, Debug)]
pub(crate) struct Tuning {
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
    /// Launches in one submission, so that the device starts early and no watchdog sees a long one.
    pub submission: usize,
}

impl Tuning {
    pub fn of(device: &Device, id: DeviceId) -> Called<Self> {
        let is_gpu = device.kind != DeviceKind::Software;
        let is_nvidia = device.vendor == NVIDIA;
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
            step_tokens: if device.kind == DeviceKind::Discrete { 1024 } else { 256 },
            // The tiles of `matmul` are too few to fill a large card until there are many tokens.
            few_tokens: if device.kind == DeviceKind::Discrete { (units / 2).clamp(8, 64) } else { 8 },
            slices: THREADS / 2 / TILE_ROWS,
            wide_slices: wide_threads / TILE_ROWS,
            busy_groups: 2 * units,
            convert_by_bits: is_nvidia.into(),
            split_positions: THREADS,
            sampled_rows: 64,
            submission: 32,
        })
    }

    /// Applies a list such as `slices=16,buffer_bytes=1048576`.
    pub fn with(mut self, settings: &str) -> Result<Self> {
        let largest = self.buffer_bytes;
        let mut known = [
            ("buffer_bytes", &mut self.buffer_bytes, 1..=largest),
            ("step_tokens", &mut self.step_tokens, 1..=16_384),
            ("few_tokens", &mut self.few_tokens, 1..=16_384),
            ("slices", &mut self.slices, 4..=32),
            ("wide_slices", &mut self.wide_slices, 4..=128),
            ("busy_groups", &mut self.busy_groups, 0..=1 << 20),
            ("unroll", &mut self.unroll, 0..=1),
            ("convert_by_bits", &mut self.convert_by_bits, 0..=1),
            ("split_positions", &mut self.split_positions, 1..=1 << 24),
            ("sampled_rows", &mut self.sampled_rows, 1..=1024),
            ("submission", &mut self.submission, 1..=1 << 20),
        ];
        let refuse = |why, fix| Error::new(ErrorKind::Usage, format!("cannot use {VARIABLE}"), why, fix);
        let names = known.each_ref().map(|(name, ..)| *name).join(", ");
        for setting in settings.split(',').map(str::trim).filter(|setting| !setting.is_empty()) {
            let (name, number) = setting.split_once('=').unwrap_or((setting, ""));
            let Some((_, value, range)) = known.iter_mut().find(|(known, ..)| *known == name) else {
                return Err(refuse(format!("{name:?} is not a setting"), format!("Use some of {names}.")));
            };
            **value = number.parse().ok().filter(|number| range.contains(number)).ok_or_else(|| {
                let fix = format!("Give a whole number from {} to {}.", range.start(), range.end());
                refuse(format!("{name} cannot be {number:?}"), fix)
            })?;
        }
        Ok(self)
    }
}
