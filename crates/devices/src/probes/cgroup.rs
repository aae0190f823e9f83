//! The limits that Linux control groups (v1 and v2) put on this process.

use std::path::{Path, PathBuf};

use surefoot_core::Memory;

use super::files::{field, read};

/// The folders of this process's group and of each ancestor, since any of them may hold the limit.
/// The paths of both versions are given: a controller has its files in only one of them.
fn folders(root: &Path, controller: &str) -> Vec<PathBuf> {
    let [groups, mounts] =
        ["proc/self/cgroup", "proc/self/mountinfo"].map(|path| read(&root.join(path)).unwrap_or_default());
    let names = |list: &str| list.split(',').any(|name| name == controller);
    let mut folders = Vec::new();
    for (mount, filesystem) in mounts.lines().filter_map(|line| line.split_once(" - ")) {
        let mut mount = mount.split(' ').skip(3);
        let (Some(top), Some(point)) = (mount.next(), mount.next()) else { continue };
        let unified = match filesystem.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => true,
            ["cgroup", _, options] if names(options) => false,
            _ => continue,
        };
        let group = groups.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            if unified { controllers.is_empty() } else { names(controllers) }.then_some(path)
        });
        // A container's mount may start below the hierarchy's top, at the container's own group.
        let below = group.and_then(|group| Path::new(group).strip_prefix(top).ok()).unwrap_or(Path::new(""));
        let point = root.join(point.trim_start_matches('/'));
        folders.extend(below.ancestors().map(|ancestor| point.join(ancestor)));
    }
    folders
}

/// The `word`th word of a file, if it is a number. "max" and -1, which mean no limit, are not.
fn number(folder: &Path, file: &str, word: usize) -> Option<u64> {
    read(&folder.join(file))?.split_whitespace().nth(word)?.parse().ok()
}

/// How many cores' worth of time the process may use.
pub(crate) fn cpu_quota(root: &Path) -> Option<f64> {
    let quota = |folder: &PathBuf| {
        let (quota, period) = number(folder, "cpu.max", 0)
            .zip(number(folder, "cpu.max", 1))
            .or_else(|| number(folder, "cpu.cfs_quota_us", 0).zip(number(folder, "cpu.cfs_period_us", 0)))?;
        (period > 0).then(|| quota as f64 / period as f64)
    };
    folders(root, "cpu").iter().filter_map(quota).reduce(f64::min)
}

/// As many of `cores` as the quota keeps busy. With more threads, all of them would be stopped in turns.
pub(crate) fn limit_threads(root: &Path, cores: usize) -> usize {
    cpu_quota(root).map_or(cores, |quota| cores.min(quota as usize)).max(1)
}

/// `host`, cut down to the tightest limit. The page cache counts as free, since it is reclaimed on demand.
pub(crate) fn limit_memory(root: &Path, host: Memory) -> Memory {
    folders(root, "memory").iter().fold(host, |memory, folder| {
        let either = |v2, v1| number(folder, v2, 0).or_else(|| number(folder, v1, 0));
        let Some(limit) = either("memory.max", "memory.limit_in_bytes") else { return memory };
        let stat = read(&folder.join("memory.stat")).unwrap_or_default();
        let cache = ["active_file", "inactive_file"]
            .map(|name| field(&stat, &format!("total_{name}")).or_else(|| field(&stat, name)).unwrap_or(0));
        let used = either("memory.current", "memory.usage_in_bytes").unwrap_or(0);
        let held = cache.into_iter().fold(used, u64::saturating_sub);
        Memory { total: memory.total.min(limit), free: memory.free.min(limit.saturating_sub(held)) }
    })
}
