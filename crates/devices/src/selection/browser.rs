//! The device policy in a browser, where there are two devices and nothing may block.

use std::sync::Arc;

use surefoot_core::{Backend, DeviceKind, Error, ErrorKind, Result};

use super::opened::{Opened, select};

/// The open adapter, which all that run on this thread share.
#[cfg(feature = "wgpu")]
async fn webgpu() -> Result<Arc<dyn Backend>> {
    use surefoot_core::conformance::known_answer_of_arrays;
    thread_local! {
        static OPEN: std::cell::RefCell<Option<std::sync::Weak<dyn Backend>>> = Default::default();
    }
    if let Some(known) = OPEN.with_borrow(|open| open.as_ref()?.upgrade())
        && known_answer_of_arrays(known.as_ref()).await.is_ok()
    {
        return Ok(known);
    }
    let backend = surefoot_wgpu::open_webgpu().await?;
    known_answer_of_arrays(backend.as_ref()).await?;
    OPEN.set(Some(Arc::downgrade(&backend)));
    Ok(backend)
}

#[cfg(not(feature = "wgpu"))]
async fn webgpu() -> Result<Arc<dyn Backend>> {
    Err(Error::new(
        ErrorKind::Device,
        "cannot use webgpu",
        "this build has no GPU back end",
        "Turn on the feature wgpu.",
    ))
}

async fn hardware() -> Result<Arc<dyn Backend>> {
    let backend = webgpu().await?;
    if backend.describe().kind != DeviceKind::Software {
        return Ok(backend);
    }
    let fix = "Turn on the browser's hardware acceleration, or ask for \"webgpu\" to use it all the same.";
    Err(Error::new(
        ErrorKind::Device,
        "cannot use webgpu as a GPU",
        "its adapter is software, which is slower than the CPU",
        fix,
    ))
}

/// Opens the first working device of `auto`, `gpu`, `webgpu`, `cpu`, or several with commas between them.
pub async fn select_in_browser(request: &str) -> Result<Opened> {
    let request = request.to_ascii_lowercase().replace("auto", "gpu,cpu");
    let (links, mut failures) = (Vec::from_iter(request.split(',').map(str::trim)), vec![]);
    if let Some(unknown) = links.iter().find(|link| !["gpu", "webgpu", "cpu"].contains(link)) {
        let what = format!("cannot use the device {unknown:?}");
        return Err(Error::new(
            ErrorKind::Usage,
            what,
            "a browser has none of that name",
            "Use auto, gpu, webgpu or cpu.",
        ));
    }
    for link in links {
        let backend = match link {
            "cpu" => Ok(None),
            "gpu" => hardware().await.map(Some),
            _ => webgpu().await.map(Some),
        };
        match backend {
            Ok(backend) => return Ok(select(&"cpu".parse()?, None)?.in_browser(backend, failures)),
            Err(error) => failures.push(error),
        }
    }
    Err(failures.pop().unwrap_or_else(|| Error::internal("cannot choose a device", "nothing was tried")))
}
