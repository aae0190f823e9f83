//! Every compute device in the machine: what it is, whether it works, and why not.
//!
//! ```
//! use surefoot::devices::{Inventory, Status};
//!
//! let inventory = Inventory::shared()?;
//! for device in inventory.devices() {
//!     match device.problem() {
//!         Some(problem) if device.status() != Status::Ready => println!("{device}: {problem}"),
//!         _ => println!("{device} scores {}", device.score()),
//!     }
//! }
//! let best = inventory.best();
//! println!("{best} has (free, total) = {:?}", inventory.memory_now(best));
//! println!("PyTorch should be given {}", inventory.torch_device("auto")?.name());
//! # Ok::<(), surefoot::Error>(())
//! ```
//!
//! Asking a driver runs its code. Call [`isolate_probes`](crate::isolate_probes) first in `main`, so
//! that this happens in child processes and a driver that crashes is only reported.

#[doc(hidden)]
pub use surefoot_devices::Request;
pub use surefoot_devices::{
    Api, DeviceInfo, Inventory, Status, TorchDevice, default_api, set_probe_command, set_probe_deadline,
};

use surefoot_core::Bytes;

use crate::{Result, Share};

/// Whether a GPU is ready through CUDA.
pub fn cuda_available() -> bool {
    Inventory::shared().is_ok_and(|inventory| inventory.is_available(Api::Cuda))
}

/// Whether a GPU is ready through Metal.
pub fn metal_available() -> bool {
    cfg!(target_vendor = "apple")
        && Inventory::shared().is_ok_and(|inventory| inventory.is_available(Api::Metal))
}

/// The device that is tried first by whatever names none: the one of [`set_current`], or else that of
/// `SUREFOOT_DEVICE`, or else the best.
pub fn current() -> Result<DeviceInfo> {
    Inventory::shared()?.choose(&Request::current()?.to_string()).cloned()
}

/// Makes `request` (such as `cuda:1`, `gpu` or `auto`) the default of every thread, and gives its device.
///
/// A request that no device can meet is an error and changes nothing. What is loaded stays where it is.
pub fn set_current(request: &str) -> Result<DeviceInfo> {
    let device = Inventory::shared()?.choose(request)?.clone();
    request.parse::<Request>()?.make_current();
    Ok(device)
}

/// The device line of every front, which ends in `more`. For a split, a line for each device follows it.
#[doc(hidden)]
pub fn device_line(shares: &[Share], more: &str) -> String {
    let named = |share: &Share| format!("{} ({}, {})", share.id, share.name, share.kernels);
    if let [whole] = shares {
        return format!("device: {}{more}", named(whole));
    }
    let ids = Vec::from_iter(shares.iter().map(|share| share.id.as_str())).join("+");
    let line =
        |share: &Share| format!("\n  {} takes {} for {}", named(share), Bytes(share.memory), share.holds);
    format!("device: {ids}{more}{}", shares.iter().map(line).collect::<String>())
}

/// The objects by which every front tells of devices, and of where and how fast a result was computed.
#[doc(hidden)]
pub mod json {
    use serde_json::{Map, Value, json};
    pub use surefoot_devices::{inventory_json as inventory, problem_json as problem};

    use crate::{Device, Reply, Share};

    /// A `device` object.
    pub fn device(device: &Device) -> Value {
        json!({ "id": device.id(), "name": device.name(), "kind": device.kind().name(), "kernels": device.kernels() })
    }

    /// A `placement` list.
    pub fn placement(shares: &[Share]) -> Value {
        let share = |it: &Share| json!({ "id": it.id, "weights": it.weights, "memory": it.memory, "holds": it.holds });
        shares.iter().map(share).collect()
    }

    /// The fields `device`, `placement` and `passed_over`.
    pub fn provenance(used: &Device, shares: &[Share]) -> Map<String, Value> {
        let passed_over = used.passed_over().iter();
        let passed_over = passed_over.map(|it| json!({ "id": it.id(), "problem": problem(it.problem()) }));
        Map::from_iter([
            ("device".into(), device(used)),
            ("placement".into(), placement(shares)),
            ("passed_over".into(), passed_over.collect()),
        ])
    }

    /// The fields of a `timings` object.
    pub fn timings(reply: &Reply) -> Map<String, Value> {
        Map::from_iter([
            ("prefill_seconds".into(), reply.prefill_time().as_secs_f64().into()),
            ("decode_seconds".into(), reply.decode_time().as_secs_f64().into()),
            ("prefill".into(), reply.prefill_rate().into()),
            ("decode".into(), reply.decode_rate().into()),
            ("drafted".into(), reply.drafted().into()),
            ("accepted".into(), reply.accepted().into()),
        ])
    }

    /// The object `document` with `fields` after its own.
    pub fn merged(mut document: Value, fields: Map<String, Value>) -> Value {
        fields.into_iter().for_each(|(name, value)| document[name] = value);
        document
    }
}
