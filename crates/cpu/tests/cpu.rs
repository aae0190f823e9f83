//! The back end as the engine sees it, on every instruction set that this processor has.

use surefoot_core::conformance;
use surefoot_cpu::{instruction_sets, open_with};

#[test]
fn every_instruction_set_conforms() {
    let backends: Vec<_> = instruction_sets().iter().map(|set| open_with(3, set).unwrap()).collect();
    let report = conformance::run_on_all(&backends.iter().map(|backend| &**backend).collect::<Vec<_>>(), "");
    assert!(report.passed(), "{report}");
    println!("{:?}: {report}", instruction_sets());
}
