//! Seeded numbers and weights that are the same on every machine.

use half::{bf16, f16};

use crate::block::{Block, Scales};
use crate::{Format, Result};

/// Knuth's MMIX congruential generator, of which only the upper half is used.
#[derive(Default)]
pub(super) struct Random(u64);

impl Random {
    pub fn bits(&mut self) -> u32 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 32) as u32
    }

    pub fn below(&mut self, bound: usize) -> usize {
        ((u64::from(self.bits()) * bound as u64) >> 32) as usize
    }

    /// Bell-shaped, with mean 0 and spread 1.
    pub fn normal(&mut self) -> f32 {
        (0..3).map(|_| self.bits() as f32 / 2_147_483_648.0 - 1.0).sum()
    }

    pub fn values(&mut self, len: usize, mean: f32, spread: f32) -> Vec<f32> {
        (0..len).map(|_| mean + spread * self.normal()).collect()
    }

    /// `len` values with about this spread. Blocks get random bytes, which reaches every bit of
    /// their layout, and then units of either sign, or scales, that bring them to size.
    pub fn encoded(&mut self, format: Format, len: usize, spread: f32) -> Result<Vec<u8>> {
        let halves = |random: &mut Self, round: fn(f32) -> [u8; 2]| {
            (0..len).flat_map(|_| round(spread * random.normal())).collect()
        };
        match format {
            Format::F32 => return Ok(bytemuck::pod_collect_to_vec(&self.values(len, 0.0, spread))),
            Format::F16 => return Ok(halves(self, |value| f16::from_f32(value).to_le_bytes())),
            Format::BF16 => return Ok(halves(self, |value| bf16::from_f32(value).to_le_bytes())),
            _ => (),
        }
        let fields = format.block().map_or(vec![], units);
        let mut block = |unit: f32| {
            let mut block: Vec<u8> = (0..format.block_bytes()).map(|_| (self.bits() >> 24) as u8).collect();
            let unit = if self.below(2) == 0 { unit } else { -unit };
            for &(at, size) in &fields {
                let scale = f16::from_f32(unit * size * (1.0 + 0.1 * self.normal()));
                block[at..at + 2].copy_from_slice(&scale.to_le_bytes());
            }
            #[cfg(not(target_family = "wasm"))]
            self.bring_to_size(format, unit, &mut block);
            block
        };
        let mut trial = vec![0.0; format.block_len()];
        format.decode(&block(1.0), &mut trial)?;
        let unit = spread / root_mean_square(&trial) as f32;
        let mut bytes: Vec<u8> = (0..len / format.block_len()).flat_map(|_| block(unit)).collect();
        // The blocks of a row share their unit.
        if let (Format::NVFP4_SCALED, Some(at)) = (format, format.minifloats().and_then(|it| it.unit)) {
            (0..bytes.len())
                .step_by(format.block_bytes())
                .for_each(|start| bytes.copy_within(at..at + 4, start + at));
        }
        Ok(bytes)
    }

    /// Makes a random block of a lattice or of minifloats about `unit` times its usual size.
    #[cfg(not(target_family = "wasm"))]
    fn bring_to_size(&mut self, format: Format, unit: f32, block: &mut [u8]) {
        use crate::minifloat::{Minifloats, Scale};

        if let Some(lattice) = format.lattice() {
            let bits = f16::from_f32(unit * (1.0 + 0.1 * self.normal())).to_bits();
            for nibble in 0..4 {
                let (at, value) = (lattice.unit.locate(nibble), (bits >> (4 * nibble)) as u8 & 15);
                block[at / 8] = block[at / 8] & !(15 << (at % 8)) | value << (at % 8);
            }
        }
        let Some(&Minifloats { len, group, scales, unit: unit_at, .. }) = format.minifloats() else { return };
        if let Some(at) = unit_at {
            block[at..at + 4].copy_from_slice(&(unit * (1.0 + 0.1 * self.normal())).to_le_bytes());
        }
        let Some((at, scale)) = scales else { return };
        let (size, most) =
            (if unit_at.is_some() { 64.0 } else { unit.abs() }, if scale == Scale::E8M0 { 255 } else { 126 });
        for byte in &mut block[at..at + len / group] {
            let wanted = size * (1.0 + 0.3 * self.normal());
            *byte = (1..most).find(|&byte| scale.value(byte) >= wanted).unwrap_or(most);
        }
    }
}

/// Where a block's F16 fields lie, and their sizes: an offset is what centres the levels.
fn units(block: &Block) -> Vec<(usize, f32)> {
    let middle = ((1 << block.levels.width()) - 1) as f32 / 2.0;
    let offset = if block.scales == Scales::None { -middle } else { middle };
    [(block.unit, 1.0)].into_iter().chain(block.offset_unit.map(|at| (at, offset))).collect()
}

pub(super) fn root_mean_square(values: &[f32]) -> f64 {
    (values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>() / values.len() as f64).sqrt()
}
