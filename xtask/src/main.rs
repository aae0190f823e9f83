//! Developer chores: `cargo xtask CHORE`.

mod kernels;

use std::env;
use std::process::ExitCode;

type Failure = Box<dyn std::error::Error>;

const USAGE: &str = "usage: cargo xtask kernels [IMAGE...]    compiles the CUDA kernels that are stale";

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let done = match arguments.split_first() {
        Some((chore, images)) if chore == "kernels" => kernels::compile(images),
        _ => Err(USAGE.into()),
    };
    done.map(|()| ExitCode::SUCCESS).unwrap_or_else(|error| {
        eprintln!("{error}");
        ExitCode::FAILURE
    })
}
