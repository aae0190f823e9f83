//! Tests of schedules and shaders, for adapters that are described and need not be present.

mod extended;
#[allow(dead_code, reason = "nothing here loads weights")]
mod model;
mod schedules;
mod variants;

use std::ops::RangeInclusive;

use surefoot_core::DeviceKind;

use crate::Switches;
use crate::matrix_units::Shape;
use crate::target::{AMD, APPLE, INTEL, NVIDIA, Offer, Target};

/// The least that WebGPU promises.
fn baseline() -> Offer {
    Offer {
        vendor: 0,
        kind: DeviceKind::Integrated,
        limits: wgpu::Limits::defaults(),
        subgroups: None,
        dot: false,
        matrix_shapes: vec![],
        packed_tiles: false,
        has_blocks: false,
    }
}

fn target(offer: &Offer) -> Target {
    Target::new(offer, &Switches::default()).unwrap()
}

/// What the main kinds of adapter offer, and what their shaders are given to on Metal or DX12.
fn offers() -> Vec<(Offer, &'static [&'static str])> {
    let gpu = |vendor, kind, widths: RangeInclusive<usize>, shared_kib: u32, shape: Option<Shape>| Offer {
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
        matrix_shapes: Vec::from_iter(shape),
        packed_tiles: vendor == NVIDIA && shape.is_some(),
        has_blocks: vendor != APPLE,
    };
    vec![
        (baseline(), &["msl"]),
        (gpu(APPLE, DeviceKind::Integrated, 32..=32, 32, Some([8; 3])), &["msl"]),
        (gpu(NVIDIA, DeviceKind::Discrete, 32..=32, 32, None), &["dxc"]),
        (gpu(INTEL, DeviceKind::Integrated, 8..=32, 32, None), &["dxc"]),
        (gpu(AMD, DeviceKind::Integrated, 64..=64, 32, None), &["dxc"]),
        // Only Vulkan offers these.
        (gpu(NVIDIA, DeviceKind::Discrete, 32..=32, 48, Some([16; 3])), &[]),
        (gpu(AMD, DeviceKind::Discrete, 32..=64, 64, Some([16; 3])), &[]),
        (gpu(INTEL, DeviceKind::Discrete, 16..=32, 48, Some([8, 16, 16])), &[]),
        // DX12 without DXC.
        (
            Offer { subgroups: None, dot: false, ..gpu(AMD, DeviceKind::Discrete, 64..=64, 32, None) },
            &["fxc"],
        ),
    ]
}
