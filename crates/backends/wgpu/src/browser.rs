//! WebGPU.

use std::sync::Arc;

use surefoot_core::{Backend, Error, ErrorKind, Result};

use crate::{Switches, WgpuBackend};

/// Opens the browser's adapter as `webgpu`, with the kernels and the limits that every adapter has.
pub async fn open_webgpu() -> Result<Arc<dyn Backend>> {
    let refusal = |why: String| {
        let fix = "Use a current browser with hardware acceleration on, and serve the page by HTTPS or from localhost.";
        Error::new(ErrorKind::Device, "cannot use webgpu", why, fix)
    };
    if !wgpu::util::is_browser_webgpu_supported().await {
        return Err(refusal("this browser has no WebGPU, or offers this page no adapter".to_owned()));
    }
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle());
    let options = wgpu::RequestAdapterOptions {
        power_preference: wgpu::PowerPreference::HighPerformance,
        ..Default::default()
    };
    let adapter = instance.request_adapter(&options).await.map_err(|error| refusal(error.to_string()))?;
    Ok(Arc::new(WgpuBackend::open(adapter, "webgpu", &Switches::parse("none", "")?).await?))
}
