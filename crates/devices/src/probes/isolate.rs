//! Runs a driver's code where its crash or its hang does no harm.
//!
//! A child is given its parent's spelling and its job in a variable, and prints its answer after a marker,
//! among whatever the driver prints. It ends when its input closes, so it does not outlive its parent.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use surefoot_core::{Error, ErrorKind, Spelling};

use super::driver::Driver;
use super::machine::{JOB_VARIABLE, Machine, set_probe_command};
use super::open::{self, Opener, Target};
use super::os::Os;
use super::report::{Failure, ProblemText};
use super::threads::with_timeout;
use super::{drivers, process};

const STARTED: &str = concat!("surefoot-probe ", env!("CARGO_PKG_VERSION"));
const ANSWER: &str = "surefoot-answer ";

const LONGEST_LINE: u64 = 1 << 20;
const MOST_REMARKS: usize = 8;
const LONGEST_REMARK: usize = 300;

/// How long a child gets to end, after it has answered or closed its output.
const GRACE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Job {
    /// Answered with a `Report`.
    List { driver: Driver, library: PathBuf, root: PathBuf },
    /// Answered with a `SelfTest`.
    SelfTest(Target),
}

/// The outcome of a route's known-answer test. An error's kind is its place in [`KINDS`].
type SelfTest = Result<(), (usize, ProblemText)>;

/// Any other kind of error counts as the first.
const KINDS: [ErrorKind; 3] = [ErrorKind::Device, ErrorKind::OutOfMemory, ErrorKind::Usage];

impl Job {
    fn driver(&self) -> Driver {
        let (Self::List { driver, .. } | Self::SelfTest(Target { driver, .. })) = self;
        *driver
    }

    fn answer(&self, opener: Opener) -> String {
        let answer = match self {
            Self::List { driver, library, root } => {
                serde_json::to_string(&drivers::list(*driver, library, root))
            }
            Self::SelfTest(target) => {
                let place = |error: &Error| KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0);
                let tested = open::tested(opener, target).map(drop);
                serde_json::to_string::<SelfTest>(&tested.map_err(|it| (place(&it), it.problem().into())))
            }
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
        set_probe_command(if is_same { running } else { program }, [""; 0]);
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
    let spellings = [Spelling::Rust, Spelling::Flags, Spelling::Python, Spelling::JavaScript];
    if let Ok((spelling, job)) = serde_json::from_str::<(u8, Job)>(&job)
        && let Some(spelling) = spellings.into_iter().find(|&it| it as u8 == spelling)
        && job.driver().is_probed_on(Os::host())
        && !process::is_privileged()
    {
        spelling.adopt();
        say(STARTED);
        say(&format!("{ANSWER}{}", job.answer(opener)));
    }
    process::exit_now()
}

/// Opens and tests a route in a child, where there is a probe command.
pub(crate) fn self_test(machine: &Machine, target: &Target) -> surefoot_core::Result<()> {
    let (answer, _) = run(machine, Job::SelfTest(target.clone()), &[], target.opening_deadline());
    let tested: SelfTest = answer.map_err(|failure| open::failed(target, &failure))?;
    tested.map_err(|(at, text)| Error::from_problem(*KINDS.get(at).unwrap_or(&KINDS[0]), (&text).into()))
}

/// Does a job in a child that has `variables` too, or in this process if there is no probe command.
/// Beside its answer come the last lines that the driver printed.
pub(super) fn run<T: DeserializeOwned>(
    machine: &Machine,
    job: Job,
    variables: &[(&str, OsString)],
    deadline: Duration,
) -> (Result<T, Failure>, Vec<String>) {
    let mut remarks = vec![];
    let answer = match machine.probe_command.as_deref() {
        Some([program, arguments @ ..]) => {
            let mut command = Command::new(program);
            command.args(arguments).env_clear().envs(&machine.environment).envs(variables.iter().cloned());
            in_child(command, machine.spelling, &job, deadline, &mut remarks)
        }
        _ => {
            let opener = machine.opener;
            with_timeout(deadline, move || job.answer(opener))
        }
    };
    let garbled = |error| Failure::Crashed(format!("an answer that cannot be read, {error}"));
    (answer.and_then(|text| serde_json::from_str(&text).map_err(garbled)), remarks)
}

fn in_child(
    mut command: Command,
    spelling: Spelling,
    job: &Job,
    deadline: Duration,
    remarks: &mut Vec<String>,
) -> Result<String, Failure> {
    let (output, writer) = io::pipe().map_err(Failure::not_run)?;
    command.env(JOB_VARIABLE, serde_json::to_string(&(spelling as u8, job)).map_err(Failure::not_run)?);
    command.stdin(Stdio::piped()).stdout(writer.try_clone().map_err(Failure::not_run)?).stderr(writer);
    let program = command.get_program().to_string_lossy().into_owned();
    let spawned = process::without_console(&mut command).spawn();
    // The pipe closes only when our copies of its writing end have gone too.
    drop(command);
    let mut child = spawned.map_err(|error| Failure::not_run(format!("cannot start {program}: {error}")))?;

    let (heard, lines) = mpsc::channel();
    let answer = with_timeout(deadline, move || listen(output, &heard));
    let is_self_test = matches!(job, Job::SelfTest(_));
    // A self-test's memory must be free before the device is opened again, and a crash must be named.
    let must_end = matches!(answer, Ok(None)) || (is_self_test && answer.is_ok());
    let status = if must_end { end_of(&mut child) } else { None };
    let _ = child.kill();
    // A process that is stuck in the kernel's driver cannot be ended, so nobody waits for it.
    let _ = thread::Builder::new().spawn(move || child.wait());

    *remarks = lines.try_iter().collect();
    let has_started = remarks.iter().any(|line| line == STARTED);
    remarks.retain(|line| line != STARTED);
    match answer? {
        Some(answer) => Ok(answer),
        None if has_started => Err(Failure::Crashed(status.unwrap_or_else(|| "no answer".into()))),
        None => {
            Err(Failure::not_run(format!("{program} did not act as a probe of this version of Surefoot")))
        }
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
