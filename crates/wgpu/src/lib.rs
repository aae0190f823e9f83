//! The Vulkan, Metal and DX12 back end. Internal to Surefoot: use the surefoot crate.
