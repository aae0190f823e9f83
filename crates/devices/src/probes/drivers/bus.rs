//! The GPUs on the PCI bus, which are seen whether they have a driver or not.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::pci::{ACCELERATOR_CLASS, DISPLAY_CLASS, card, hex};
use crate::probes::files::{entries, file_name, read};
use crate::probes::ids::{INTEL, pci_address, vendor_name};
use crate::probes::report::{DeviceRecord, Failure, Kind, Report};

pub(super) fn list(root: &Path, report: &mut Report) -> Result<(), Failure> {
    report.records = match std::env::consts::OS {
        _ if root != Path::new("/") => in_sysfs(root),
        "freebsd" => in_pciconf(&output("/usr/sbin/pciconf", "-l")),
        "macos" => in_ioreg(&output("/usr/sbin/ioreg", "-r -d 1 -w 0 -c IOPCIDevice")),
        #[cfg(windows)]
        "windows" => super::pnp::cards(),
        _ => in_sysfs(root),
    };
    Ok(())
}

fn output(program: &str, arguments: &str) -> String {
    let output = Command::new(program).args(arguments.split(' ')).output();
    output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default()
}

/// Each GPU with its folder in sysfs. Nothing that is read here wakes a card.
pub(crate) fn folders(root: &Path) -> Vec<(PathBuf, DeviceRecord)> {
    let describe = |folder: PathBuf| {
        let number = |file| hex(&read(&folder.join(file))?);
        let class =
            number("class").filter(|class| [DISPLAY_CLASS, ACCELERATOR_CLASS].contains(&(class >> 16)))?;
        let mut card = card(class, number("vendor")?, number("device")?, pci_address(&file_name(&folder)))?;
        card.kernel_driver =
            Some(folder.join("driver").read_link().map(|link| file_name(&link)).unwrap_or_default());
        let node = entries(&folder.join("drm"))
            .iter()
            .map(|node| file_name(node))
            .find(|it| it.starts_with("renderD"));
        card.render_node = node.map(|node| format!("/dev/dri/{node}"));
        Some((folder, card))
    };
    entries(&root.join("sys/bus/pci/devices")).into_iter().filter_map(describe).collect()
}

fn in_sysfs(root: &Path) -> Vec<DeviceRecord> {
    let mut cards: Vec<_> = folders(root).into_iter().map(|(_, card)| card).collect();
    let mut lists =
        ["usr/share/misc/pci.ids", "usr/share/hwdata/pci.ids"].iter().filter(|_| !cards.is_empty());
    if let Some(names) = lists.find_map(|list| read(&root.join(list))) {
        for card in &mut cards {
            card.name = card.vendor.zip(card.product).and_then(|ids| product_name(&names, ids));
        }
    }
    cards
}

/// A product's name in the text of `pci.ids`, where its line follows its vendor's after a tab.
fn product_name(names: &str, (vendor, product): (u32, u32)) -> Option<String> {
    let (start, maker) = (format!("\t{product:04x}  "), vendor_name(vendor)?);
    let lines = names.split_once(&format!("\n{vendor:04x}  "))?.1.lines().skip(1);
    let mut products = lines.take_while(|line| line.starts_with(['\t', '#']));
    Some(format!("{maker} {}", products.find_map(|line| line.strip_prefix(&start))?))
}

/// Reads lines such as `vgapci0@pci0:1:0:0: class=0x030000 … vendor=0x10de device=0x2204`.
fn in_pciconf(text: &str) -> Vec<DeviceRecord> {
    let describe = |line: &str| {
        let (driver, rest) = line.split_once("@pci")?;
        let field = |name| hex(rest.split_whitespace().find_map(|word| word.strip_prefix(name))?);
        let place: Vec<u32> = rest.split(':').map_while(|number| number.parse().ok()).collect();
        let [domain, bus, slot, function] = place[..] else { return None };
        let pci = pci_address(&format!("{domain:x}:{bus:x}:{slot:x}.{function:x}"));
        let card = card(field("class=")?, field("vendor=")?, field("device=")?, pci)?;
        // `vgapci` stands for any display driver, or for none.
        Some(DeviceRecord { kernel_driver: driver.starts_with("ppt").then(|| "ppt".into()), ..card })
    };
    text.lines().filter_map(describe).collect()
}

