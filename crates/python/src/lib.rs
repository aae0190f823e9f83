//! `surefoot._native`: the library's calls, in plain types. The package around it gives them their shape.

#![forbid(unsafe_code)]

mod calls;
mod devices;
mod encoders;
mod generation;
mod images;
mod loading;
mod tensor;
mod training;

use std::ffi::OsString;

use pyo3::prelude::*;
use surefoot::tools::Check;
use surefoot::{Problem, Spelling};

/// A route, its device's name, and what failed, why and what to do.
type Finding = (String, String, Option<(String, String, String)>);

/// Runs the command line. `doctor` adds `checks` to its own.
#[pyfunction]
fn run_command(py: Python<'_>, arguments: Vec<OsString>, checks: Vec<Finding>) -> u8 {
    let check = |(route, device, problem): Finding| {
        let problem = problem.map(|(what, why, fix)| Problem::new(what, why, fix));
        Check { route, device, is_hidden: false, problem }
    };
    let status = py.detach(|| surefoot_cli::run(arguments, checks.into_iter().map(check).collect()));
    Spelling::Python.adopt();
    status
}

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::devices::{
        Device, current_request, find_device, inventory, memory_now, select, serve_probes, set_probe_command,
        torch_device,
    };
    #[pymodule_export]
    use crate::encoders::{Embedder, Reranker};
    #[pymodule_export]
    use crate::generation::{Generator, Stream};
    #[pymodule_export]
    use crate::images::Image;
    #[pymodule_export]
    use crate::loading::load;
    #[pymodule_export]
    use crate::run_command;
    #[pymodule_export]
    use crate::tensor::Tensor;
    #[pymodule_export]
    use crate::training::finetune;

    #[pymodule_init]
    fn start(module: &Bound<'_, PyModule>) -> PyResult<()> {
        surefoot::Spelling::Python.adopt();
        crate::calls::keep_logs();
        module.add("VERSION", env!("CARGO_PKG_VERSION"))
    }
}
