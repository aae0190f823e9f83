//! Platforms and devices, and what they tell of themselves.

use std::ptr::null_mut;

use bytemuck::Pod;

use super::{Api, Called, Fault, Raw, check};

/// What a device is asked by, without the `CL_DEVICE_` of the standard's names.
pub mod key {
    pub const TYPE: u32 = 0x1000;
    pub const VENDOR_ID: u32 = 0x1001;
    pub const MAX_COMPUTE_UNITS: u32 = 0x1002;
    pub const MAX_WORK_GROUP_SIZE: u32 = 0x1004;
    pub const MAX_MEM_ALLOC_SIZE: u32 = 0x1010;
    pub const SINGLE_FP_CONFIG: u32 = 0x101b;
    pub const GLOBAL_MEM_SIZE: u32 = 0x101f;
    pub const LOCAL_MEM_SIZE: u32 = 0x1023;
    pub const ENDIAN_LITTLE: u32 = 0x1026;
    pub const AVAILABLE: u32 = 0x1027;
    pub const COMPILER_AVAILABLE: u32 = 0x1028;
    pub const NAME: u32 = 0x102b;
    pub const DRIVER_VERSION: u32 = 0x102d;
    pub const EXTENSIONS: u32 = 0x1030;
    pub const HOST_UNIFIED_MEMORY: u32 = 0x1035;
    pub const OPENCL_C_VERSION: u32 = 0x103d;
    pub const UUID_KHR: u32 = 0x106a;
    pub const LUID_VALID_KHR: u32 = 0x106c;
    pub const LUID_KHR: u32 = 0x106d;
    pub const PCI_BUS_ID_NV: u32 = 0x4008;
    pub const PCI_SLOT_ID_NV: u32 = 0x4009;
    pub const PCI_DOMAIN_ID_NV: u32 = 0x400a;
    pub const TOPOLOGY_AMD: u32 = 0x4037;
    pub const GLOBAL_FREE_MEMORY_AMD: u32 = 0x4039;
    pub const PCI_BUS_INFO_KHR: u32 = 0x410f;
}

const DEVICE_TYPE_ALL: u64 = 0xffff_ffff;
const DEVICE_NOT_FOUND: i32 = -1;
const PLATFORM_NOT_FOUND: i32 = -1001;

/// Bounds on what a driver's answer can make us allocate.
const MOST_OBJECTS: usize = 1024;
const LONGEST_TEXT: usize = 1 << 20;

/// One installed driver.
#[derive(Clone, Copy)]
pub struct PlatformId {
    pub(super) api: &'static Api,
    pub(super) raw: Raw,
}

/// One of a platform's devices.
#[derive(Clone, Copy)]
pub struct DeviceId {
    pub(super) platform: PlatformId,
    pub(super) raw: Raw,
}

// SAFETY: these ids are valid on every thread, for the life of the process.
unsafe impl Send for DeviceId {}
// SAFETY: as above.
unsafe impl Sync for DeviceId {}

/// What `fill` lists, given room and a place for the count. The status `none` is an empty list.
fn list(call: &'static str, none: i32, fill: impl Fn(u32, *mut Raw, *mut u32) -> i32) -> Called<Vec<Raw>> {
    let (mut found, mut count) = (vec![null_mut(); MOST_OBJECTS], 0);
    let status = fill(MOST_OBJECTS as u32, found.as_mut_ptr(), &mut count);
    check(call, if status == none { 0 } else { status })?;
    Ok(found.into_iter().take(count as usize).filter(|raw| !raw.is_null()).collect())
}

/// The answer of a `query` that takes a size, a buffer and a place for the size needed.
pub(super) fn text(call: &'static str, query: impl Fn(usize, Raw, *mut usize) -> i32) -> Called<String> {
    let mut len = 0;
    check(call, query(0, null_mut(), &mut len))?;
    if len > LONGEST_TEXT {
        return Err(Fault::empty(call));
    }
    let mut bytes = vec![0u8; len + 1];
    check(call, query(bytes.len(), bytes.as_mut_ptr().cast(), null_mut()))?;
    let text = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
    Ok(String::from_utf8_lossy(text).trim().to_owned())
}

/// Like [`text`], for an answer of a known size.
pub(super) fn value<T: Pod>(call: &'static str, query: impl Fn(usize, Raw, *mut usize) -> i32) -> Called<T> {
    let mut value = T::zeroed();
    check(call, query(size_of::<T>(), (&raw mut value).cast(), null_mut()))?;
    Ok(value)
}

impl PlatformId {
    pub fn all(api: &'static Api) -> Called<Vec<Self>> {
        // SAFETY: `list` passes the room that it states.
        let fill = |room, into, count| unsafe { (api.platforms)(room, into, count) };
        Ok(list("clGetPlatformIDs", PLATFORM_NOT_FOUND, fill)?
            .into_iter()
            .map(|raw| Self { api, raw })
            .collect())
    }

    pub fn devices(self) -> Called<Vec<DeviceId>> {
        // SAFETY: `list` passes the room that it states.
        let fill =
            |room, into, count| unsafe { (self.api.devices)(self.raw, DEVICE_TYPE_ALL, room, into, count) };
        let found = list("clGetDeviceIDs", DEVICE_NOT_FOUND, fill)?;
        Ok(found.into_iter().map(|raw| DeviceId { platform: self, raw }).collect())
    }

    pub fn text(self, key: u32) -> Called<String> {
        // SAFETY: `text` passes a buffer of the size that it states.
        text("clGetPlatformInfo", |size, into, needed| unsafe {
            (self.api.platform_info)(self.raw, key, size, into, needed)
        })
    }
}

impl DeviceId {
    fn query(self, key: u32) -> impl Fn(usize, Raw, *mut usize) -> i32 {
        // SAFETY: `text` and `value` pass a buffer of the size that they state.
        move |size, into, needed| unsafe {
            (self.platform.api.device_info)(self.raw, key, size, into, needed)
        }
    }

    pub fn text(self, key: u32) -> Called<String> {
        text("clGetDeviceInfo", self.query(key))
    }

    pub fn value<T: Pod>(self, key: u32) -> Called<T> {
        value("clGetDeviceInfo", self.query(key))
    }
}
