//! Tells GPUs from the other functions on the PCI bus.

use crate::probes::ids::{AMD, INTEL, NVIDIA};
use crate::probes::report::{DeviceRecord, Kind};

pub(super) const DISPLAY_CLASS: u32 = 0x03;

/// AMD's Instinct cards have this class.
pub(super) const ACCELERATOR_CLASS: u32 = 0x12;

pub(super) fn hex(text: &str) -> Option<u32> {
    u32::from_str_radix(text.trim_start_matches("0x"), 16).ok()
}

/// A function of the 24-bit `class`, if it is a GPU. The display chips of servers and virtual machines
/// are not. The kind is a guess, which any driver overrules.
pub(super) fn card(class: u32, vendor: u32, product: u32, pci: Option<String>) -> Option<DeviceRecord> {
    let is_gpu = match class >> 16 {
        DISPLAY_CLASS => [NVIDIA, AMD, INTEL].contains(&vendor),
        ACCELERATOR_CLASS => vendor == AMD,
        _ => false,
    };
    let kind = match vendor {
        INTEL if pci.as_deref() == Some("0000:00:02.0") => Some(Kind::Integrated),
        AMD => None,
        _ => Some(Kind::Discrete),
    };
    is_gpu.then(|| DeviceRecord {
        kind,
        vendor: Some(vendor),
        product: Some(product),
        pci,
        ..DeviceRecord::default()
    })
}
