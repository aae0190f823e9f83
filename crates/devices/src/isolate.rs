//! Runs a driver's code where its crash or its hang does no harm.
//!
//! A child is given its job in a variable, and prints its answer after a marker, among whatever the
//! driver prints. It ends when its input closes, so it does not outlive its parent.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::driver::Driver;
use crate::machine::{Machine, Os};
use crate::open::{self, Opener, Proof, Target};
use crate::report::Failure;
use crate::{probe, process};

pub(crate) const JOB_VARIABLE: &str = "SUREFOOT_PROBE_JOB";
const STARTED: &str = concat!("surefoot-probe ", env!("CARGO_PKG_VERSION"));
const ANSWER: &str = "surefoot-answer ";

const LONGEST_LINE: u64 = 1 << 20;
const MOST_REMARKS: usize = 8;
const LONGEST_REMARK: usize = 300;

const TICK: Duration = Duration::from_millis(20);

/// How long a child gets to end, after it has answered or closed its output.
const GRACE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Job {
    /// Answered with a `Report`.
    List { driver: Driver, library: PathBuf, root: PathBuf },
    /// Answered with a `Proof`.
    Prove(Target),
}

impl Job {
    fn driver(&self) -> Driver {
        let (Self::List { driver, .. } | Self::Prove(Target { driver, .. })) = self;
        *driver
    }

    fn answer(&self, opener: Opener) -> String {
        let answer = match self {
            Self::List { driver, library, root } => {
                serde_json::to_string(&probe::run(*driver, library, root))
            }
            Self::Prove(target) => serde_json::to_string(&Proof::of(&open::proven(opener, target))),
        };
        answer.unwrap_or_default()
    }
}

/// Lets a crashing or hanging driver do no harm. Call it first in `main`.
///
/// From then on, drivers are probed in child processes, which are this same program. In such a child
/// this call does the probe's work and never returns. Without it drivers are probed in this process,
/// which survives their errors and hangs but not their crashes.
pub fn serve_probes() {
    serve_with(open::native);
    if let Ok(program) = std::env::current_exe() {
        // This name still works after an update has replaced the file.
        let running = PathBuf::from("/proc/self/exe");
        let is_same = running.read_link().is_ok_and(|link| link == program);
        crate::set_probe_command(if is_same { running } else { program }, [""; 0]);
    }
}

pub(crate) fn serve_with(opener: Opener) {
    let Ok(job) = std::env::var(JOB_VARIABLE) else { return };
    process::crash_quietly();
    let _ = thread::Builder::new().spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit_now()
    });
    let say = |line: &str| drop(io::stdout().write_all(format!("\n{line}\n").as_bytes()));
    if let Ok(job) = serde_json::from_str::<Job>(&job)
        && job.driver().is_probed_on(Os::host())
        && !process::is_privileged()
    {
        say(STARTED);
        say(&format!("{ANSWER}{}", job.answer(opener)));
    }
    process::exit_now()
}

/// The next message. Time is counted in ticks, so that a sleeping laptop or a stopped job is not a hang.
fn receive<T>(messages: &Receiver<T>, deadline: Duration) -> Result<T, RecvTimeoutError> {
    for _ in 0..deadline.as_millis().div_ceil(TICK.as_millis()) {
        match messages.recv_timeout(TICK) {
            Err(RecvTimeoutError::Timeout) => {}
            other => return other,
        }
    }
    Err(RecvTimeoutError::Timeout)
}

fn not_run(error: impl ToString) -> Failure {
    Failure::NotRun(error.to_string())
}

/// Does `work` on a thread of its own, which is left behind if it hangs.
pub(crate) fn within<T: Send + 'static>(
    deadline: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Failure> {
    // Drivers' compilers expect the stack of a main thread.
    let thread = thread::Builder::new().name("surefoot-driver".into()).stack_size(8 << 20);
    let (sender, result) = mpsc::channel();
    thread.spawn(move || drop(sender.send(work()))).map_err(not_run)?;
    receive(&result, deadline).map_err(|error| match error {
        RecvTimeoutError::Timeout => Failure::Hung(deadline.as_secs_f64()),
        RecvTimeoutError::Disconnected => Failure::Crashed("a panic".into()),
    })
}

