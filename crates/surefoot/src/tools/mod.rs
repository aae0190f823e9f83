//! What only the command line needs of the library. No promise covers it.

pub use surefoot_devices::Check;
