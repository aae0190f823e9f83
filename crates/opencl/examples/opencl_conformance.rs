//! Runs the conformance cases whose names contain one of the arguments on `opencl:0`, or all of them.

use surefoot_core::{Result, conformance};

fn main() -> Result<()> {
    let backend = surefoot_opencl::open(0, "opencl:0")?;
    println!("{:?}", surefoot_opencl::devices()?.first());
    let filters: Vec<String> = std::env::args().skip(1).collect();
    let all = filters.is_empty().then(String::new);
    let failed = filters.into_iter().chain(all).filter(|filter| {
        let report = conformance::run_matching(backend.as_ref(), filter);
        println!("{filter:?}: {report}");
        !report.passed()
    });
    std::process::exit(i32::from(failed.count() > 0))
}
