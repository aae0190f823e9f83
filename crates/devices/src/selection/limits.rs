//! The user's bounds on the memory that a device may be asked for.

use surefoot_core::{Error, ErrorKind, Result, setting};

use super::discovery::Discovery;
use super::policy;
use super::request::{Request, Selector};
use crate::inventory::DeviceInfo;

#[derive(Default)]
pub(super) struct MemoryLimits(Vec<(Selector, u64)>);

impl MemoryLimits {
    /// Refuses an id that names no single device of this machine, or comes twice.
    pub fn new(limits: &[(String, u64)], discovery: &mut Discovery) -> Result<Self> {
        let mut known = Vec::<(Selector, u64)>::new();
        for (id, bytes) in limits {
            let refuse = |why: &str, fix: &str| {
                Err(Error::new(
                    ErrorKind::Usage,
                    format!("cannot use {} for {id:?}", setting("memory_limit")),
                    why,
                    fix,
                ))
            };
            let request = id.parse::<Request>().ok();
            let selector = match request.as_ref().map(Request::selectors) {
                Some([Selector::Auto | Selector::Gpu | Selector::Together(_)] | [] | [_, _, ..]) | None => {
                    return refuse(
                        "that is not the id of one device",
                        "Give an id such as cuda:0, vulkan:1 or cpu.",
                    );
                }
                Some([selector]) => selector,
            };
            if known.iter().any(|(other, _)| other == selector) {
                return refuse("it is given twice", "Give each device one limit.");
            }
            let missing =
                discovery.candidates(selector, true, false).into_iter().find(|it| it.device.id.is_empty());
            if let Some(problem) = missing.as_ref().and_then(|it| it.route.problem()) {
                return refuse(problem.why(), problem.fix());
            }
            known.push((selector.clone(), *bytes));
        }
        Ok(Self(known))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The limit for `route` to `device`. One that was given for another route to the same card holds too, unless that
    /// route is among those `in_use`, and so has it to itself.
    pub fn of(&self, device: &DeviceInfo, route: &str, in_use: &[String]) -> Option<u64> {
        let applies = |selector: &Selector| {
            let named = selector.to_string();
            named == route || !in_use.contains(&named) && policy::covers(selector, device)
        };
        self.0.iter().filter(|(selector, _)| applies(selector)).map(|&(_, bytes)| bytes).min()
    }
}
