//! The objects by which the command line and the server say where a result was computed.

use serde_json::{Map, Value, json};
use surefoot_core::{DeviceInfo, Problem};
use surefoot_devices::Opened;

/// A `device` object.
pub fn device(device: &DeviceInfo) -> Value {
    json!({ "id": device.id, "name": device.name, "kind": device.kind.name(), "kernels": device.kernels })
}

/// A `problem` object.
pub fn problem(problem: &Problem) -> Value {
    json!({ "what": problem.what(), "why": problem.why(), "fix": problem.fix() })
}

/// The fields `device` and `passed_over`.
pub fn provenance(opened: &Opened) -> Map<String, Value> {
    let passed_over = opened.passed_over().iter();
    let passed_over =
        passed_over.map(|passed| json!({ "id": passed.id(), "problem": problem(passed.problem()) }));
    let device = device(&opened.backend().describe());
    Map::from_iter([("device".into(), device), ("passed_over".into(), passed_over.collect())])
}
