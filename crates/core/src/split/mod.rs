//! Cuts a graph into parts for several devices.
