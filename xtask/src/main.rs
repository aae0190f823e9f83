//! Developer chores: `cargo xtask CHORE`.

mod kernels;
#[cfg(feature = "web")]
mod web;

use std::env;
use std::process::ExitCode;

type Failure = Box<dyn std::error::Error>;

const USAGE: &str = "usage: cargo xtask CHORE
  kernels [IMAGE...]    compiles the CUDA kernels that are stale
  web [PORT]            builds the browser package, and serves its demo
  web-build             only builds it, in crates/web/package
  web-test [--full]     builds it, and tests it in Chromium";

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let done = match arguments.split_first() {
        Some((chore, images)) if chore == "kernels" => kernels::compile(images),
        #[cfg(feature = "web")]
        Some((chore, rest)) if chore.starts_with("web") => web::run(chore, rest),
        _ => Err(USAGE.into()),
    };
    done.map(|()| ExitCode::SUCCESS).unwrap_or_else(|error| {
        eprintln!("{error}");
        ExitCode::FAILURE
    })
}
