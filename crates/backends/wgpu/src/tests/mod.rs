//! Tests of schedules and shaders, for adapters that are described and need not be present.

mod extended;
#[allow(dead_code, reason = "nothing here loads weights")]
mod model;
mod schedules;
mod variants;

use std::ops::RangeInclusive;

use surefoot_core::DeviceKind;

use crate::Switches;
use crate::target::{AMD, APPLE, INTEL, NVIDIA, Offer, Target};

/// The least that WebGPU promises.
fn baseline() -> Offer {
    Offer {
        vendor: 0,
        kind: DeviceKind::Integrated,
        limits: wgpu::Limits::defaults(),
        subgroups: None,
        dot: false,
        matrix_side: None,
        packed_tiles: false,
        has_blocks: false,
    }
}

fn target(offer: &Offer) -> Target {
    Target::new(offer, &Switches::default()).unwrap()
}

/// What the main kinds of adapter offer, and the languages that their shaders are translated to.
fn offers() -> Vec<(Offer, &'static [&'static str])> {
    let gpu = |vendor, kind, widths: RangeInclusive<usize>, shared_kib: u32, matrix_side| Offer {
        vendor,
        kind,
        limits: wgpu::Limits {
            max_compute_invocations_per_workgroup: 1024,
            max_compute_workgroup_size_x: 1024,
            max_compute_workgroup_storage_size: shared_kib << 10,
            max_storage_buffers_per_shader_stage: 31,
            ..wgpu::Limits::defaults()
        },
        subgroups: Some(widths),
        dot: vendor != APPLE,
        matrix_side,
        packed_tiles: vendor == NVIDIA && matrix_side.is_some(),
        has_blocks: vendor != APPLE,
    };
    vec![
        (baseline(), &["msl", "hlsl"]),
        (gpu(APPLE, DeviceKind::Integrated, 32..=32, 32, Some(8)), &["msl"]),
        (gpu(NVIDIA, DeviceKind::Discrete, 32..=32, 32, None), &["hlsl"]),
        (gpu(INTEL, DeviceKind::Integrated, 8..=32, 32, None), &["hlsl"]),
        (gpu(AMD, DeviceKind::Integrated, 64..=64, 32, None), &["hlsl"]),
        // Only Vulkan offers these.
        (gpu(NVIDIA, DeviceKind::Discrete, 32..=32, 48, Some(16)), &[]),
        (gpu(AMD, DeviceKind::Discrete, 32..=64, 64, Some(16)), &[]),
    ]
}
