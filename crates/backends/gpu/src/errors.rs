//! The errors that every back end words alike.

use std::fmt::Display;

use surefoot_core::{Error, ErrorKind, setting};

/// The remedy for a route that is not there.
pub const SEE_ROUTES: &str = "Run `surefoot devices` to see the routes that this machine has.";

/// A remedy: `first`, or else another device.
pub fn or_another_device(first: &str) -> String {
    format!("{first}, or choose another device with {}.", setting("device"))
}

/// For the device `id`, which is missing or falls short.
pub fn cannot_open(id: &str, why: impl Into<String>, fix: impl Into<String>) -> Error {
    Error::new(ErrorKind::Device, format!("cannot open {id}"), why, fix)
}

/// For work that the kernels do not take.
pub fn refusal(what: impl Into<String>, why: impl Into<String>) -> Error {
    Error::new(ErrorKind::Device, what, why, format!("Choose another device with {}.", setting("device")))
}

/// For an op or a format that the back end did not declare, in a plan that was not made for it.
pub fn undeclared(name: impl Display) -> Error {
    refusal(format!("cannot run {name}"), "this back end has no kernel for it")
}
