//! How much of an open device's memory a model may take.

use std::sync::Arc;

use surefoot_core::{Backend, DeviceKind, Memory};

use super::search::{Member, Search};
use crate::inventory::DeviceInfo;

/// Of a limit on a card, so much is left for what its driver takes as steps run: kernels, recorded graphs and stacks.
const DRIVER_GROWTH: u64 = 96 << 20;

/// An open device, and the memory that is there for one model.
#[derive(Clone)]
pub struct Room {
    /// The device.
    pub backend: Arc<dyn Backend>,
    /// What the model may take. `None` where neither the device nor a limit tells.
    pub free: Option<u64>,
    /// What is free beyond that, because of a limit.
    pub unclaimed: u64,
    /// How much of what it takes is not the host's memory.
    pub dedicated: u64,
    /// What its driver took on being opened, if that was measured. It is not part of `free`.
    pub driver: u64,
}

fn is_host(device: &DeviceInfo) -> bool {
    matches!(device.kind, Some(DeviceKind::Cpu | DeviceKind::Software))
}

/// Where no driver tells what is free, all of it is taken to be.
pub(super) fn memory(Member { backend, device, .. }: &Member, search: &Search) -> Option<Memory> {
    let host = search.discovery.machine.memory;
    if is_host(device) {
        return host();
    }
    let memory = backend.memory().or_else(|| {
        let now = search.discovery.memory_now(device);
        now.or(device.total.zip(device.total)).map(|(free, total)| Memory { total, free })
    })?;
    let is_limited = search.discovery.machine.os.shares_only_free_memory();
    let shared = host().filter(|_| is_limited && device.kind == Some(DeviceKind::Integrated));
    let most = shared.map_or(u64::MAX, |host| host.free.saturating_add(device.dedicated));
    Some(Memory { free: memory.free.min(memory.total).min(most), ..memory })
}

/// A room for each of `members`. GPUs that have the same memory, such as two routes to one card, get equal parts of it.
pub(super) fn rooms(members: &[Member], search: &Search) -> Vec<Room> {
    let routes: Vec<_> = members.iter().map(|member| member.backend.describe().id).collect();
    let is_software = |device: &DeviceInfo| device.kind == Some(DeviceKind::Software);
    let room = |(member, route): (&Member, &String)| {
        let Member { backend, device, driver } = member;
        let shares = |other: &&Member| {
            other.device.id == device.id || is_software(&other.device) && is_software(device)
        };
        let all = memory(member, search).map(|it| it.free / members.iter().filter(shares).count() as u64);
        let is_card = device.kind == Some(DeviceKind::Discrete);
        // A small limit is for a small model, whose steps make the driver grow less.
        let growth = |limit: u64| if *driver > 0 { DRIVER_GROWTH.min(limit / 16) } else { 0 };
        let taken = |limit| backend.held_bytes().unwrap_or(0) + driver + growth(limit);
        let allowed =
            search.limits.of(device, route, &routes).map(|limit| limit.saturating_sub(taken(limit)));
        let free = all.into_iter().chain(allowed).min();
        Room {
            backend: Arc::clone(backend),
            free,
            unclaimed: all.zip(free).map_or(u64::MAX, |(all, free)| all - free),
            dedicated: if is_card { u64::MAX } else { device.dedicated },
            driver: *driver,
        }
    };
    members.iter().zip(&routes).map(room).collect()
}
