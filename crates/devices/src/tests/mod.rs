//! Whole machines, made of stand-in drivers and sysfs trees, probed through real child processes.

mod caching;
mod faults;
mod joining;
mod listing;
mod masks;
mod platforms;
mod rig;
mod selection;
