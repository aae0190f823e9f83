//! Lists devices without opening them.

use std::sync::Mutex;

use surefoot_core::{Bytes, DeviceKind, Error, ErrorKind, Problem, Result, setting};
use surefoot_gpu::{lock, or_another_device};

use crate::driver::{Api, Called, DeviceId, Fault, PlatformId, key};
use crate::target::{LOCAL_BYTES, THREADS};

pub(crate) fn update_the_driver() -> String {
    or_another_device("Update or reinstall its OpenCL driver")
}

const PLATFORM_NAME: u32 = 0x0902;
const TYPE_CPU: u64 = 2;

/// A device as its driver describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Adapter {
    /// The driver's name for it.
    pub name: String,
    /// Its class. A driver that computes on the host's processor is software.
    pub kind: DeviceKind,
    /// The PCI vendor id, or the Khronos one of a vendor that has none.
    pub vendor: u32,
    /// The platform's name and the driver's version.
    pub driver: String,
    /// Its PCI address, such as `0000:01:00.0`.
    pub pci: Option<String>,
    /// The UUID that Vulkan and CUDA also give it.
    pub uuid: Option<[u8; 16]>,
    /// Windows' id for it.
    pub luid: Option<[u8; 8]>,
    /// Its memory, in bytes; 0 if it could not be asked.
    pub total: u64,
    /// The part that is free, which only AMD's drivers tell.
    pub free: Option<u64>,
    /// Why it cannot be opened.
    pub problem: Option<Problem>,
}

impl Adapter {
    /// Stands for whatever `platform` failed to tell of.
    fn unknown(platform: &str, fault: Fault) -> Self {
        let what = format!("cannot list the devices of {platform}");
        Self {
            name: platform.to_owned(),
            kind: DeviceKind::Discrete,
            vendor: 0,
            driver: platform.to_owned(),
            pci: None,
            uuid: None,
            luid: None,
            total: 0,
            free: None,
            problem: Some(Problem::new(what, fault.to_string(), update_the_driver())),
        }
    }

    fn of(id: DeviceId, platform: &str) -> Called<Self> {
        let (name, extensions) = (id.text(key::NAME)?, id.text(key::EXTENSIONS)?);
        let with = |extension| extensions.split(' ').any(|listed| listed == extension).then_some(id);
        let has_ids = with("cl_khr_device_uuid");
        let kind = if id.value::<u64>(key::TYPE)? & TYPE_CPU != 0 {
            DeviceKind::Software
        } else if id.value::<u32>(key::HOST_UNIFIED_MEMORY).is_ok_and(|unified| unified != 0) {
            DeviceKind::Integrated
        } else {
            DeviceKind::Discrete
        };
        let total = id.value(key::GLOBAL_MEM_SIZE)?;
        let pci = with("cl_khr_pci_bus_info")
            .and_then(|id| id.value(key::PCI_BUS_INFO_KHR).ok())
            .or_else(|| nvidia_address(with("cl_nv_device_attribute_query")?))
            .or_else(|| amd_address(with("cl_amd_device_attribute_query")?));
        Ok(Self {
            kind,
            vendor: id.value(key::VENDOR_ID)?,
            driver: format!("{platform} {}", id.text(key::DRIVER_VERSION)?),
            pci: pci.map(|[domain, bus, slot, function]| {
                format!("{domain:04x}:{bus:02x}:{slot:02x}.{function:x}")
            }),
            uuid: has_ids.and_then(|id| id.value(key::UUID_KHR).ok()),
            luid: has_ids
                .filter(|id| id.value::<u32>(key::LUID_VALID_KHR).is_ok_and(|valid| valid != 0))
                .and_then(|id| id.value(key::LUID_KHR).ok()),
            total,
            free: with("cl_amd_device_attribute_query").and_then(|id| free_bytes(id, total)),
            problem: shortfall(id)?.map(|why| {
                Problem::new(format!("cannot use {name} through OpenCL"), why, update_the_driver())
            }),
            name,
        })
    }
}

fn nvidia_address(id: DeviceId) -> Option<[u32; 4]> {
    let (bus, slot): (u32, u32) = (id.value(key::PCI_BUS_ID_NV).ok()?, id.value(key::PCI_SLOT_ID_NV).ok()?);
    Some([id.value(key::PCI_DOMAIN_ID_NV).unwrap_or(0), bus, slot >> 3, slot & 7])
}

fn amd_address(id: DeviceId) -> Option<[u32; 4]> {
    // A word that is 1 for PCI Express, and in the last three bytes the bus, the slot and the function.
    let topology: [u8; 24] = id.value(key::TOPOLOGY_AMD).ok()?;
    (topology[0] == 1).then(|| [0, topology[21], topology[22], topology[23]].map(u32::from))
}

/// What an AMD device has free, of `total`.
pub(crate) fn free_bytes(id: DeviceId, total: u64) -> Option<u64> {
    let [kibibytes, _largest_block]: [usize; 2] = id.value(key::GLOBAL_FREE_MEMORY_AMD).ok()?;
    Some((kibibytes as u64).saturating_mul(1024).min(total))
}

/// The first thing that the kernels need and the device lacks.
fn shortfall(id: DeviceId) -> Called<Option<String>> {
    let language = id.text(key::OPENCL_C_VERSION)?;
    let (threads, local): (usize, u64) =
        (id.value(key::MAX_WORK_GROUP_SIZE)?, id.value(key::LOCAL_MEM_SIZE)?);
    let is_old = ["OpenCL C 1.0", "OpenCL C 1.1"].iter().any(|old| language.starts_with(old));
    let needs = [
        (id.value::<u32>(key::AVAILABLE)? != 0, "its driver says that it is not available".to_owned()),
        (id.value::<u32>(key::COMPILER_AVAILABLE)? != 0, "its driver has no compiler".to_owned()),
        (id.value::<u32>(key::ENDIAN_LITTLE)? != 0, "it is big-endian".to_owned()),
        (!is_old, format!("it has {language}, and 1.2 is needed")),
        (threads >= THREADS, format!("its work-groups hold {threads} threads, and {THREADS} are needed")),
        (
            local >= LOCAL_BYTES,
            format!("it has {} of local memory, and {} is needed", Bytes(local), Bytes(LOCAL_BYTES)),
        ),
    ];
    Ok(needs.into_iter().find_map(|(met, why)| (!met).then_some(why)))
}

/// See [`crate::devices`]. An entry without a problem has an id.
pub(crate) fn list(api: &'static Api) -> Result<Vec<(Adapter, Option<DeviceId>)>> {
    // Some loaders and drivers start up without a lock of their own.
    static LISTING: Mutex<()> = Mutex::new(());
    let _listing = lock(&LISTING);
    let platforms = PlatformId::all(api).map_err(|fault| {
        let device = setting("device");
        let fix = format!("Reinstall the OpenCL loader and drivers, or choose another route with {device}.");
        Error::new(ErrorKind::Device, "cannot list OpenCL's drivers", fault.to_string(), fix)
    })?;
    let (mut listed, mut failed) = (vec![], vec![]);
    for platform in platforms {
        let name = platform.text(PLATFORM_NAME).unwrap_or_else(|_| "an unnamed OpenCL driver".to_owned());
        let describe = |id| Adapter::of(id, &name).unwrap_or_else(|fault| Adapter::unknown(&name, fault));
        match platform.devices() {
            Ok(ids) => listed.extend(ids.into_iter().map(|id| (describe(id), Some(id)))),
            Err(fault) => failed.push((Adapter::unknown(&name, fault), None)),
        }
    }
    listed.append(&mut failed);
    Ok(listed)
}
