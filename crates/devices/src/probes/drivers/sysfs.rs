//! What Linux's own graphics drivers tell: amdgpu's memory and load, sensors, and KFD's topology.

use std::path::Path;

use super::bus;
use crate::probes::files::{entries, field, file_name, read};
use crate::probes::ids::{AMD, NVIDIA};
use crate::probes::report::{DeviceRecord, Failure, Kind, Pool, Report, words};

pub(super) fn list(root: &Path, report: &mut Report) -> Result<(), Failure> {
    let is_driven = |card: &DeviceRecord| card.vendor != Some(NVIDIA) && card.render_node.is_some();
    for (folder, mut card) in bus::folders(root).into_iter().filter(|(_, card)| is_driven(card)) {
        read_sensors(&folder, &mut card);
        let module = format!("sys/module/{}/version", card.kernel_driver.as_deref().unwrap_or_default());
        card.driver_version =
            read(&root.join(module)).or_else(|| read(&root.join("proc/sys/kernel/osrelease")));
        report.records.push(card);
    }
    read_topology(root, &mut report.records);
    Ok(())
}

fn read_sensors(folder: &Path, card: &mut DeviceRecord) {
    let number = |path: &Path| read(path)?.parse::<u64>().ok();
    let pool = |name| {
        let [total, used] =
            ["total", "used"].map(|part| number(&folder.join(format!("mem_info_{name}_{part}"))));
        Pool::new(total?, total.zip(used).map(|(total, used)| total.saturating_sub(used)))
    };
    (card.own_memory, card.shared_memory) = (pool("vram"), pool("gtt"));
    card.name = read(&folder.join("product_name")).filter(|name| !name.is_empty());
    let sensors = entries(&folder.join("hwmon")).into_iter().next().unwrap_or_else(|| folder.join("hwmon"));
    if card.vendor == Some(AMD) {
        // Only an APU has a north bridge whose voltage is measured.
        card.kind = Some(if sensors.join("in1_input").exists() { Kind::Integrated } else { Kind::Discrete });
    }
    // Reading a sensor would wake a laptop's sleeping card.
    if read(&folder.join("power/runtime_status")).as_deref() == Some("suspended") {
        card.utilization = Some(0.0);
        return;
    }
    let first = |files: [&str; 2]| files.iter().find_map(|file| number(&sensors.join(file)));
    card.utilization = number(&folder.join("gpu_busy_percent")).map(|busy| busy as f64 / 100.0);
    card.celsius = first(["temp1_input", "temp2_input"]).map(|thousandths| thousandths as f64 / 1e3);
    card.watts = first(["power1_average", "power1_input"]).map(|millionths| millionths as f64 / 1e6);
}

/// Adds what KFD knows of each card, and its place in the order that ROCm starts from.
fn read_topology(root: &Path, cards: &mut [DeviceRecord]) {
    let mut nodes = entries(&root.join("sys/class/kfd/kfd/topology/nodes"));
    nodes.sort_by_key(|node| file_name(node).parse::<u32>().ok());
    // The properties of a card that a container was not given cannot be read.
    let properties = nodes.iter().filter_map(|node| read(&node.join("properties")));
    for (order, text) in properties.filter(|text| field(text, "simd_count") > Some(0)).enumerate() {
        let field = |name| field(&text, name).filter(|&value| value != 0);
        let (domain, place) = (field("domain").unwrap_or(0), field("location_id").unwrap_or(0));
        let pci = format!("{domain:04x}:{:02x}:{:02x}.{}", place >> 8 & 0xff, place >> 3 & 0x1f, place & 7);
        let is_it = |card: &&mut DeviceRecord| card.pci.as_ref() == Some(&pci) && card.kfd_order.is_none();
        let Some(card) = cards.iter_mut().find(is_it) else { continue };
        card.kfd_order = Some(order);
        card.uuid = field("unique_id").map(|id| format!("GPU-{id:016x}"));
        card.cores = field("simd_count").zip(field("simd_per_cu")).map(|(all, each)| (all / each) as u32);
        if let Some(target) = field("gfx_target_version") {
            let (major, minor) = ((target / 10_000) as u32, (target / 100 % 100) as u32);
            card.architecture = Some(format!("gfx{major}{minor:x}{:x}", target % 100));
            card.capability = Some((major, minor));
            let has_bf16 = major >= 11 || (90_008..90_012).contains(&target) || (major == 9 && minor >= 4);
            card.formats = words(if has_bf16 { "f64 f32 f16 bf16" } else { "f64 f32 f16" });
        }
    }
}
