//! Back ends that the program brings itself.

use std::sync::{Arc, PoisonError, RwLock};

use surefoot_core::{Backend, Error, ErrorKind, Result};

use crate::device::{DeviceInfo, Route, Way};
use crate::request::{Api, Request};

static BACKENDS: RwLock<Vec<(String, Arc<dyn Backend>)>> = RwLock::new(Vec::new());

pub(crate) fn backends() -> Vec<Arc<dyn Backend>> {
    BACKENDS
        .read()
        .unwrap_or_else(PoisonError::into_inner)
        .iter()
        .map(|(_, backend)| Arc::clone(backend))
        .collect()
}

pub(crate) fn ids() -> Vec<String> {
    BACKENDS.read().unwrap_or_else(PoisonError::into_inner).iter().map(|(id, _)| id.clone()).collect()
}

/// Whether `name` is the whole of `id`, or its part before the number.
pub(crate) fn names(name: &str, id: &str) -> bool {
    id == name || id.split(':').next() == Some(name)
}

/// Adds an open back end to the inventory for as long as the process lives.
///
/// Its id has the form `npu:0`, and both that and `npu` then select it. It is scored by its kind and its
/// memory like any other device, so `auto` may choose it, and it takes the same known-answer test.
pub fn register(backend: Arc<dyn Backend>) -> Result<()> {
    let id = backend.describe().id;
    let refuse = |why: &str| {
        let fix = "Give it an id of its own, in lower case and with a number, such as npu:0.";
        Err(Error::new(ErrorKind::Usage, format!("cannot register {id:?}"), why, fix))
    };
    let is_word = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_lowercase())
            && name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "_-".contains(c))
    };
    let is_number = |number: &str| number.parse::<u32>().is_ok_and(|value| value.to_string() == number);
    let Some((name, _)) = id.split_once(':').filter(|&(name, number)| is_word(name) && is_number(number))
    else {
        return refuse("that is not the form of an id");
    };
    if Request::is_built_in(name) {
        return refuse("that name is Surefoot's own");
    }
    let mut backends = BACKENDS.write().unwrap_or_else(PoisonError::into_inner);
    if backends.iter().any(|(other, _)| *other == id) {
        return refuse("another back end has that id");
    }
    backends.push((id, backend));
    Ok(())
}

pub(crate) fn device(backend: &Arc<dyn Backend>) -> DeviceInfo {
    let (info, memory) = (backend.describe(), backend.memory().filter(|memory| memory.total > 0));
    let way = Way::Registered(Arc::clone(backend));
    DeviceInfo {
        routes: vec![Route { api: Api::Custom, id: info.id.clone(), way, only_if_named: false }],
        id: info.id,
        name: info.name,
        kind: Some(info.kind),
        total: memory.map(|memory| memory.total),
        free: memory.map(|memory| memory.free.min(memory.total)),
        dedicated: memory.map_or(0, |memory| memory.total),
        ..DeviceInfo::default()
    }
}
