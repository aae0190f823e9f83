//! The devices that need no probe: the CPU, and the back ends that the program has registered.

use std::sync::Arc;

use surefoot_core::{Backend, DeviceKind, Memory};

use super::device::{Access, DeviceInfo, Route};
use crate::probes::{Api, host};

/// The CPU with only what it takes to open it.
pub(crate) fn bare_processor() -> DeviceInfo {
    DeviceInfo {
        id: "cpu".into(),
        kind: Some(DeviceKind::Cpu),
        routes: vec![Route { api: Api::Cpu, id: "cpu".into(), access: Access::Cpu, only_if_named: false }],
        torch: Some("cpu".into()),
        ..DeviceInfo::default()
    }
}

pub(crate) fn processor(memory: Option<Memory>) -> DeviceInfo {
    static FIXED: std::sync::LazyLock<DeviceInfo> = std::sync::LazyLock::new(|| {
        let [name, vendor] = host::name_and_vendor().unwrap_or_default();
        let (architecture, instruction_sets) = (std::env::consts::ARCH, host::instruction_sets());
        let has = |ending: &str| instruction_sets.iter().any(|set| set.ends_with(ending));
        let formats =
            [("f64", true), ("f32", true), ("f16", has("fp16")), ("bf16", has("bf16")), ("int8", true)];
        DeviceInfo {
            name: if name.is_empty() { format!("{architecture} processor") } else { name },
            vendor: Some(vendor.replace("GenuineIntel", "Intel").replace("AuthenticAMD", "AMD"))
                .filter(|it| !it.is_empty()),
            architecture: Some(architecture.to_owned()),
            cores: u32::try_from(host::default_threads()).ok(),
            formats: formats.into_iter().filter(|&(_, has)| has).map(|(name, _)| name.to_owned()).collect(),
            instruction_sets,
            ..bare_processor()
        }
    });
    DeviceInfo { total: memory.map(|it| it.total), free: memory.map(|it| it.free), ..FIXED.clone() }
}

pub(crate) fn registered(backend: &Arc<dyn Backend>) -> DeviceInfo {
    let (info, memory) = (backend.describe(), backend.memory().filter(|memory| memory.total > 0));
    let access = Access::Registered(Arc::clone(backend));
    DeviceInfo {
        routes: vec![Route { api: Api::Custom, id: info.id.clone(), access, only_if_named: false }],
        id: info.id,
        name: info.name,
        kind: Some(info.kind),
        total: memory.map(|memory| memory.total),
        free: memory.map(|memory| memory.free.min(memory.total)),
        dedicated: memory.map_or(0, |memory| memory.total),
        ..DeviceInfo::default()
    }
}
