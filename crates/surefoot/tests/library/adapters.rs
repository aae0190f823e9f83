//! LoRA against PEFT: running its adapters, and training them further.

use std::fs;

use surefoot::{Finetune, Model};

use crate::tiny;

const FAMILIES: [&str; 7] = ["llama_3", "mistral", "qwen2", "qwen3", "gemma3", "phi3", "gpt2"];

fn mean_kl(expected: &[Vec<f32>], found: &[Vec<f32>]) -> f32 {
    let logs = |row: &Vec<f32>| {
        let total = row.iter().map(|logit| logit.exp()).sum::<f32>().ln();
        Vec::from_iter(row.iter().map(|logit| logit - total))
    };
    assert_eq!(expected.len(), found.len());
    let pairs = expected.iter().flat_map(logs).zip(found.iter().flat_map(logs));
    pairs.map(|(p, q)| p.exp() * (p - q)).sum::<f32>() / expected.len() as f32
}

#[track_caller]
fn assert_runs(adapter: &str, base: &str, file: &str) {
    let expected = tiny::adapted_logits(adapter);
    assert!(mean_kl(&expected, &tiny::logits(base)[..expected.len()]) > 0.05, "{adapter} changes too little");
    for device in tiny::devices() {
        let builder = Model::builder(tiny::fixture(base).join(file)).without_tokenizer().device(&device);
        let model = builder.lora(tiny::adapter(adapter)).load().unwrap();
        let divergence = mean_kl(&expected, &model.logits(&tiny::prompt()[..expected.len()]).unwrap());
        println!("{adapter}, {file}, {device}: mean KL {divergence:.1e}");
        assert!(divergence < 1e-3, "{adapter} with {file} on {device}: {divergence}");
    }
}

#[test]
fn an_adapter_of_each_family_gives_pefts_logits() {
    for name in FAMILIES {
        assert_runs(name, name, "model.safetensors");
        assert_runs(name, name, "model.gguf");
    }
}

#[test]
fn so_does_one_of_the_output_matrix() {
    assert_runs("llama_3_head", "llama_3", "model.gguf");
}

#[track_caller]
fn assert_trains(name: &str) {
    let expected: Vec<f32> =
        serde_json::from_slice(&fs::read(tiny::adapter(name).join("losses.json")).unwrap()).unwrap();
    for device in tiny::devices() {
        let (model, output) = (tiny::model(name), tempfile::tempdir().unwrap());
        let job =
            Finetune::new(&model, tiny::adapter("texts.jsonl"), output.path()).lora(tiny::adapter(name));
        let job = job.steps(20).batch_size(3).learning_rate(0.01).warmup(3).weight_decay(0.1).clip(0.5);
        let done = job.device(&device).run().unwrap();
        let is_warned = done.warnings().iter().any(|it| it.what().contains("without its tensor cores"));
        assert_eq!(is_warned, done.device().kernels().ends_with("75"));
        assert_eq!(done.losses().len(), expected.len());
        let error = done.losses().iter().zip(&expected).map(|(a, b)| (a / b - 1.0).abs()).fold(0.0, f32::max);
        println!("{name}, {device}: losses within {error:.1e}");
        assert!(error < 0.01, "{name} on {device}: {:?}", done.losses());
    }
}

#[test]
fn twenty_steps_give_pefts_losses() {
    assert_trains(FAMILIES[0]);
}

#[test]
fn and_do_so_in_the_other_families() {
    FAMILIES[1..].iter().for_each(|name| assert_trains(name));
}

#[test]
fn training_goes_on_from_the_adapter_in_a_models_folder_and_keeps_its_whole_matrices() {
    let (model, output) = (tiny::model("qwen3"), tempfile::tempdir().unwrap());
    let form = tiny::adapter("../adapter_forms/tied_head");
    for file in surefoot_files::ADAPTER_FILES {
        fs::copy(form.join(file), model.path().join(file)).unwrap();
    }
    let job = Finetune::new(&model, tiny::adapter("texts.jsonl"), output.path()).device("cpu");
    let done = job.steps(1).learning_rate(1e-9).run().unwrap();
    assert!(done.warnings().iter().any(|warning| warning.why().contains("whole matrices")));
    let trained =
        Model::builder(tiny::fixture("qwen3")).without_tokenizer().device("cpu").lora(output.path());
    let expected = tiny::rows(&fs::read(form.join("logits.f32")).unwrap());
    tiny::assert_close(&trained.load().unwrap().logits(&tiny::prompt()[..10]).unwrap(), &expected[..10]);
}

/// The fixture is a file as a release wrote it. Never make it again: a new version of the format gets another.
#[test]
fn a_checkpoint_of_version_1_resumes() {
    let (model, [stopped, fresh]) = (tiny::model("qwen2"), [(); 2].map(|()| tempfile::tempdir().unwrap()));
    fs::copy(tiny::adapter("checkpoint_1.safetensors"), stopped.path().join("checkpoint.safetensors"))
        .unwrap();
    let job = |output| {
        let job = Finetune::new(&model, tiny::adapter("texts.jsonl"), output);
        job.rank(1).steps(40).learning_rate(0.002).device("cpu")
    };
    let resumed = job(stopped.path()).resume(true).on_step(|step| assert!(step.done > 16)).run().unwrap();
    let unbroken = job(fresh.path()).run().unwrap();
    assert_eq!(resumed.losses().len(), 40);
    for (a, b) in resumed.losses().iter().zip(unbroken.losses()) {
        assert!((a / b - 1.0).abs() < 1e-4, "{a} against {b}");
    }
}

#[test]
fn it_does_so_with_a_warning_on_rows_that_its_release_read_otherwise() {
    let (model, folder) = (tiny::model("qwen2"), tempfile::tempdir().unwrap());
    let (data, texts) = (folder.path().join("data.jsonl"), tiny::adapter("texts.jsonl"));
    fs::copy(tiny::adapter("checkpoint_1.safetensors"), folder.path().join("checkpoint.safetensors"))
        .unwrap();
    // That release passed over these keys, so the fixture is also what it wrote for this data.
    let pair = r#"{"instruction": "who", "output": "a goat", "#;
    fs::write(&data, fs::read_to_string(&texts).unwrap().replacen('{', pair, 1)).unwrap();
    let job = |data, rate| {
        let job = Finetune::new(&model, data, folder.path()).resume(true).device("cpu");
        job.rank(1).steps(40).learning_rate(rate).on_step(|step| assert!(step.done > 16)).run()
    };
    assert!(job(&data, 0.001).unwrap_err().to_string().contains("learning rate"));
    let resumed = job(&data, 0.002).unwrap();
    assert_eq!(resumed.losses().len(), 40);
    assert!(resumed.warnings().iter().any(|warning| warning.why().contains("an earlier release")));
    // What it has saved is of today's version, whose digests are exact.
    assert!(job(&texts, 0.002).unwrap_err().to_string().contains("data or context"));
}
