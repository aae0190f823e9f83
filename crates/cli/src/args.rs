//! Arguments that several commands share. Take them in with `#[command(flatten)]`.

use std::num::NonZeroUsize;

/// Where to compute.
#[derive(clap::Args, Clone, Debug)]
pub struct DeviceArgs {
    /// auto, gpu, cpu, cuda:1, vulkan:0, a UUID, a PCI address, or a chain such as cuda,cpu [default: auto]
    #[arg(long, env = "SUREFOOT_DEVICE", value_name = "D")]
    pub device: Option<String>,

    /// CPU threads to compute with [default: the cores that this process may use]
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
}

/// The form of the result.
#[derive(clap::Args, Clone, Copy, Debug)]
pub struct JsonArg {
    /// Print one JSON document and nothing else
    #[arg(long)]
    pub json: bool,
}
