//! The facts that discovery starts from, as values, so that tests can supply another machine's.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::time::Duration;

use surefoot_core::{Backend, Error, ErrorKind, Memory, Result, Spelling};

use super::files::read;
use super::open::{self, Opener};
use super::os::Os;
use super::report::ProbeResults;
use super::{host, process, registry};

/// Holds the job of a process that was started as a probe.
pub(super) const JOB_VARIABLE: &str = "SUREFOOT_PROBE_JOB";

const DEFAULT_DEADLINE: Duration = Duration::from_secs(10);

/// The starts of the names of variables that change what drivers find.
const DRIVER_VARIABLES: &str = "CUDA_ NVIDIA_VISIBLE NVIDIA_DRIVER __NV_ __VK_ HIP_ ROCR_ ROCM_ HSA_ \
    GPU_DEVICE_ORDINAL VK_ MESA_ DRI_PRIME RADV_ LP_ WGPU_ OCL_ OPENCL_ RUSTICL_ POCL_ LD_LIBRARY_PATH \
    LD_PRELOAD DYLD_ DEVICE_SELECTION_MODE SUREFOOT_WGPU";

// What the program has asked for in code.
static PROBE_COMMAND: Mutex<Option<Vec<OsString>>> = Mutex::new(None);
static DEADLINE: Mutex<Option<Duration>> = Mutex::new(None);

/// Probes drivers in child processes that are started as `program` with `arguments`.
///
/// That program must call `isolate_probes` before it does anything else. This is for hosts that
/// cannot execute themselves again, such as a plug-in or an interpreter's extension.
pub fn set_probe_command(
    program: impl Into<OsString>,
    arguments: impl IntoIterator<Item = impl Into<OsString>>,
) {
    let command = [program.into()].into_iter().chain(arguments.into_iter().map(Into::into)).collect();
    *PROBE_COMMAND.lock().unwrap_or_else(PoisonError::into_inner) = Some(command);
}

/// How long a driver may take to list its devices, in place of `SUREFOOT_PROBE_TIMEOUT` or 10 seconds.
///
/// Opening a device, which may compile kernels, is given six times as long.
pub fn set_probe_deadline(deadline: Duration) {
    *DEADLINE.lock().unwrap_or_else(PoisonError::into_inner) = Some(deadline);
}

/// The last results and their key, for a process that has no cache folder to write to.
type MemoryCache = Arc<Mutex<Option<(u64, ProbeResults)>>>;

#[derive(Clone)]
pub(crate) struct Machine {
    pub os: Os,
    /// Where `/sys`, `/proc`, `/dev` and the libraries are. Only under `/` is the system's loader asked.
    pub root: PathBuf,
    pub environment: BTreeMap<OsString, OsString>,
    /// Whether this process may read and write a device node.
    pub may_use: fn(&Path) -> bool,
    pub memory: fn() -> Option<Memory>,
    /// `None` probes in this process.
    pub probe_command: Option<Vec<OsString>>,
    pub deadline: Duration,
    pub opener: Opener,
    pub registered: Vec<Arc<dyn Backend>>,
    pub memory_cache: MemoryCache,
    /// How this process names settings. Its children, and what it takes from the cache, must do the same.
    pub spelling: Spelling,
}

impl Machine {
    /// This machine, with the process's environment as it is now.
    pub fn host() -> Result<Self> {
        static OS: LazyLock<Os> = LazyLock::new(Os::host);
        static MEMORY_CACHE: LazyLock<MemoryCache> = LazyLock::new(Arc::default);

        let deadline = *DEADLINE.lock().unwrap_or_else(PoisonError::into_inner);
        let variables = (!cfg!(target_family = "wasm")).then(std::env::vars_os).into_iter().flatten();
        let upper = |name: OsString| if cfg!(windows) { name.to_ascii_uppercase() } else { name };
        let mut machine = Self {
            os: *OS,
            root: "/".into(),
            environment: variables.map(|(name, value)| (upper(name), value)).collect(),
            may_use: process::may_use,
            memory: host::host_memory,
            probe_command: PROBE_COMMAND.lock().unwrap_or_else(PoisonError::into_inner).clone(),
            deadline: DEFAULT_DEADLINE,
            opener: open::native,
            registered: registry::backends(),
            memory_cache: Arc::clone(&MEMORY_CACHE),
            spelling: Spelling::current(),
        };
        // Probing from here would start probes that do the same, without end.
        if machine.variable(JOB_VARIABLE).is_some() {
            return Err(Error::new(
                ErrorKind::Usage,
                "cannot look for devices",
                "this process was started as a probe and did not act as one",
                "Call surefoot::isolate_probes() first in the main function of the probe command.",
            ));
        }
        machine.deadline = deadline.map_or_else(|| machine.deadline_by_variable(), Ok)?;
        Ok(machine)
    }

