//! An open device: its context, its compiled programs, and the words for its faults.

use std::collections::hash_map::{Entry, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use surefoot_core::{DeviceInfo, Error, ErrorKind, Result, setting};
use surefoot_gpu::{SEE_ROUTES, Usage, cannot_open, lock};

use crate::driver::{Api, Binary, Context, Fault, Kernel, Queue};
use crate::enumerate::{self, Adapter, update_the_driver};
use crate::kernels::Source;
use crate::target::Target;

pub(crate) struct Device {
    pub info: DeviceInfo,
    pub adapter: Adapter,
    pub target: Target,
    pub usage: Usage,
    /// For allocating, uploading and arrays. Each program runs on a queue of its own.
    pub queue: Queue,
    binaries: Mutex<HashMap<Source, Binary>>,
    pub context: Context,
}

/// The device as the engine holds it: a `Backend`, and its `Arrays`.
pub(crate) struct OpenClBackend(pub Arc<Device>);

fn need_less() -> String {
    let [context, quant, device] = ["context", "quant", "device"].map(setting);
    format!("Try a shorter {context}, a smaller {quant}, or another {device}.")
}

fn error(id: &str, doing: &str, fault: Fault, detail: &str) -> Error {
    let (kind, fix) = if fault.is_out_of_memory() {
        (ErrorKind::OutOfMemory, need_less())
    } else {
        (ErrorKind::Device, update_the_driver())
    };
    Error::new(kind, format!("{id} cannot {doing}"), format!("{fault}{detail}"), fix)
}

impl Device {
    /// `api` is `None` on a system with no OpenCL library. `tuning` adjusts the target.
    pub fn open(api: Option<&'static Api>, index: usize, id: &str, tuning: &str) -> Result<Arc<Self>> {
        let install = "Install an OpenCL loader (ocl-icd) and your GPU's OpenCL driver.";
        let listed =
            enumerate::list(api.ok_or_else(|| cannot_open(id, "there is no OpenCL library", install))?)?;
        let (adapter, raw) = match listed.get(index) {
            Some((Adapter { problem: Some(problem), .. }, _)) => {
                return Err(Error::from_problem(ErrorKind::Device, problem.clone()));
            }
            Some((adapter, Some(raw))) => (adapter.clone(), *raw),
            _ if listed.is_empty() => return Err(cannot_open(id, "no OpenCL driver has a device", install)),
            _ => {
                let why = format!("OpenCL's devices here are 0 to {}", listed.len() - 1);
                return Err(cannot_open(id, why, SEE_ROUTES));
            }
        };
        let failed = |fault| error(id, "be opened", fault, "");
        let target = Target::of(adapter.kind, adapter.vendor, raw).map_err(failed)?.adjusted(tuning)?;
        let context = Context::new(raw).map_err(failed)?;
        let (name, kernels) = (adapter.name.clone(), "opencl-c-1.2".to_owned());
        Ok(Arc::new(Self {
            info: DeviceInfo { id: id.to_owned(), name, kind: adapter.kind, kernels },
            adapter,
            target,
            usage: Usage::default(),
            queue: Queue::new(&context, false).map_err(failed)?,
            binaries: Mutex::default(),
            context,
        }))
    }

    /// The error for a fault while `doing` something, such as "run a step".
    pub fn failed(&self, doing: &str) -> impl Fn(Fault) -> Error {
        move |fault| error(&self.info.id, doing, fault, "")
    }

    /// The error for memory that cannot hold `what`.
    pub fn cannot_hold(&self, what: &str, why: String) -> Error {
        Error::new(ErrorKind::OutOfMemory, format!("{} cannot hold {what}", self.info.id), why, need_less())
    }

    /// A new instance of the kernel `name`. Its source is compiled the first time.
    pub fn kernel(&self, source: &Source, name: &str) -> Result<Kernel> {
        let mut binaries = lock(&self.binaries);
        let binary = match binaries.entry(source.clone()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(self.build(source)?),
        };
        self.context.kernel(binary, name).map_err(self.failed("load its kernels"))
    }

    fn build(&self, source: &Source) -> Result<Binary> {
        let start = Instant::now();
        let built = self.context.build(&source.text(&self.target), source.options(&self.target));
        tracing::debug!("{}: compiling {source:?} took {:.0?}", self.info.id, start.elapsed());
        built.map_err(|(fault, log)| {
            tracing::debug!("{log}");
            let line = log.lines().find(|line| line.to_lowercase().contains("error"));
            let quoted = line.map(|line| format!(", saying {:?}", line.trim()));
            error(&self.info.id, "compile its kernels", fault, &quoted.unwrap_or_default())
        })
    }
}
