//! What only the command line needs of the library. No promise covers it.

mod files;
mod measuring;

pub use surefoot_core::Bytes;
pub use surefoot_devices::{Check, Diagnosis, DriverState, Rates, default_threads, diagnose, selected};
pub use surefoot_engine::{Bench, DeviceFit, Verdict};
pub use surefoot_files::draft::{Draft, abandon_all as abandon_drafts};
pub use surefoot_files::text_file::{decode as decode_text, read as read_text};
pub use surefoot_files::{Download, message::printable};
pub use surefoot_models::Recipe;
pub use surefoot_models::catalog::{Entry, Support, list as list_models};
pub use surefoot_models::quantize::Quantization;

pub use self::files::{quantization, tokenizer};
pub use self::measuring::{bench, fit, for_bench, for_perplexity, measure, perplexity, verify};

/// The texts that `embed` and `rerank` read.
pub mod tables {
    pub use surefoot_tables::{
        Encoding, Format, Place, Quotes, Row, SharedFile, Table, TableOptions, extension, members,
        names_a_file,
    };
}
