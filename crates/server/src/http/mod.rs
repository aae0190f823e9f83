//! HTTP itself: connections, who may use them, and bodies.

pub mod access;
pub mod body;
pub mod connection;
