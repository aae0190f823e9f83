//! The adapters that DirectML can use, from DXCore. It tells a card's own memory from shared memory.

#![allow(unsafe_code, reason = "this module calls Windows")]

use std::ffi::c_void;

use windows::Win32::Graphics::DXCore as dx;
use windows::core::{GUID, Interface};

use super::ffi::{Library, MOST_DEVICES, call, text};
use crate::probes::report::{DeviceRecord, Failure, Kind, Pool, Report};

fn failure(call: &str) -> impl Fn(windows::core::Error) -> Failure {
    move |error| Failure::Code { call: call.to_owned(), code: error.code().0 }
}

pub(super) fn list(dxcore: &Library, report: &mut Report) -> Result<(), Failure> {
    let (mut factory, id) = (std::ptr::null_mut(), dx::IDXCoreAdapterFactory::IID);
    // SAFETY: the types are those of dxcore.h. On success the pointer is an owned reference to the
    // interface that was asked for, and the later calls take only values.
    unsafe {
        call!(dxcore, "DXCoreCreateAdapterFactory", &raw const id => *const GUID, &raw mut factory => *mut *mut c_void)?;
        let adapters: dx::IDXCoreAdapterList = dx::IDXCoreAdapterFactory::from_raw(factory)
            .CreateAdapterList(&[dx::DXCORE_ADAPTER_ATTRIBUTE_D3D12_GRAPHICS])
            .map_err(failure("CreateAdapterList"))?;
        for index in 0..adapters.GetAdapterCount().min(MOST_DEVICES) {
            report.records.push(describe(
                &adapters.GetAdapter::<dx::IDXCoreAdapter>(index).map_err(failure("GetAdapter"))?,
            ));
        }
    }
    Ok(())
}

fn property<const BYTES: usize>(
    adapter: &dx::IDXCoreAdapter,
    property: dx::DXCoreAdapterProperty,
) -> Option<[u8; BYTES]> {
    /// Aligned for any of the properties' types.
    #[repr(C, align(8))]
    struct Buffer<const BYTES: usize>([u8; BYTES]);

    let mut buffer = Buffer([0; BYTES]);
    // SAFETY: the call writes no more than the length that it is given.
    unsafe { adapter.GetProperty(property, BYTES, buffer.0.as_mut_ptr().cast()) }.ok().map(|()| buffer.0)
}

/// What Windows would let this process allocate now, of the memory that is nearest the card.
fn budget(adapter: &dx::IDXCoreAdapter) -> Option<u64> {
    let group = dx::DXCoreAdapterMemoryBudgetNodeSegmentGroup { nodeIndex: 0, segmentGroup: dx::Local };
    let mut budget = dx::DXCoreAdapterMemoryBudget::default();
    let (input, output) = (Some((&raw const group).cast()), (&raw mut budget).cast());
    // SAFETY: each pointer is to the structure that this state takes, and comes with its size.
    unsafe {
        adapter.QueryState(dx::AdapterMemoryBudget, size_of_val(&group), input, size_of_val(&budget), output)
    }
    .ok()
    .map(|()| budget.budget.saturating_sub(budget.currentUsage))
}

fn describe(adapter: &dx::IDXCoreAdapter) -> DeviceRecord {
    let number = |name| property::<8>(adapter, name).map(u64::from_le_bytes);
    let is = |name| property::<1>(adapter, name).map(|[flag]| flag != 0);
    let ids = property::<16>(adapter, dx::HardwareID).map(u128::from_le_bytes);
    let kind = match (is(dx::IsHardware), is(dx::IsIntegrated)) {
        (Some(false), _) => Some(Kind::Software),
        (_, integrated) => integrated.map(|it| if it { Kind::Integrated } else { Kind::Discrete }),
    };
    let [own, set_aside, shared] =
        [dx::DedicatedAdapterMemory, dx::DedicatedSystemMemory, dx::SharedSystemMemory]
            .map(|name| number(name).unwrap_or(0));
    // With unified memory, one budget covers both pools.
    let (own, free) = (own.saturating_add(set_aside), budget(adapter));
    let version =
        |version: u64| [48, 32, 16, 0].map(|shift| (version >> shift & 0xffff).to_string()).join(".");
    DeviceRecord {
        name: property::<256>(adapter, dx::DriverDescription).and_then(|bytes| text(&bytes)),
        kind,
        vendor: ids.map(|ids| ids as u32),
        product: ids.map(|ids| (ids >> 32) as u32),
        luid: number(dx::InstanceLuid),
        driver_version: number(dx::DriverVersion).map(version),
        own_memory: Pool::new(own, free),
        shared_memory: Pool::new(shared, free.map(|free| free.saturating_sub(own))),
        ..DeviceRecord::default()
    }
}
