//! Tests, times and describes the devices, for `surefoot doctor` and `surefoot devices`.

pub mod diagnosis;
pub mod json;
pub mod measure;