/// Reads entries with lines such as `"vendor-id" = <de100000>`, whose bytes are least first.
fn in_ioreg(text: &str) -> Vec<DeviceRecord> {
    let describe = |entry: &str| {
        let field = |name| Some(hex(entry.split_once(&format!("\"{name}\" = <"))?.1.get(..8)?)?.swap_bytes());
        let card = card(field("class-code")?, field("vendor-id")?, field("device-id")?, None)?;
        // No Mac has a discrete GPU of Intel's.
        Some(DeviceRecord {
            kind: Some(if card.vendor == Some(INTEL) { Kind::Integrated } else { Kind::Discrete }),
            ..card
        })
    };
    text.split("+-o ").filter_map(describe).collect()
}

/// The cores and the load of a Mac's only GPU.
#[cfg(all(feature = "wgpu", not(target_family = "wasm")))]
pub(super) fn accelerator() -> (Option<u32>, Option<f64>) {
    let text = output("/usr/sbin/ioreg", "-r -d 1 -w 0 -c IOAccelerator");
    let number =
        |start| text.split_once(start)?.1.split(|c: char| !c.is_ascii_digit()).next()?.parse::<u32>().ok();
    (number("\"gpu-core-count\" = "), number("\"Device Utilization %\"=").map(|busy| f64::from(busy) / 100.0))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::probes::ids::{AMD, NVIDIA};

    fn facts(cards: Vec<DeviceRecord>) -> Vec<(u32, u32, String)> {
        let facts =
            |card: DeviceRecord| (card.vendor.unwrap(), card.product.unwrap(), card.pci.unwrap_or_default());
        cards.into_iter().map(facts).collect()
    }

    #[test]
    fn freebsd_lists_its_cards() {
        let text = "xhci0@pci0:0:20:0:\tclass=0x0c0330 rev=0x10 hdr=0x00 vendor=0x8086 device=0xa36d\n\
            vgapci0@pci0:13:0:0:\tclass=0x030000 rev=0xa1 hdr=0x00 vendor=0x10de device=0x2204 subvendor=0x1458\n\
            vgapci1@pci0:4:0:0:\tclass=0x030000 rev=0x41 hdr=0x00 vendor=0x1a03 device=0x2000\n";
        assert_eq!(facts(in_pciconf(text)), [(NVIDIA, 0x2204, "0000:0d:00.0".into())]);
    }

    #[test]
    fn a_mac_lists_its_cards() {
        let text = "+-o ARPT@0\n \"vendor-id\" = <e4140000>\n \"class-code\" = <00800200>\n \"device-id\" = <64440000>\n\
            +-o GFX0@0\n \"subsystem-vendor-id\" = <6b100000>\n \"vendor-id\" = <02100000>\n \
            \"class-code\" = <00000300>\n \"device-id\" = <40730000>\n";
        assert_eq!(facts(in_ioreg(text)), [(AMD, 0x7340, String::new())]);
    }

    #[test]
    fn a_product_is_named_only_under_its_own_vendor() {
        let names = "# ids\n1002  AMD\n\t744c  Navi 31\n10de  NVIDIA\n# note\n\t2204  GA102 [RTX 3090]\n1af4  Red Hat\n\t744c  Other\n";
        assert_eq!(product_name(names, (NVIDIA, 0x2204)).unwrap(), "NVIDIA GA102 [RTX 3090]");
        assert_eq!(product_name(names, (NVIDIA, 0x744c)), None);
    }
}
