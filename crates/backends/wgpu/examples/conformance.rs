//! Runs the conformance suite on a Vulkan adapter: `conformance [FILTER…]`. Each filter picks the
//! cases whose names contain it.

use std::process::ExitCode;
use std::time::Instant;

use surefoot_core::{Result, conformance};
use surefoot_wgpu::Api;

fn main() -> Result<ExitCode> {
    let backend = surefoot_wgpu::open(Api::Vulkan, 0, "vulkan:0")?;
    println!("{:?}", backend.describe());
    let mut filters: Vec<_> = std::env::args().skip(1).collect();
    if filters.is_empty() {
        filters.push(String::new());
    }
    let mut passed = true;
    for filter in filters {
        let (start, report) = (Instant::now(), conformance::run_matching(&*backend, &filter));
        println!("{filter:?}: {report} in {:.1?}", start.elapsed());
        passed &= report.passed();
    }
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
