//! How many cores of a hybrid processor are worth a thread.
//!
//! Most jobs of a decoding step have one task for each thread, and end when the slowest core does. Threads are not
//! pinned: every system gives busy ones its fastest cores first.

#![allow(unsafe_code, reason = "macOS and Windows tell only through calls")]

/// The speed of each kind of core at vector arithmetic, in percent. These follow from the width and the clock of its
/// vector units, and were not measured.
const PERFORMANCE: u32 = 100;
#[cfg(not(target_os = "macos"))]
const EFFICIENCY: u32 = 50;
/// Apple's efficiency cores, and those of Intel's that lie outside the shared cache.
const LOW_POWER: u32 = 30;

/// `None` if all cores are alike, or the system does not tell.
pub(super) fn of_hybrid() -> Option<usize> {
    #[cfg(any(target_os = "macos", windows))]
    let speeds = speeds();
    #[cfg(not(any(target_os = "macos", windows)))]
    let speeds = in_sysfs("/".as_ref());
    worth_a_thread(speeds?)
}

/// So many of the fastest cores that equal shares end soonest.
fn worth_a_thread(mut speeds: Vec<u32>) -> Option<usize> {
    speeds.sort_unstable_by(|a, b| b.cmp(a));
    let is_hybrid = speeds.first() != speeds.last();
    (1..=speeds.len())
        .rev()
        .max_by_key(|&count| count as u64 * u64::from(speeds[count - 1]))
        .filter(|_| is_hybrid)
}

/// One speed for each physical core that this process may use.
#[cfg(not(any(target_os = "macos", windows)))]
fn in_sysfs(root: &std::path::Path) -> Option<Vec<u32>> {
    use super::files::read;

    let list = |text: &str| -> Option<Vec<usize>> {
        let range = |item: &str| {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            Some(first.parse().ok()?..=last.parse().ok()?)
        };
        Some(text.trim().split(',').map(range).collect::<Option<Vec<_>>>()?.into_iter().flatten().collect())
    };
    let of_cpu = |cpu: usize, file: &str| read(&root.join(format!("sys/devices/system/cpu/cpu{cpu}/{file}")));
    let atoms = read(&root.join("sys/devices/cpu_atom/cpus")).and_then(|text| list(&text));
    let status = read(&root.join("proc/self/status"))?;
    let allowed = list(status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?)?;
    let mut cores = std::collections::BTreeMap::new();
    for cpu in allowed {
        // One that is offline has no topology.
        let Some(siblings) = of_cpu(cpu, "topology/thread_siblings_list") else { continue };
        let speed = match &atoms {
            Some(atoms) if !atoms.contains(&cpu) => PERFORMANCE,
            Some(_) => of_cpu(cpu, "cache/index3/level").map_or(LOW_POWER, |_| EFFICIENCY),
            // Arm's kernels rate each core.
            None => of_cpu(cpu, "cpu_capacity")?.trim().parse().ok()?,
        };
        cores.insert(siblings, speed);
    }
    Some(cores.into_values().collect())
}

#[cfg(target_os = "macos")]
fn speeds() -> Option<Vec<u32>> {
    fn ask<const BYTES: usize>(name: &str) -> Option<[u8; BYTES]> {
        let (name, mut value, mut size) = (std::ffi::CString::new(name).ok()?, [0; BYTES], BYTES);
        let (place, none) = (value.as_mut_ptr().cast(), std::ptr::null_mut());
        // SAFETY: the name is a C string, and the call writes no more than the size that it is given.
        (unsafe { libc::sysctlbyname(name.as_ptr(), place, &mut size, none, 0) } == 0).then_some(value)
    }
    let mut speeds = vec![];
    for level in 0..u32::from_ne_bytes(ask("hw.nperflevels")?) {
        let count = u32::from_ne_bytes(ask(&format!("hw.perflevel{level}.physicalcpu"))?);
        let is_slow = ask::<64>(&format!("hw.perflevel{level}.name"))
            .map_or(level > 0, |it| it.starts_with(b"Efficiency"));
        speeds.extend((0..count).map(|_| if is_slow { LOW_POWER } else { PERFORMANCE }));
    }
    Some(speeds)
}

