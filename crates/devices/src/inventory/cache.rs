//! Keeps the probes' results between runs, so that a run starts only the driver that it uses.
//!
//! They are filed under a key made of all that could change them: the boot, the drivers' files, the
//! device nodes and the variables. The cache only saves time, so any trouble with it is passed over.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::PoisonError;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use crate::probes::drivers::bus;
use crate::probes::files::{entries, file_name};
use crate::probes::{Driver, Machine, ProbeResults, host, libraries};

/// Part of each file's name. Raise it when the form or the meaning of the results changes.
const FORMAT: u32 = 2;

const LARGEST_BYTES: u64 = 4 << 20;

/// Files that have not been written for this long are deleted.
const LONGEST_LIFE: Duration = Duration::from_secs(7 * 24 * 3600);

fn key(machine: &Machine) -> u64 {
    let mut hasher = DefaultHasher::new();
    let built = Driver::ALL.map(Driver::route);
    (env!("CARGO_PKG_VERSION"), built, machine.os, &machine.root, machine.driver_variables())
        .hash(&mut hasher);
    // A route that only this process has survived has not been tested for one that isolates.
    machine.probe_command.is_some().hash(&mut hasher);
    // The results hold the back ends' messages, which name settings.
    (machine.spelling as u8).hash(&mut hasher);
    for name in ["DISPLAY", "WAYLAND_DISPLAY", "XDG_DATA_DIRS", "XDG_CONFIG_DIRS"] {
        machine.variable(name).hash(&mut hasher);
    }
    machine.read("/proc/sys/kernel/random/boot_id").ok_or_else(host::boot_minute).hash(&mut hasher);
    for module in ["nvidia", "nvidia_uvm", "amdgpu"] {
        machine.read(&format!("/sys/module/{module}/version")).hash(&mut hasher);
    }
    let store = machine
        .non_empty("SYSTEMROOT")
        .map(|top| Path::new(&top).join(r"System32\DriverStore\FileRepository"));
    let files = Driver::ALL
        .into_iter()
        .flat_map(|driver| [libraries::files(machine, driver), libraries::manifests(machine, driver)]);
    for file in files.flatten().chain(store).chain([machine.path("/etc/ld.so.cache")]) {
        let stamp = file.metadata().ok().map(|metadata| (metadata.len(), metadata.modified().ok()));
        (file, stamp).hash(&mut hasher);
    }
    for (_, card) in bus::folders(&machine.root) {
        (card.pci, card.product, card.kernel_driver).hash(&mut hasher);
    }
    let is_gpu =
        |node: &PathBuf| ["nvidia", "kfd", "dxg"].iter().any(|start| file_name(node).starts_with(start));
    let nodes = entries(&machine.path("/dev")).into_iter().filter(is_gpu);
    for node in nodes.chain(entries(&machine.path("/dev/dri"))) {
        ((machine.may_use)(&node), node).hash(&mut hasher);
    }
    hasher.finish()
}

/// In `SUREFOOT_CACHE_DIR` (where empty means no cache), or in the platform's cache folder.
fn folder(machine: &Machine) -> Option<PathBuf> {
    let absolute = |name| machine.variable(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let top = match machine.environment.get(std::ffi::OsStr::new("SUREFOOT_CACHE_DIR")) {
        Some(folder) => (!folder.is_empty()).then(|| PathBuf::from(folder))?,
        None => absolute(if cfg!(windows) { "LOCALAPPDATA" } else { "XDG_CACHE_HOME" })
            .or_else(|| Some(absolute("HOME")?.join(".cache")))?
            .join("surefoot"),
    };
    Some(top.join("devices"))
}

fn file(folder: &Path, key: u64) -> PathBuf {
    folder.join(format!("v{FORMAT}-{key:016x}.json"))
}

/// What is known of this machine as it is now; nothing, if a process died while it opened a device.
pub(crate) fn load(machine: &Machine) -> ProbeResults {
    let key = key(machine);
    let from_disk = |folder: PathBuf| {
        let path = file(&folder, key);
        let is_abandoned = |marker: &PathBuf| {
            marker.extension().is_some_and(|it| it == "opening")
                && File::open(marker).is_ok_and(|marker| marker.try_lock().is_ok())
        };
        for marker in entries(&folder).into_iter().filter(is_abandoned) {
            let _ = fs::remove_file(marker.with_extension("").with_extension("json"));
            let _ = fs::remove_file(marker);
        }
        path.metadata().ok().filter(|file| file.is_file() && file.len() <= LARGEST_BYTES)?;
        serde_json::from_slice::<ProbeResults>(&fs::read(path).ok()?).ok()
    };
    let memory_cache = || {
        let memory_cache = machine.memory_cache.lock().unwrap_or_else(PoisonError::into_inner).clone();
        memory_cache.filter(|(old, _)| *old == key).map(|(_, results)| results)
    };
    let mut results = folder(machine).and_then(from_disk).or_else(memory_cache).unwrap_or_default();
    // A file must not be able to name a library that would not have been loaded anyway.
    results.reports.retain(|&driver, report| {
        !report.is_installed || libraries::to_load(machine, driver).contains(&report.library)
    });
    results
}

pub(crate) fn store(machine: &Machine, results: &ProbeResults) {
    // The key is made afresh, because starting a driver can load modules and create nodes.
    let key = key(machine);
    let stored = folder(machine).map(|folder| write(&folder, key, results));
    if let Some(Err(error)) = &stored {
        tracing::debug!("cannot cache the inventory: {error}");
    }
    let unstored = (!matches!(stored, Some(Ok(())))).then(|| (key, results.clone()));
    *machine.memory_cache.lock().unwrap_or_else(PoisonError::into_inner) = unstored;
}

/// A name beside `file` that no other thread or process uses.
fn own_name(file: &Path, extension: &str) -> PathBuf {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    file.with_extension(format!("{}-{}.{extension}", std::process::id(), COUNT.fetch_add(1, Relaxed)))
}

fn write(folder: &Path, key: u64, results: &ProbeResults) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    for old in entries(folder) {
        let age = old.metadata().and_then(|file| file.modified()).ok().and_then(|time| time.elapsed().ok());
        if age > Some(LONGEST_LIFE) && old.extension().is_some_and(|it| it == "json" || it == "part") {
            let _ = fs::remove_file(old);
        }
    }
    let (path, bytes) = (file(folder, key), serde_json::to_vec(results)?);
    let part = own_name(&path, "part");
    fs::write(&part, bytes)
        .and_then(|()| fs::rename(&part, path))
        .inspect_err(|_| drop(fs::remove_file(part)))
}

/// Runs `open`. If the process dies meanwhile, a locked file loses its lock and discredits the cache.
pub(crate) fn while_opening<T>(machine: &Machine, open: impl FnOnce() -> T) -> T {
    let path = folder(machine).map(|folder| own_name(&file(&folder, key(machine)), "opening"));
    let _locked =
        path.as_ref().and_then(|path| File::create(path).ok()).filter(|file| file.try_lock().is_ok());
    let opened = open();
    let _ = path.map(fs::remove_file);
    opened
}
