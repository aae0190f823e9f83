//! The commands. Each is a struct of arguments with a `run` method, in a file of its own.

mod bench;
mod completions;
mod devices;
mod doctor;
mod embed;
mod finetune;
mod fit;
mod logits;
mod merge;
mod models;
mod perplexity;
mod pull;
mod quantize;
mod remove;
mod rerank;
mod run;
mod serve;
mod tokenize;
mod verify;

use surefoot::Result;

macro_rules! commands {
    ($($variant:ident($arguments:ty),)*) => {
        /// A command's help is the doc comment of its struct.
        #[derive(clap::Subcommand)]
        pub enum Command {
            $($variant($arguments),)*
        }

        impl Command {
            pub fn run(self) -> Result<()> {
                match self {
                    $(Self::$variant(arguments) => arguments.run(),)*
                }
            }
        }
    };
}

commands! {
    Run(run::Run),
    Embed(embed::Embed),
    Rerank(rerank::Rerank),
    Models(models::Models),
    Pull(pull::Pull),
    Remove(remove::Remove),
    Serve(serve::Serve),
    Devices(devices::Devices),
    Doctor(doctor::Doctor),
    Fit(fit::Fit),
    Verify(verify::Verify),
    Bench(bench::Bench),
    Perplexity(perplexity::Perplexity),
    Logits(logits::Logits),
    Tokenize(tokenize::Tokenize),
    Quantize(quantize::Quantize),
    Finetune(finetune::Finetune),
    Merge(merge::Merge),
    Completions(completions::Completions),
}
