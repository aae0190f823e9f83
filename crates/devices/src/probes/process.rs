//! The few things that are asked of the operating system and that `std` does not offer.

#![allow(unsafe_code, reason = "this module calls the C library")]

use std::path::Path;
use std::process::{Command, ExitStatus};

/// Whether a device node may be read and written. Opening it to find out could wake the card.
pub(crate) fn may_use(node: &Path) -> bool {
    #[cfg(unix)]
    return std::ffi::CString::new(node.as_os_str().as_encoded_bytes()).is_ok_and(|path| {
        // SAFETY: the path ends in a zero and outlives the call.
        unsafe { libc::access(path.as_ptr(), libc::R_OK | libc::W_OK) == 0 }
    });
    #[cfg(not(unix))]
    node.exists()
}

/// The number of the group that owns a file.
pub(crate) fn group_of(path: &Path) -> Option<u32> {
    #[cfg(unix)]
    return path.metadata().ok().map(|metadata| std::os::unix::fs::MetadataExt::gid(&metadata));
    #[cfg(not(unix))]
    path.metadata().ok().and(None)
}

/// Whether the program has rights that its caller lacks, and so must not load a library that the caller names.
pub(crate) fn is_privileged() -> bool {
    // SAFETY: the calls take no arguments.
    #[cfg(unix)]
    return unsafe { libc::getuid() != libc::geteuid() || libc::getgid() != libc::getegid() };
    #[cfg(not(unix))]
    false
}

/// A probe's crash is reported, and should leave no core file or dialog behind.
pub(crate) fn crash_quietly() {
    // SAFETY: the limit outlives the call.
    #[cfg(unix)]
    unsafe {
        libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 })
    };
    #[cfg(windows)]
    {
        use windows::Win32::System::Diagnostics::Debug as debug;
        // SAFETY: the call takes only flags.
        unsafe { debug::SetErrorMode(debug::SEM_FAILCRITICALERRORS | debug::SEM_NOGPFAULTERRORBOX) };
    }
}

/// Ends the process without running the drivers' exit handlers, which can crash or hang too.
pub(crate) fn exit_now() -> ! {
    // SAFETY: the call takes only a number.
    #[cfg(unix)]
    unsafe {
        libc::_exit(0)
    }
    #[cfg(not(unix))]
    std::process::exit(0)
}

pub(crate) fn without_console(command: &mut Command) -> &mut Command {
    #[cfg(windows)]
    {
        const CREATE_NO_WINDOW: u32 = 0x0800_0000;
        std::os::windows::process::CommandExt::creation_flags(command, CREATE_NO_WINDOW);
    }
    command
}

/// How a process ended, such as "SIGSEGV".
pub(crate) fn ending(status: ExitStatus) -> String {
    const ACCESS_VIOLATION: i32 = 0xC000_0005_u32.cast_signed();
    if status.code() == Some(ACCESS_VIOLATION) {
        return "an access violation".into();
    }
    let text = status.to_string();
    let signal = text.split(['(', ')']).find(|part| part.starts_with("SIG"));
    signal.map_or_else(|| text.replace(':', ""), str::to_owned)
}
