//! The public API, as an application uses it.

mod allocation;
#[path = "../../examples/ask.rs"]
mod ask;
mod devices;
mod embedding;
mod embedding_files;
mod loading;
mod replies;
mod tiny;

use std::process::Command;

/// Runs itself again in a folder where the example's model name is a path to a tiny model.
#[test]
fn the_example_runs() {
    const INSIDE: &str = "SUREFOOT_TEST_EXAMPLE";
    if std::env::var_os(INSIDE).is_some() {
        print!("[[");
        ask::main().unwrap();
        return print!("]]");
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("HuggingFaceTB/SmolLM2-135M-Instruct");
    tiny::install("llama_3", &path);
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "the_example_runs", "--nocapture"])
        .envs([(INSIDE, "1"), ("HF_HUB_OFFLINE", "1"), ("SUREFOOT_DEVICE", "cpu")])
        .current_dir(&folder)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");

    let model = surefoot::Model::builder(path).device("cpu").load().unwrap();
    let reply = model.generate("<s>u:Why is the sky blue?\n<s>a:", &surefoot::Options::new()).unwrap();
    assert!(reply.text().len() > 100);
    assert!(String::from_utf8_lossy(&output.stdout).contains(&format!("[[{}]]", reply.text())));
}
