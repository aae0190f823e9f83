//! The facts that discovery starts from, as values, so that tests can supply another machine's.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::time::Duration;

use surefoot_core::{Backend, Error, ErrorKind, Memory, Result};

use crate::cache::Remembered;
use crate::isolate::JOB_VARIABLE;
use crate::open::{self, Opener};
use crate::request::Api;

const DEFAULT_DEADLINE: Duration = Duration::from_secs(10);

/// Opening a device may compile kernels, so it gets this many times the deadline of listing one.
const OPENING_FACTOR: u32 = 6;

/// The starts of the names of variables that change what drivers find.
const DRIVER_VARIABLES: &str = "CUDA_ NVIDIA_VISIBLE NVIDIA_DRIVER __NV_ __VK_ HIP_ ROCR_ ROCM_ HSA_ \
    GPU_DEVICE_ORDINAL VK_ MESA_ DRI_PRIME RADV_ LP_ WGPU_ OCL_ OPENCL_ RUSTICL_ POCL_ LD_LIBRARY_PATH \
    LD_PRELOAD DYLD_ DEVICE_SELECTION_MODE SUREFOOT_WGPU";

/// An operating system, as far as devices differ by it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Os {
    Linux,
    Windows,
    Mac { intel: bool, version: Option<u32> },
    FreeBsd,
    Other,
}

impl Os {
    pub fn host() -> Self {
        match std::env::consts::OS {
            "linux" | "android" => Self::Linux,
            "windows" => Self::Windows,
            "macos" => {
                let version = crate::host::os_version().and_then(|text| text.split('.').next()?.parse().ok());
                Self::Mac { intel: cfg!(target_arch = "x86_64") && !is_rosetta(), version }
            }
            "freebsd" => Self::FreeBsd,
            _ => Self::Other,
        }
    }

    /// The routes that are tried unasked, best first. Any other is used only when it is named.
    pub fn routes(self) -> &'static [Api] {
        match self {
            Self::Linux => &[Api::Cuda, Api::Vulkan, Api::OpenCl],
            Self::Windows => &[Api::Cuda, Api::Dx12, Api::Vulkan],
            Self::Mac { intel: false, .. } => &[Api::Metal],
            Self::FreeBsd => &[Api::OpenCl, Api::Vulkan],
            Self::Mac { .. } | Self::Other => &[],
        }
    }
}

/// Whether this is an Intel build on Apple Silicon.
fn is_rosetta() -> bool {
    crate::host::processor_name().is_some_and(|name| name.contains("Apple"))
}

/// What the program has asked for in code.
struct Settings {
    probe_command: Option<Vec<OsString>>,
    deadline: Option<Duration>,
}

static SETTINGS: Mutex<Settings> = Mutex::new(Settings { probe_command: None, deadline: None });

/// Probes drivers in child processes that are started as `program` with `arguments`.
///
/// That program must call `isolate_probes` before it does anything else. This is for hosts that
/// cannot execute themselves again, such as a plug-in or an interpreter's extension.
pub fn set_probe_command(
    program: impl Into<OsString>,
    arguments: impl IntoIterator<Item = impl Into<OsString>>,
) {
    let command = [program.into()].into_iter().chain(arguments.into_iter().map(Into::into)).collect();
    SETTINGS.lock().unwrap_or_else(PoisonError::into_inner).probe_command = Some(command);
}

/// How long a driver may take to list its devices, in place of `SUREFOOT_PROBE_TIMEOUT` or 10 seconds.
///
/// Opening a device, which may compile kernels, is given six times as long.
pub fn set_probe_deadline(deadline: Duration) {
    SETTINGS.lock().unwrap_or_else(PoisonError::into_inner).deadline = Some(deadline);
}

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
    pub remembered: Arc<Remembered>,
}

impl Machine {
    /// This machine, with the process's environment as it is now.
    pub fn host() -> Result<Self> {
        static OS: LazyLock<Os> = LazyLock::new(Os::host);
        static REMEMBERED: LazyLock<Arc<Remembered>> = LazyLock::new(Arc::default);

        let settings = SETTINGS.lock().unwrap_or_else(PoisonError::into_inner);
        let variables = (!cfg!(target_family = "wasm")).then(std::env::vars_os).into_iter().flatten();
        let upper = |name: OsString| if cfg!(windows) { name.to_ascii_uppercase() } else { name };
        let mut machine = Self {
            os: *OS,
            root: "/".into(),
            environment: variables.map(|(name, value)| (upper(name), value)).collect(),
            may_use: crate::process::may_use,
            memory: crate::host_memory,
            probe_command: settings.probe_command.clone(),
            deadline: DEFAULT_DEADLINE,
            opener: open::native,
            registered: crate::registry::backends(),
            remembered: Arc::clone(&REMEMBERED),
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
        machine.deadline = settings.deadline.map_or_else(|| machine.deadline_by_variable(), Ok)?;
        Ok(machine)
    }

    pub fn deadline_by_variable(&self) -> Result<Duration> {
        let Some(text) = self.setting("SUREFOOT_PROBE_TIMEOUT") else { return Ok(DEFAULT_DEADLINE) };
        let seconds = text.trim().parse().ok().filter(|seconds| (0.01..=86_400.0).contains(seconds));
        seconds.map(Duration::from_secs_f64).ok_or_else(|| {
            let why = format!("{text:?} is not a number of seconds from 0.01 to 86400");
            Error::new(ErrorKind::Usage, "cannot use SUREFOOT_PROBE_TIMEOUT", why, "Give one, such as 30.")
        })
    }

    pub fn opening_deadline(&self) -> Duration {
        self.deadline.saturating_mul(OPENING_FACTOR)
    }

    /// Whether `DEVICE_SELECTION_MODE` forbids GPU drivers.
    pub fn is_cpu_only(&self) -> Result<bool> {
        let Some(mode) = self.setting("DEVICE_SELECTION_MODE") else { return Ok(false) };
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
    pub fn setting(&self, name: &str) -> Option<String> {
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
                .any(|it| self.setting(it).is_some())
            || self.read("/proc/1/cgroup").is_some_and(named)
    }

    pub fn is_wsl(&self) -> bool {
        self.has("/dev/dxg") || self.has("/usr/lib/wsl/lib")
    }
}

/// A small text file, trimmed.
pub(crate) fn read(path: &Path) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).trim().to_owned())
}

/// What is in a folder, in order of name.
pub(crate) fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path()).collect();
    paths.sort();
    paths
}

/// The last part of a path.
pub(crate) fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
