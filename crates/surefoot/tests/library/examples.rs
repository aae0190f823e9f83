//! The examples, run as they are.

use std::process::Command;

use crate::tiny;

#[path = "../../examples/ask.rs"]
mod ask;
#[path = "../../examples/by_hand.rs"]
mod by_hand;
#[path = "../../examples/forward.rs"]
mod forward;
#[path = "../../examples/kernel.rs"]
mod kernel;
#[path = "../../examples/own_backend.rs"]
pub mod own_backend;
#[path = "../../examples/quantized.rs"]
mod quantized;
#[path = "../../examples/sampling.rs"]
mod sampling;
#[path = "../../examples/tensors.rs"]
mod tensors;
#[path = "../../examples/tools.rs"]
mod tools;

/// Runs itself again in a folder where the examples' model name is a path to a tiny model.
#[test]
fn the_examples_run() {
    const INSIDE: &str = "SUREFOOT_TEST_EXAMPLE";
    if std::env::var_os(INSIDE).is_some() {
        print!("[[");
        ask::main().unwrap();
        println!("]]");
        let others = [by_hand::main, forward::main, kernel::main, own_backend::main, quantized::main];
        return others
            .into_iter()
            .chain([sampling::main, tensors::main, tools::main])
            .for_each(|main| main().unwrap());
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("HuggingFaceTB/SmolLM2-135M-Instruct");
    tiny::install("llama_3", &path);
    let scripted = folder.path().join("Qwen/Qwen3-0.6B");
    std::fs::create_dir_all(&scripted).unwrap();
    for file in std::fs::read_dir(crate::conversations::SCRIPTED).unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), scripted.join(file.file_name())).unwrap();
    }
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "examples::the_examples_run", "--nocapture"])
        .envs([(INSIDE, "1"), ("HF_HUB_OFFLINE", "1"), ("SUREFOOT_DEVICE", "cpu")])
        .current_dir(&folder)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");

    let model = surefoot::Model::builder(path).device("cpu").load().unwrap();
    let reply = model.generate("<s>u:Why is the sky blue?\n<s>a:", &surefoot::Options::new()).unwrap();
    assert!(reply.text().len() > 100);
    for expected in [
        &format!("[[{}]]", reply.text()),
        "and the whole Tensor([1, 3, 256], f32,",
        "goes on with",
        "gives [0.20, -1.40, 1.00, 1.00], and is available: true",
        " cases, 0 failures\nThe inventory has plain:0 (Plain loops)\nTensor([2], f32, plain:0)",
        "Int4Packed: 8192 bytes",
        "[1, 1, 1, 1, 1, 1, 1, 1]",
        "The model calls weather with {\"city\": \"Oslo\"}",
        "It is warm.",
        "rows that sum to [1.0, 1.0, 1.0, 1.0]",
    ] {
        assert!(String::from_utf8_lossy(&output.stdout).contains(expected), "{expected}: {output:?}");
    }
}
