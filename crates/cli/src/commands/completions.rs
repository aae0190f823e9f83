//! `surefoot completions`.

use clap::CommandFactory;
use clap_complete::Shell;
use surefoot::Result;

use crate::{Cli, console};

/// Print a script with which a shell completes commands and flags
#[derive(clap::Args)]
pub struct Completions {
    #[arg(ignore_case = true)]
    shell: Shell,
}

impl Completions {
    pub fn run(self) -> Result<()> {
        // Given standard output itself, the generator would panic on a closed pipe.
        let mut script = vec![];
        clap_complete::generate(self.shell, &mut Cli::command(), "surefoot", &mut script);
        console::print(&String::from_utf8_lossy(&script))
    }
}
