//! The Unix signals that ask a process to end.

use std::ffi::c_int;
use std::{io, mem, ptr, thread};

use signal_hook::iterator::Signals;

/// Calls `receive` on another thread for each SIGTERM and SIGHUP. One that is ignored, as under `nohup`, stays so.
pub fn watch(receive: impl Fn(c_int) + Send + 'static) -> io::Result<()> {
    let mut signals = Signals::new([libc::SIGTERM, libc::SIGHUP].into_iter().filter(|&it| !is_ignored(it)))?;
    thread::Builder::new()
        .name("surefoot-signals".into())
        .spawn(move || signals.forever().for_each(receive))
        .map(drop)
}

#[expect(unsafe_code)]
fn is_ignored(signal: c_int) -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and with no new action the call only writes the present one to it.
    unsafe {
        let mut present: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut present) == 0 && present.sa_sigaction == libc::SIG_IGN
    }
}
