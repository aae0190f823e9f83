//! Chooses a device once, and says what was passed over.
//!
//! A [`Request`] is a list of links, which are tried in turn. `policy` gives the candidates of a link's
//! selector, from as much of the inventory as `discovery` has found to be needed. The `search`
//! tries to open each, and what fails on the way is `passed_over`. A link may join several devices, and each that is
//! `opened` has a `room` for the model, within the user's `limits`.

#[cfg(target_family = "wasm")]
mod browser;
mod discovery;
mod limits;
mod lookup;
pub mod opened;
mod passed_over;
pub mod policy;
mod request;
mod room;
mod search;

#[cfg(target_family = "wasm")]
pub use browser::select_in_browser;
pub use lookup::{TorchDevice, selected};
pub use opened::{Opened, select, select_measured, select_within, test_devices};
pub use passed_over::PassedOver;
pub use request::{Request, register};
pub use room::Room;
pub(crate) use search::open_cpu;
