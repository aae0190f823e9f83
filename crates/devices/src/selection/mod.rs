//! Chooses a device once, and says what was passed over.
//!
//! A [`Request`] is a list of links, which are tried in turn. `policy` gives the candidates of a link's
//! selector, from as much of the inventory as `discovery` has found to be needed. The `search`
//! tries to open each, and what fails on the way is `passed_over`.

#[cfg(target_family = "wasm")]
mod browser;
mod discovery;
mod lookup;
pub mod opened;
mod passed_over;
pub mod policy;
mod request;
mod search;

#[cfg(target_family = "wasm")]
pub use browser::select_in_browser;
pub use lookup::{TorchDevice, selected};
pub use opened::{Opened, select, test_devices};
pub use passed_over::PassedOver;
pub use request::{Request, register};
pub(crate) use search::open_cpu;
