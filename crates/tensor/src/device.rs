//! An open device.

use std::fmt;
use std::sync::Arc;

use surefoot_core::array::Arrays;
use surefoot_core::{Backend, DeviceInfo, conformance};
use surefoot_devices::Opened;
use surefoot_engine::LoadOptions;

use crate::kernel::ProgramCache;
use crate::{DeviceKind, Error, ErrorKind, PassedOver, Result};

/// An open device that has passed a test with a known answer. Clones share it, and any thread may use it.
///
/// A route is open once in a process, so tensors and models meet on it however each came by it.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    backend: Arc<dyn Backend>,
    info: DeviceInfo,
    passed_over: Vec<PassedOver>,
    note: Option<String>,
    programs: ProgramCache,
    is_profiled: bool,
}

impl Device {
    #[doc(hidden)]
    pub fn of(opened: &Opened) -> Self {
        Self::with_note(Arc::clone(opened.backend()), opened.passed_over().to_vec(), opened.note())
    }

    #[doc(hidden)]
    pub fn new(backend: Arc<dyn Backend>, passed_over: Vec<PassedOver>) -> Self {
        Self::with_note(backend, passed_over, None)
    }

    fn with_note(backend: Arc<dyn Backend>, passed_over: Vec<PassedOver>, note: Option<&str>) -> Self {
        let (note, programs) = (note.map(str::to_owned), ProgramCache::default());
        let (info, is_profiled) = (backend.describe(), surefoot_engine::is_profiled());
        Self(Arc::new(Inner { backend, info, passed_over, note, programs, is_profiled }))
    }

    /// Opens `auto`, `gpu`, `cpu`, a route such as `cuda:1`, or any other request of
    /// `ModelBuilder::device` but a split.
    pub fn open(request: &str) -> Result<Self> {
        if cfg!(target_family = "wasm") && request != "cpu" {
            let (what, fix) = (format!("cannot open {request:?}"), "Use Device::open_async.");
            return Err(Error::new(ErrorKind::Usage, what, "a browser cannot block", fix));
        }
        let options = LoadOptions { device: Some(request.to_owned()), ..LoadOptions::default() };
        let opened = options.open_device()?;
        opened.require_single("tensors").map(|()| Self::of(&opened))
    }

    /// As [`open`](Self::open), without blocking the caller. It works with any executor.
    ///
    /// In a browser it is the only way to `webgpu`, `gpu` and an `auto` that tries them.
    pub async fn open_async(request: &str) -> Result<Self> {
        #[cfg(target_family = "wasm")]
        return surefoot_devices::select_in_browser(request).await.map(|opened| Self::of(&opened));
        #[cfg(not(target_family = "wasm"))]
        Self::open_on_a_thread(request).await
    }

    #[cfg(not(target_family = "wasm"))]
    async fn open_on_a_thread(request: &str) -> Result<Self> {
        use std::sync::{Mutex, PoisonError};
        use std::task::{Poll, Waker};

        let shared = Arc::new(Mutex::new((None, Waker::noop().clone())));
        let (theirs, request) = (Arc::clone(&shared), request.to_owned());
        let work = move || {
            let opened = std::panic::catch_unwind(|| Self::open(&request));
            let opened =
                opened.unwrap_or_else(|_| Err(Error::internal("cannot open a device", "it panicked")));
            let mut state = theirs.lock().unwrap_or_else(PoisonError::into_inner);
            let waker = std::mem::replace(&mut *state, (Some(opened), Waker::noop().clone())).1;
            drop(state);
            waker.wake();
        };
        std::thread::Builder::new().name("surefoot-open".into()).spawn(work).map_err(|error| {
            Error::new(ErrorKind::Io, "cannot start a thread", error.to_string(), "Use Device::open.")
        })?;
        std::future::poll_fn(|context| {
            let mut state = shared.lock().unwrap_or_else(PoisonError::into_inner);
            state.1.clone_from(context.waker());
            state.0.take().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// The route by which it is reached: `cpu`, `cuda:0`, `vulkan:1`.
    pub fn id(&self) -> &str {
        &self.0.info.id
    }

    /// The maker's name for it.
    pub fn name(&self) -> &str {
        &self.0.info.name
    }

    /// Its class.
    pub fn kind(&self) -> DeviceKind {
        self.0.info.kind
    }

    /// Which kernels run on it, such as `avx2` or `sm_90`.
    pub fn kernels(&self) -> &str {
        &self.0.info.kernels
    }

    /// The devices that would have been preferred, each with the reason that it is not used.
    pub fn passed_over(&self) -> &[PassedOver] {
        &self.0.passed_over
    }

    /// One calm line, when `auto` found no GPU or the device is software.
    #[doc(hidden)]
    pub fn note(&self) -> Option<&str> {
        self.0.note.as_deref()
    }

    /// Whether it still computes. This runs a small test, which a lost device fails.
    pub fn is_available(&self) -> bool {
        if cfg!(target_family = "wasm") && self.id() == "webgpu" {
            // No answer can be waited for, but a lost device refuses even this.
            return self.synchronize().is_ok();
        }
        conformance::known_answer(self.backend().as_ref()).is_ok()
    }

    /// Waits for all work on its tensors, and reports any fault of that work.
    pub fn synchronize(&self) -> Result<()> {
        self.backend().arrays().map_or(Ok(()), Arrays::synchronize)
    }

    /// The bytes that models and tensors hold on it now. On the CPU that includes cache not yet touched.
    pub fn held_bytes(&self) -> Option<u64> {
        self.backend().held_bytes()
    }

    /// The most that they have held at once since it was opened.
    pub fn peak_bytes(&self) -> Option<u64> {
        self.backend().peak_bytes()
    }

    #[doc(hidden)]
    pub fn backend(&self) -> &Arc<dyn Backend> {
        &self.0.backend
    }

    pub(crate) fn programs(&self) -> &ProgramCache {
        &self.0.programs
    }

    #[doc(hidden)]
    pub fn is_profiled(&self) -> bool {
        self.0.is_profiled
    }

    #[doc(hidden)]
    pub fn arrays(&self) -> Result<&dyn Arrays> {
        self.backend().arrays().ok_or_else(|| {
            let what = format!("{} cannot hold tensors", self.id());
            Error::new(ErrorKind::Device, what, "its back end has no arrays", "Open another device.")
        })
    }

    /// Refuses to do `op` with something that is on `other`.
    #[doc(hidden)]
    pub fn require_same(&self, other: &Self, op: &str) -> Result<()> {
        if self == other {
            return Ok(());
        }
        let fix =
            format!("Move one to the other's device, as with to_device(&Device::open({:?})?).", self.id());
        let what = format!("cannot {op} across devices");
        Err(Error::mismatch(ErrorKind::Device, what, self.id(), other.id(), fix))
    }
}

/// Equal devices can work on each other's tensors.
impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(self.backend(), other.backend()) || (self.id() == "cpu" && other.id() == "cpu")
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.id()).finish()
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}, {})", self.id(), self.name(), self.kernels())
    }
}
