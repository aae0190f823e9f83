//! The `surefoot` command: a thin front on the library, with one file for each command.

#![forbid(unsafe_code)]

mod args;
mod chat;
mod columns;
mod commands;
mod console;
mod encoder;
mod interrupt;
mod json;
mod loading;
mod logging;
mod npy;
mod output_file;
mod piped;
mod progress;
mod reply;
mod table;
mod vectors;

use std::process::ExitCode;

use clap::Parser;
use surefoot_core::{Error, ErrorKind};

/// Runs transformer models on the best device in this machine, and never falls back silently.
#[derive(Parser)]
#[command(name = "surefoot", version, after_help = EXIT_CODES)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

const EXIT_CODES: &str = "Exit codes: 0 done, 1 other failure, 2 wrong usage, \
    3 the device is missing, broken or too small, 4 a model or an input is missing, damaged or unsupported.";

fn exit_code(error: &Error) -> u8 {
    match error.kind() {
        ErrorKind::Usage => 2,
        ErrorKind::Device | ErrorKind::OutOfMemory => 3,
        ErrorKind::Model | ErrorKind::Input | ErrorKind::ContextLength => 4,
        ErrorKind::Cancelled if interrupt::requested() => interrupt::EXIT_CODE,
        // Whoever reads the output has had enough of it.
        ErrorKind::Cancelled => 0,
        _ => 1,
    }
}

fn main() -> ExitCode {
    surefoot::isolate_probes();
    let cli = Cli::parse();
    match logging::start().and_then(|()| interrupt::install()).and_then(|()| cli.command.run()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            if error.kind() != ErrorKind::Cancelled {
                console::error(&error);
            }
            ExitCode::from(exit_code(&error))
        }
    }
}
