//! The inventory as the command line and the server print it.

use serde_json::{Value, json};
use surefoot_core::Problem;

use crate::inventory::{DeviceInfo, Inventory};
use crate::selection::{Request, selected};

/// A `problem` object.
pub fn problem_json(problem: &Problem) -> Value {
    json!({ "what": problem.what(), "why": problem.why(), "fix": problem.fix() })
}

fn device(device: &DeviceInfo) -> Value {
    let list = |items: &[String]| (!items.is_empty()).then(|| json!(items));
    json!({
        "id": device.id,
        "name": device.name,
        "kind": device.kind.map(|kind| kind.name()),
        "status": device.status.name(),
        "score": device.score(),
        "memory": { "total": device.total, "free": device.free },
        "routes": device.routes().collect::<Vec<_>>(),
        "aliases": device.aliases,
        "problem": device.problem.as_ref().map(problem_json),
        "vendor": device.vendor,
        "driver_version": device.driver_version,
        "pci_address": device.pci,
        "uuid": device.uuid,
        "utilization": device.utilization,
        "temperature": device.celsius,
        "power": device.watts,
        "compute_capability": device.capability,
        "architecture": device.architecture,
        "cores": device.cores,
        "number_formats": list(&device.formats),
        "instruction_sets": list(&device.instruction_sets),
        "torch_device": device.torch,
    })
}

/// The document of `surefoot devices --json`. `selected` is null if `request` can use no device.
pub fn inventory_json(inventory: &Inventory, request: &Request) -> Value {
    json!({
        "selected": selected(inventory, request).ok(),
        "devices": inventory.devices().iter().map(device).collect::<Vec<_>>(),
    })
}
