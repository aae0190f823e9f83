//! HTTP itself: connections, who may use them, and the bodies of requests and responses.

pub mod access;
pub mod body;
pub mod connection;
pub mod ignored;
pub mod response;