    pub fn deadline_by_variable(&self) -> Result<Duration> {
        let Some(text) = self.non_empty("SUREFOOT_PROBE_TIMEOUT") else { return Ok(DEFAULT_DEADLINE) };
        let seconds = text.trim().parse().ok().filter(|seconds| (0.01..=86_400.0).contains(seconds));
        seconds.map(Duration::from_secs_f64).ok_or_else(|| {
            let why = format!("{text:?} is not a number of seconds from 0.01 to 86400");
            Error::new(ErrorKind::Usage, "cannot use SUREFOOT_PROBE_TIMEOUT", why, "Give one, such as 30.")
        })
    }

    /// Whether `DEVICE_SELECTION_MODE` forbids GPU drivers.
    pub fn is_cpu_only(&self) -> Result<bool> {
        let Some(mode) = self.non_empty("DEVICE_SELECTION_MODE") else { return Ok(false) };
        match mode.trim().to_ascii_lowercase().as_str() {
            "cpu-only" => Ok(true),
            "auto" => Ok(false),
            _ => Err(Error::new(
                ErrorKind::Usage,
                "cannot use DEVICE_SELECTION_MODE",
                format!("{mode:?} is not a mode"),
                "Use cpu-only or auto. SUREFOOT_DEVICE names a device.",
            )),
        }
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        self.environment.get(std::ffi::OsStr::new(name)).map(|value| value.to_string_lossy().into_owned())
    }

    /// A variable for which empty means unset.
    pub fn non_empty(&self, name: &str) -> Option<String> {
        self.variable(name).filter(|value| !value.is_empty())
    }

    /// The paths in a variable that lists some.
    pub fn paths_in(&self, name: &str) -> Vec<PathBuf> {
        let paths = self.environment.get(std::ffi::OsStr::new(name)).into_iter();
        paths.flat_map(std::env::split_paths).filter(|path| !path.as_os_str().is_empty()).collect()
    }

    /// The variables that are set and that drivers read.
    pub fn driver_variables(&self) -> Vec<(String, String)> {
        let all = self.environment.iter().map(|(name, value)| (name.to_string_lossy(), value));
        all.filter(|(name, _)| DRIVER_VARIABLES.split_whitespace().any(|start| name.starts_with(start)))
            .map(|(name, value)| (name.into_owned(), value.to_string_lossy().into_owned()))
            .collect()
    }

    pub fn is_real(&self) -> bool {
        self.root == Path::new("/")
    }

    /// Where the absolute `path` lies.
    pub fn path(&self, path: &str) -> PathBuf {
        self.root.join(path.trim_start_matches('/'))
    }

    pub fn has(&self, path: &str) -> bool {
        self.path(path).exists()
    }

    pub fn read(&self, path: &str) -> Option<String> {
        read(&self.path(path))
    }

    pub fn is_container(&self) -> bool {
        let named =
            |groups: String| ["docker", "kubepods", "libpod", "lxc"].iter().any(|it| groups.contains(it));
        self.has("/.dockerenv")
            || self.has("/run/.containerenv")
            || ["KUBERNETES_SERVICE_HOST", "container", "APPTAINER_CONTAINER"]
                .iter()
                .any(|it| self.non_empty(it).is_some())
            || self.read("/proc/1/cgroup").is_some_and(named)
    }

    pub fn is_wsl(&self) -> bool {
        self.has("/dev/dxg") || self.has("/usr/lib/wsl/lib")
    }
}
