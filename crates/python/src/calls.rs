//! How the library is called: without the GIL, open to Ctrl-C, with its log and its errors passed on.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use pyo3::prelude::*;
use surefoot::{Error, Problem};

/// How soon a signal is noticed.
const TICK: Duration = Duration::from_millis(20);

/// Lines wait here for the end of the call, so that no thread of the library ever needs the GIL.
struct Logs(Mutex<Vec<(log::Level, String)>>);

static LOGS: Logs = Logs(Mutex::new(Vec::new()));

impl log::Log for Logs {
    fn enabled(&self, about: &log::Metadata<'_>) -> bool {
        about.target().starts_with("surefoot")
    }

    fn log(&self, record: &log::Record<'_>) {
        if self.enabled(record.metadata()) {
            let line = (record.level(), record.args().to_string());
            self.0.lock().unwrap_or_else(PoisonError::into_inner).push(line);
        }
    }

    fn flush(&self) {}
}

pub fn keep_logs() {
    if log::set_logger(&LOGS).is_ok() {
        log::set_max_level(log::LevelFilter::Info);
    }
}

pub type Parts = (String, String, String);

pub fn parts(problem: &Problem) -> Parts {
    (problem.what().to_owned(), problem.why().to_owned(), problem.fix().to_owned())
}

pub fn exception(py: Python<'_>, error: &Error) -> PyErr {
    let details = (format!("{:?}", error.kind()), parts(error.problem()), error.expected(), error.actual());
    let made = py.import("surefoot.errors").and_then(|errors| errors.call_method1("_of_kind", details));
    made.map_or_else(|failure| failure, PyErr::from_value)
}

fn finish<T>(py: Python<'_>, result: surefoot::Result<T>) -> PyResult<T> {
    let lines = std::mem::take(&mut *LOGS.0.lock().unwrap_or_else(PoisonError::into_inner));
    for (level, line) in lines {
        let logger = py.import("logging")?.call_method1("getLogger", ("surefoot",))?;
        logger.call_method1(if level <= log::Level::Warn { "warning" } else { "info" }, ("%s", line))?;
    }
    result.map_err(|error| exception(py, &error))
}

/// Does work that cannot be stopped.
pub fn call<T: Send>(py: Python<'_>, work: impl FnOnce() -> surefoot::Result<T> + Send) -> PyResult<T> {
    finish(py, py.detach(work))
}

/// Does work that watches `cancel`. If a signal's handler raises, the work is stopped and that is raised.
pub fn interruptible<T: Send>(
    py: Python<'_>,
    cancel: &Arc<AtomicBool>,
    work: impl FnOnce() -> surefoot::Result<T> + Send,
) -> PyResult<T> {
    let outcome = py.detach(|| {
        thread::scope(|scope| {
            let (sender, result) = mpsc::channel();
            // Drivers' compilers expect the stack of a main thread.
            let builder = thread::Builder::new().name("surefoot-call".into()).stack_size(8 << 20);
            builder.spawn_scoped(scope, move || drop(sender.send(work())))?;
            loop {
                match result.recv_timeout(TICK) {
                    Ok(result) => return Ok(result),
                    Err(RecvTimeoutError::Disconnected) => {
                        return Ok(Err(Error::internal("cannot finish a call", "it panicked")));
                    }
                    Err(RecvTimeoutError::Timeout) => {
                        let signals = Python::try_attach(|py| py.check_signals()).unwrap_or(Ok(()));
                        signals.inspect_err(|_| cancel.store(true, Relaxed))?;
                    }
                }
            }
        })
    });
    match outcome {
        Ok(result) => finish(py, result),
        Err(raised) => finish(py, Ok(())).and(Err(raised)),
    }
}
