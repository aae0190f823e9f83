//! Seeded numbers and weights that are the same on every machine.

use half::{bf16, f16};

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
    /// their layout, and then F16 scales of either sign that bring them to size.
    pub fn encoded(&mut self, format: Format, len: usize, spread: f32) -> Result<Vec<u8>> {
        // Where a block's F16 fields lie, and their sizes: an offset is what centres the levels.
        let fields: &[(usize, f32)] = match format {
            Format::F32 => return Ok(bytemuck::pod_collect_to_vec(&self.values(len, 0.0, spread))),
            Format::F16 => {
                return Ok((0..len)
                    .flat_map(|_| f16::from_f32(spread * self.normal()).to_le_bytes())
                    .collect());
            }
            Format::BF16 => {
                return Ok((0..len)
                    .flat_map(|_| bf16::from_f32(spread * self.normal()).to_le_bytes())
                    .collect());
            }
            Format::Q8_0 | Format::Q4_0 | Format::Q5_0 | Format::IQ4_NL | Format::IQ4_XS => &[(0, 1.0)],
            Format::Q4_1 => &[(0, 1.0), (2, -7.5)],
            Format::Q5_1 => &[(0, 1.0), (2, -15.5)],
            Format::Q2_K => &[(80, 1.0), (82, 1.5)],
            Format::Q3_K => &[(108, 1.0)],
            Format::Q4_K => &[(0, 1.0), (2, 7.5)],
            Format::Q5_K => &[(0, 1.0), (2, 15.5)],
            Format::Q6_K => &[(208, 1.0)],
        };
        let mut block = |unit: f32| {
            let mut block: Vec<u8> = (0..format.block_bytes()).map(|_| (self.bits() >> 24) as u8).collect();
            let unit = if self.below(2) == 0 { unit } else { -unit };
            for &(at, size) in fields {
                let scale = f16::from_f32(unit * size * (1.0 + 0.1 * self.normal()));
                block[at..at + 2].copy_from_slice(&scale.to_le_bytes());
            }
            block
        };
        let mut trial = vec![0.0; format.block_len()];
        format.decode(&block(1.0), &mut trial)?;
        let unit = spread / root_mean_square(&trial) as f32;
        Ok((0..len / format.block_len()).flat_map(|_| block(unit)).collect())
    }
}

pub(super) fn root_mean_square(values: &[f32]) -> f64 {
    (values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>() / values.len() as f64).sqrt()
}