/// `work` for each item, side by side.
pub(crate) fn side_by_side<I: Sync, T: Send>(items: &[I], work: impl Fn(&I) -> T + Sync) -> Vec<T> {
    let work = &work;
    thread::scope(|scope| {
        let start = |item| thread::Builder::new().spawn_scoped(scope, move || work(item)).ok();
        let threads: Vec<_> = items.iter().skip(1).map(start).collect();
        let first = items.first().map(work);
        let finish = |(item, thread): (_, Option<thread::ScopedJoinHandle<'_, T>>)| {
            thread.and_then(|thread| thread.join().ok()).unwrap_or_else(|| work(item))
        };
        first.into_iter().chain(items.iter().skip(1).zip(threads).map(finish)).collect()
    })
}

/// A job's answer, and the last lines that the driver printed.
pub(crate) struct Outcome<T> {
    pub answer: Result<T, Failure>,
    pub remarks: Vec<String>,
}

/// Does a job in a child that has `variables` too, or in this process if there is no probe command.
pub(crate) fn run<T: DeserializeOwned>(
    machine: &Machine,
    job: Job,
    variables: &[(&str, OsString)],
    deadline: Duration,
) -> Outcome<T> {
    let mut remarks = vec![];
    let answer = match machine.probe_command.as_deref() {
        Some([program, arguments @ ..]) => {
            let mut command = Command::new(program);
            command.args(arguments).env_clear().envs(&machine.environment).envs(variables.iter().cloned());
            in_child(command, &job, deadline, &mut remarks)
        }
        _ => {
            let opener = machine.opener;
            within(deadline, move || job.answer(opener))
        }
    };
    let garbled = |error| Failure::Crashed(format!("an answer that cannot be read, {error}"));
    Outcome { answer: answer.and_then(|text| serde_json::from_str(&text).map_err(garbled)), remarks }
}

fn in_child(
    mut command: Command,
    job: &Job,
    deadline: Duration,
    remarks: &mut Vec<String>,
) -> Result<String, Failure> {
    let (output, writer) = io::pipe().map_err(not_run)?;
    command.env(JOB_VARIABLE, serde_json::to_string(job).map_err(not_run)?);
    command.stdin(Stdio::piped()).stdout(writer.try_clone().map_err(not_run)?).stderr(writer);
    let program = command.get_program().to_string_lossy().into_owned();
    let spawned = process::without_console(&mut command).spawn();
    // The pipe closes only when our copies of its writing end have gone too.
    drop(command);
    let mut child = spawned.map_err(|error| not_run(format!("cannot start {program}: {error}")))?;

    let (heard, lines) = mpsc::channel();
    let answer = within(deadline, move || listen(output, &heard));
    let is_proof = matches!(job, Job::Prove(_));
    // A proof's memory must be free before the device is opened again, and a crash must be named.
    let status =
        if matches!(answer, Ok(None)) || (is_proof && answer.is_ok()) { end_of(&mut child) } else { None };
    let _ = child.kill();
    // A process that is stuck in the kernel's driver cannot be ended, so nobody waits for it.
    let _ = thread::Builder::new().spawn(move || child.wait());

    *remarks = lines.try_iter().collect();
    let has_started = remarks.iter().any(|line| line == STARTED);
    remarks.retain(|line| line != STARTED);
    match answer? {
        Some(answer) => Ok(answer),
        None if has_started => Err(Failure::Crashed(status.unwrap_or_else(|| "no answer".into()))),
        None => Err(not_run(format!("{program} did not act as a probe of this version of Surefoot"))),
    }
}

/// Reads up to the answer. The start, and the first few distinct lines after it, go to `heard`.
fn listen(output: io::PipeReader, heard: &mpsc::Sender<String>) -> Option<String> {
    let (mut output, mut line, mut said) = (BufReader::new(output), vec![], vec![]);
    while (&mut output).take(LONGEST_LINE).read_until(b'\n', &mut line).ok()? > 0 {
        let text = String::from_utf8_lossy(&line).trim().to_owned();
        line.clear();
        if let Some(answer) = text.strip_prefix(ANSWER).filter(|_| !said.is_empty()) {
            return Some(answer.to_owned());
        }
        let remark: String = text.chars().take(LONGEST_REMARK).collect();
        let is_news =
            if said.is_empty() { remark == STARTED } else { !remark.is_empty() && !said.contains(&remark) };
        if is_news && said.len() <= MOST_REMARKS {
            said.push(remark.clone());
            heard.send(remark).ok()?;
        }
    }
    None
}

/// How the child ended, if it does so soon.
fn end_of(child: &mut Child) -> Option<String> {
    const STEP: Duration = Duration::from_millis(2);
    for _ in 0..GRACE.as_millis() / STEP.as_millis() {
        if let Some(status) = child.try_wait().ok()? {
            return Some(process::ending(status));
        }
        thread::sleep(STEP);
    }
    None
}
