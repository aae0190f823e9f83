//! The `surefoot` binary.

#![forbid(unsafe_code)]

fn main() -> std::process::ExitCode {
    // A probe words its own faults, so it needs the spelling too.
    surefoot::Spelling::Flags.adopt();
    surefoot::isolate_probes();
    surefoot_cli::run(std::env::args_os(), vec![]).into()
}