#[cfg(windows)]
fn speeds() -> Option<Vec<u32>> {
    use windows::Win32::System::SystemInformation::{
        GetSystemCpuSetInformation, SYSTEM_CPU_SET_INFORMATION as Set,
    };
    const MOST_PROCESSORS: usize = 2048;

    let (mut sets, mut bytes) = (vec![Set::default(); MOST_PROCESSORS], 0);
    let (place, room) = (Some(sets.as_mut_ptr()), size_of_val(&sets[..]) as u32);
    // SAFETY: the call writes no more than the size that it is given.
    unsafe { GetSystemCpuSetInformation(place, room, &mut bytes, None, None) }.ok().ok()?;
    sets.truncate(bytes as usize / size_of::<Set>());
    sets.iter().all(|set| set.Size as usize == size_of::<Set>()).then_some(())?;
    // SAFETY: the union has this one member.
    let mut cores = Vec::from_iter(sets.iter().map(|set| unsafe { set.Anonymous.CpuSet }));
    cores.dedup_by_key(|it| (it.Group, it.CoreIndex));
    Some(of_classes(&Vec::from_iter(cores.iter().map(|it| (it.EfficiencyClass, it.LastLevelCacheIndex)))))
}

/// From each core's class, of which the highest is the fastest, and the last level of cache that it has.
#[cfg(any(windows, all(test, not(target_os = "macos"))))]
fn of_classes(cores: &[(u8, u8)]) -> Vec<u32> {
    let best = cores.iter().map(|core| core.0).max().unwrap_or(0);
    let speed = |&(class, cache): &(u8, u8)| match cores.contains(&(best, cache)) {
        _ if class == best => PERFORMANCE,
        true => EFFICIENCY,
        false => LOW_POWER,
    };
    cores.iter().map(speed).collect()
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    /// A kind of core: how many there are, the threads of each, and the files that mark it.
    type Kind<'a> = (usize, usize, &'a [(&'a str, &'a str)]);

    fn threads(allowed: &str, atoms: Option<&str>, kinds: &[Kind]) -> Option<usize> {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap())
                .and_then(|()| std::fs::write(path, text))
                .unwrap();
        };
        write("proc/self/status", &format!("Name:\tx\nCpus_allowed_list:\t{allowed}\n"));
        atoms.iter().for_each(|atoms| write("sys/devices/cpu_atom/cpus", atoms));
        let mut first = 0;
        for (threads, files) in
            kinds.iter().flat_map(|&(count, threads, files)| vec![(threads, files); count])
        {
            let siblings = [("topology/thread_siblings_list", &*format!("{first}-{}", first + threads - 1))];
            for cpu in first..first + threads {
                files
                    .iter()
                    .chain(&siblings)
                    .for_each(|(name, text)| write(&format!("sys/devices/system/cpu/cpu{cpu}/{name}"), text));
            }
            first += threads;
        }
        in_sysfs(root.path()).and_then(worth_a_thread)
    }

    #[test]
    fn slow_cores_get_threads_only_where_they_are_many() {
        let cached = &[("cache/index3/level", "3")][..];
        let core_i5_12600k = [(6, 2, cached), (4, 1, cached)];
        assert_eq!(threads("0-15", Some("12-15\n"), &core_i5_12600k), Some(6));
        assert_eq!(threads("12-15", Some("12-15\n"), &core_i5_12600k), None);
        assert_eq!(threads("0-31", Some("16-31"), &[(8, 2, cached), (16, 1, cached)]), Some(24));
        let core_ultra_155u = [(2, 2, cached), (8, 1, cached), (2, 1, &[][..])];
        assert_eq!(threads("0-3,4-63", Some("4-13"), &core_ultra_155u), Some(10));
        let (big, little) = (&[("cpu_capacity", "1024")][..], &[("cpu_capacity", "414")][..]);
        assert_eq!(threads("0-7", None, &[(4, 1, little), (4, 1, big)]), Some(4));
        assert_eq!(threads("0-7", None, &[(4, 2, big)]), None);
    }

    #[test]
    fn windows_gives_the_same_choice() {
        let core_ultra_155u = [vec![(1, 0); 2], vec![(0, 0); 8], vec![(0, 12); 2]].concat();
        assert_eq!(worth_a_thread(of_classes(&core_ultra_155u)), Some(10));
        assert_eq!(worth_a_thread(of_classes(&[(0, 0), (0, 0), (0, 8)])), None);
    }

    #[test]
    fn apples_efficiency_cores_get_no_threads() {
        for (fast, slow) in [(4, 4), (4, 6), (10, 4), (2, 4)] {
            assert_eq!(worth_a_thread([vec![LOW_POWER; slow], vec![PERFORMANCE; fast]].concat()), Some(fast));
        }
    }
}
