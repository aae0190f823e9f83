//! Whole models against transformers, on each device of `SUREFOOT_TEST_DEVICES`, and the files that
//! they come in. `make_fixtures.py` makes the models and their logits; `--nocapture` shows each KL.

mod adapters;
mod configs;
mod editable;
mod experts;
mod export;
mod families;
mod files;
mod fixture;
mod formats;
mod forms;
mod gguf_keys;
mod hybrids;
mod kv_cache;
mod limits;
mod logits;
mod properties;
mod removals;
mod scaled;
mod scales;
mod shared_caches;
mod soundness;
mod split;

/// Whether this case was not run because the CPU and OpenCL take no matrices that stream from the host.
fn is_excused(undeclared: &str) -> bool {
    matches!(undeclared.split(": ").collect::<Vec<_>>()[..], [case, device, "no streaming"]
        if case.starts_with("streamed ") && (device == "cpu" || device.starts_with("opencl:")))
}

/// Every case, or with `SUREFOOT_TEST_CASES='gated|linear q4_k'` those whose names contain one of these.
#[test]
fn conformance() {
    let devices: Vec<_> = logits::DEVICES.iter().map(AsRef::as_ref).collect();
    for filter in std::env::var("SUREFOOT_TEST_CASES").unwrap_or_default().split('|') {
        let report = surefoot_core::conformance::run_on_all(&devices, filter);
        println!("{filter:?}: {report}");
        assert!(report.passed() && report.undeclared.iter().all(|it| is_excused(it)), "{filter:?}: {report}");
    }
}
