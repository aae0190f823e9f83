//! The `surefoot` binary.

#![forbid(unsafe_code)]

fn main() -> std::process::ExitCode {
    surefoot::isolate_probes();
    surefoot_cli::run(std::env::args_os(), vec![]).into()
}
