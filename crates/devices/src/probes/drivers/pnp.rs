//! The PCI bus on Windows, as Device Manager sees it.

#![allow(unsafe_code, reason = "this module calls Windows")]

use surefoot_core::Problem;
use windows::Win32::Devices::DeviceAndDriverInstallation as cm;
use windows::core::{PCWSTR, w};

use super::pci::{card, hex};
use crate::probes::ids::pci_address;
use crate::probes::report::{DeviceRecord, Failure};

pub(super) fn cards() -> Vec<DeviceRecord> {
    let (flags, mut length) = (cm::CM_GETIDLIST_FILTER_ENUMERATOR | cm::CM_GETIDLIST_FILTER_PRESENT, 0);
    // SAFETY: the filter ends in a zero, and the list is given with its length.
    let ids = unsafe {
        let _ = cm::CM_Get_Device_ID_List_SizeW(&raw mut length, w!("PCI"), flags);
        let mut ids = vec![0; length as usize + 1];
        let _ = cm::CM_Get_Device_ID_ListW(w!("PCI"), &mut ids, flags);
        ids
    };
    ids.split_inclusive(|&unit| unit == 0)
        .filter(|id| id.len() > 1 && id.ends_with(&[0]))
        .filter_map(describe)
        .collect()
}

/// `id` ends in a zero.
fn describe(id: &[u16]) -> Option<DeviceRecord> {
    let (mut node, mut status, mut code) = (0, cm::CM_DEVNODE_STATUS_FLAGS(0), cm::CM_PROB(0));
    // SAFETY: the id ends in a zero, and the other pointers are to live locals.
    unsafe {
        let found = cm::CM_Locate_DevNodeW(&raw mut node, PCWSTR(id.as_ptr()), cm::CM_LOCATE_DEVNODE_NORMAL);
        (found == cm::CR_SUCCESS).then_some(())?;
        let _ = cm::CM_Get_DevNode_Status(&raw mut status, &raw mut code, node, 0);
    }
    let property = |name| {
        let mut units = [0_u16; 2048];
        let (mut bytes, buffer) = (size_of_val(&units) as u32, Some(units.as_mut_ptr().cast()));
        // SAFETY: the call writes no more than the length that it is given.
        let result =
            unsafe { cm::CM_Get_DevNode_Registry_PropertyW(node, name, None, buffer, &raw mut bytes, 0) };
        (result == cm::CR_SUCCESS).then_some(units)
    };
    let text = |name| Some(String::from_utf16_lossy(&property(name)?).trim_end_matches('\0').to_owned());
    let field = |text: &str, start| hex(text.split_once(start)?.1.get(..4)?);
    let (id, classes) = (String::from_utf16_lossy(id), text(cm::CM_DRP_COMPATIBLEIDS)?);
    // The address is the slot above the function, and the bus has its segment above it.
    let pci = property(cm::CM_DRP_BUSNUMBER).zip(property(cm::CM_DRP_ADDRESS)).and_then(|(bus, address)| {
        let bus = u32::from(bus[1]) << 16 | u32::from(bus[0]);
        pci_address(&format!("{:x}:{:x}:{:x}.{:x}", bus >> 8, bus & 0xff, address[1], address[0]))
    });
    let card = card(field(&classes, "CC_")? << 8, field(&id, "VEN_")?, field(&id, "DEV_")?, pci)?;
    let service = text(cm::CM_DRP_SERVICE).filter(|service| !service.eq_ignore_ascii_case("BasicDisplay"));
    Some(DeviceRecord {
        name: text(cm::CM_DRP_DEVICEDESC).filter(|_| service.is_some()),
        kernel_driver: Some(service.unwrap_or_default()),
        failure: (status.0 & cm::DN_HAS_PROBLEM.0 != 0)
            .then(|| Failure::Explained((&problem(code.0)).into())),
        ..card
    })
}

fn problem(code: u32) -> Problem {
    let (why, fix) = match code {
        22 => ("it is disabled", "Enable it in Device Manager."),
        28 => ("it has no driver", "Install the driver from its maker's site."),
        14 => ("its driver waits for a restart", "Restart Windows."),
        _ => ("its driver reported a fault", "Restart Windows; if that does not help, reinstall the driver."),
    };
    Problem::new("Windows has stopped this card", format!("{why} (Device Manager's code {code})"), fix)
}
