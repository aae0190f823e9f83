//! Finds what a request would try first, and opens nothing.

use surefoot_core::{Error, Result};

use super::policy;
use super::request::{Request, Selector};
use crate::inventory::{DeviceInfo, Inventory};

impl Inventory {
    /// The device with this id, route, alias, UUID or PCI address, even if it is broken or hidden.
    ///
    /// Any other request, such as `gpu` or `cuda,cpu`, gives what [`choose`](Self::choose) does.
    pub fn get(&self, id: &str) -> Result<&DeviceInfo> {
        if let Some(device) = self.devices().iter().find(|device| device.id == id) {
            return Ok(device);
        }
        let request: Request = id.parse()?;
        if let [selector @ (Selector::Route(_, Some(_)) | Selector::Uuid(_) | Selector::Pci(_))] =
            request.selectors()
            && let [device] =
                self.devices().iter().filter(|it| policy::covers(selector, it)).collect::<Vec<_>>()[..]
        {
            return Ok(device);
        }
        self.choose(id)
    }

    /// The device that a request such as `auto`, `gpu` or `cuda:1,cpu` would try first, or why there is
    /// none. Nothing is opened.
    pub fn choose(&self, request: &str) -> Result<&DeviceInfo> {
        route_for(self, &request.parse()?).map(|(device, _)| device)
    }
}

/// The route that `request` would try first, or why there is none.
pub fn selected(inventory: &Inventory, request: &Request) -> Result<String> {
    route_for(inventory, request).map(|(_, route)| route)
}

fn route_for<'a>(inventory: &'a Inventory, request: &Request) -> Result<(&'a DeviceInfo, String)> {
    policy::is_cpu_only(inventory.machine(), request)?;
    let mut refusal = None;
    for candidates in policy::candidates_by_link(inventory, request) {
        let candidate = candidates.iter().find(|candidate| candidate.route.problem().is_none());
        if let Some((candidate, device)) = candidate.and_then(|candidate| {
            Some((candidate, inventory.devices().iter().find(|it| it.id == candidate.device.id)?))
        }) {
            return Ok((device, candidate.route.id.clone()));
        }
        refusal = candidates
            .first()
            .and_then(|candidate| Some(policy::refusal(&candidate.route.id, candidate.route.problem()?)));
    }
    Err(refusal.unwrap_or_else(|| Error::internal("cannot choose a device", "the request is empty")))
}
