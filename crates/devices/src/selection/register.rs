//! Lets a program add a back end of its own, under an id that requests can then name.

use std::sync::Arc;

use surefoot_core::{Backend, Error, ErrorKind, Result};

use super::request::Request;
use crate::probes::registry;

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
    if registry::add(id.clone(), backend) { Ok(()) } else { refuse("another back end has that id") }
}
