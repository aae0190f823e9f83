//! Whole models against transformers, on each device of `SUREFOOT_TEST_DEVICES`, and the files that
//! they come in. `make_fixtures.py` makes the models and their logits; `--nocapture` shows each KL.

mod configs;
mod editable;
mod export;
mod families;
mod files;
mod fixture;
mod formats;
mod gguf_keys;
mod limits;
mod logits;
mod properties;
mod soundness;

#[test]
fn conformance() {
    let devices: Vec<_> = logits::DEVICES.iter().map(AsRef::as_ref).collect();
    let report = surefoot_core::conformance::run_on_all(&devices, "");
    println!("{report}");
    assert!(report.passed(), "{report}");
}
