//! The `surefoot` command: a thin front on the library, with one file for each command.
//!
//! Internal to Surefoot. It is a library so that the Python package has the command too.

#![deny(unsafe_code)]

mod allocator;
mod args;
mod chat;
mod columns;
mod commands;
mod console;
mod encoder;
mod input;
mod interrupt;
mod json;
mod loading;
mod logging;
mod output_file;
mod pasted;
mod piped;
mod progress;
mod reply;
mod settings;
#[cfg(unix)]
mod signals;
mod terminal;
mod vectors;
mod welcome;

use std::ffi::OsString;

use clap::Parser;
use surefoot::tools::Check;
use surefoot::{Error, ErrorKind};

/// Runs transformer models on the best device in this machine, and never falls back silently.
#[derive(Parser)]
#[command(name = "surefoot", bin_name = "surefoot", version, after_help = EXIT_CODES)]
struct Cli {
    #[command(subcommand)]
    command: Option<commands::Command>,
}

const EXIT_CODES: &str = "Exit codes: 0 done, 1 other failure, 2 wrong usage, \
    3 the device is missing, broken or too small, 4 a model or an input is missing, damaged or unsupported.";

fn exit_code(error: &Error) -> u8 {
    match error.kind() {
        ErrorKind::Usage => 2,
        ErrorKind::Device | ErrorKind::OutOfMemory => 3,
        ErrorKind::Model | ErrorKind::Input | ErrorKind::ContextLength => 4,
        ErrorKind::Cancelled if interrupt::requested() => interrupt::exit_code(),
        // Whoever reads the output has had enough of it.
        ErrorKind::Cancelled => 0,
        _ => 1,
    }
}

/// Runs a command line, once in a process, and gives its exit code. `doctor` adds `checks` to its own.
pub fn run(arguments: impl IntoIterator<Item = OsString>, checks: Vec<Check>) -> u8 {
    surefoot::Spelling::Flags.adopt();
    let mut cli = Cli::parse_from(arguments);
    if let Some(commands::Command::Doctor(doctor)) = &mut cli.command {
        doctor.more_checks = checks;
    }
    let ends = matches!(cli.command, Some(commands::Command::Finetune(_)));
    let work = || cli.command.map_or_else(welcome::show, commands::Command::run);
    match logging::start().and_then(|()| interrupt::install(ends)).and_then(|()| work()) {
        Ok(()) => 0,
        Err(error) => {
            if error.kind() != ErrorKind::Cancelled {
                console::error(&error);
            }
            exit_code(&error)
        }
    }
}
