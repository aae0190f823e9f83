//! The command line, as a user or a script meets it.

mod adapters;
mod bad_input;
mod devices;
mod embedding;
mod finetune;
mod hub;
mod images;
#[cfg(unix)]
mod leftovers;
mod measuring;
mod memory;
#[allow(dead_code, reason = "the tests of downloads use the rest")]
#[path = "../../../models/src/download/mock.rs"]
mod mock;
mod models;
mod quantize;
mod run;
mod served;
mod settings;
mod store;
#[allow(dead_code, reason = "the library's tests use the rest")]
#[path = "../../../surefoot/tests/library/tiny.rs"]
mod tiny;
mod tokenize;

use std::ffi::OsStr;
use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::Value;

/// `surefoot COMMAND MODEL ARGUMENTS`, on the CPU, offline, and untouched by the caller's settings.
fn surefoot(command: &str, model: impl AsRef<OsStr>, arguments: &[&str]) -> Command {
    let mut surefoot = Command::new(env!("CARGO_BIN_EXE_surefoot"));
    surefoot.arg(command).arg(model).args(arguments);
    for name in ["PROFILE", "LOG_LEVEL", "RUST_LOG", "DEVICE_SELECTION_MODE"] {
        surefoot.env_remove(name);
    }
    surefoot.envs([("SUREFOOT_DEVICE", "cpu"), ("HF_HUB_OFFLINE", "1"), ("SUREFOOT_SETTINGS", "")]);
    surefoot.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    surefoot
}

/// How a command ended.
#[derive(Debug)]
struct Outcome {
    code: Option<i32>,
    out: String,
    err: String,
}

trait Finish {
    /// Runs the command with `input` piped in.
    fn fed(&mut self, input: &[u8]) -> Outcome;

    fn finish(&mut self) -> Outcome {
        self.fed(b"")
    }
}

impl Finish for Command {
    fn fed(&mut self, input: &[u8]) -> Outcome {
        let mut child = self.spawn().unwrap();
        // A command that refuses its arguments does not read its input.
        let _ = child.stdin.take().unwrap().write_all(input);
        let output = child.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Outcome { code: output.status.code(), out: text(output.stdout), err: text(output.stderr) }
    }
}

impl Outcome {
    #[track_caller]
    fn succeeds(self) -> Self {
        assert_eq!(self.code, Some(0), "{self:?}");
        self
    }

    /// The one document of a command that succeeded.
    #[track_caller]
    fn json(self) -> Value {
        serde_json::from_str(&self.succeeds().out).unwrap()
    }

    /// It exits with `code`, has no result, and its message has each of `words`.
    #[track_caller]
    fn fails(self, code: i32, words: &[&str]) {
        assert_eq!((self.code, self.out.as_str()), (Some(code), ""), "{self:?}");
        assert!(words.iter().all(|word| self.err.contains(word)), "{words:?} are not all in {:?}", self.err);
    }
}
